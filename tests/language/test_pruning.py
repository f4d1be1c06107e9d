"""From a tuned checkpoint and its texts to a result, with its figures, its searches and its refusals."""

import json
import math
from functools import cache
from itertools import cycle

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import prunelab
from prunelab import PrunelabError
from prunelab.api.language.subject import opened
from prunelab.language import distilling
from prunelab.language.depth import DEPTH_METHODS
from prunelab.language.examples import Corpus, Encoded, Example, encoded
from prunelab.language.shapes import Shapes
from prunelab.language.vocabulary import losses_of, trimmed, with_only
from prunelab.structure import decoder
from prunelab.targets.text import Tokeniser
from tests import decoders
from tests.decoders import END, TEST, TRAIN, greedy, tokenizer, untrained, written


def prune(data=TRAIN, model=None, **settings):
    settings = {"test": TEST, "options": {} if "method" in settings else {"plans": 1}} | settings
    return prunelab.prune(model or decoders.tuned(), data, preprocessing=tokenizer(), **settings)


@cache
def small(steps=0):
    return prune(keep="params=30%", steps=steps)


@torch.no_grad()
def nats_of(model, prompt, answer):
    ids, start = torch.tensor([tokenizer()(prompt + answer).input_ids]), len(tokenizer()(prompt).input_ids)
    return cross_entropy(model(ids).logits[0, start - 1 : -1], ids[0, start:], reduction="none")


def answers_of(model, prompts, own=None):
    own = own or tokenizer()
    return [own.decode(greedy(model, own, each), skip_special_tokens=True).strip() for each in prompts]


def test_the_figures_are_those_of_the_answers_tokens_alone():
    result, prompts = small(), [each["prompt"] for each in TEST]
    answers = {}
    for model, found in ((decoders.tuned(), result.original), (result.model, result.pruned)):
        nats = torch.cat([nats_of(model, each["prompt"], each["completion"]) for each in TEST])
        answers[model] = answers_of(model, prompts)
        right = [answer == each["completion"].strip() for answer, each in zip(answers[model], TEST, strict=True)]
        size = sum(len(each["completion"]) for each in TEST)
        assert found.figures["perplexity"] == pytest.approx(float(nats.mean().exp()), rel=1e-4)
        assert found.figures["bits_per_byte"] == pytest.approx(float(nats.sum()) / math.log(2) / size, rel=1e-3)
        assert found.figures["exact_match"] == pytest.approx(sum(right) / len(TEST))
    same = [before == after for before, after in zip(*answers.values(), strict=True)]
    assert result.likeness == {"agreement": pytest.approx(sum(same) / len(TEST))}
    assert result.original.figures["exact_match"] > 0.9
    assert (result.task, result.target) == ("generate", "transformers")


def test_steps_bring_it_nearer():
    def divergence(model):
        ids = [torch.tensor([tokenizer()(each["prompt"] + each["completion"]).input_ids]) for each in TEST]
        with torch.no_grad():
            pairs = [[one(each).logits[0, -3:].log_softmax(1) for one in (model, decoders.tuned())] for each in ids]
        return sum(float((before.exp() * (before - after)).sum()) for after, before in pairs)

    assert small(40).steps == 40
    assert divergence(small(40).model) < 0.8 * divergence(small().model)


def test_a_rate_that_would_undo_the_repair_is_lowered_unless_it_was_given(monkeypatch):
    def rate(**settings):
        return prune(keep="params=30%", steps=2, **settings).artifact.manifest.provenance[-1]["training"]["lr"]

    usual = rate()
    monkeypatch.setattr(distilling, "RELATIVE_RATE", 100 * distilling.RELATIVE_RATE)
    assert usual < rate() < 20 * usual
    assert rate(training={"lr": 100 * usual}) == 100 * usual


def test_batches_have_equal_numbers_of_tokens_and_every_text_once():
    lengths = [3] * 60 + [30] * 6
    corpus = Corpus([Encoded([1] * (length + 1), 1, length + 1, Example(None, "")) for length in lengths])
    parts = corpus.parts(torch.arange(len(lengths)), size=11)
    assert [int(corpus.lengths[each].sum()) for each in parts] == [60] * 6
    assert sorted(torch.cat(parts).tolist()) == list(range(len(lengths)))


@pytest.mark.parametrize("by_labels", [False, True])
def test_the_loss_in_chunks_has_the_value_and_gradient_of_the_whole(by_labels, monkeypatch):
    from prunelab.data import Batch
    from prunelab.language.examples import Corpus, Encoded, Example

    monkeypatch.setattr(decoder, "MOST_LOGITS", 3 * len(tokenizer()))
    original, model = untrained("gemma2"), untrained("gemma2", initializer_range=0.05)
    texts = [Encoded(torch.randint(500, (length,)).tolist(), 3, length, Example(None, "")) for length in (7, 12)]
    corpus, student = Corpus(texts), decoder.Decoder(model)
    teacher, sizes = distilling.Teacher(decoder.Decoder(original), corpus, corpus), []
    student._shell.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.shape[1]))
    found = teacher.loss(student, by_labels)(model, Batch(kwargs=vars(corpus.batch(torch.arange(2)))), None)

    def outputs(each):
        runs = [each(torch.tensor([text.ids[:-1]]), output_hidden_states=True) for text in texts]
        return torch.cat([run.logits[0, 2:] for run in runs]), torch.cat([run.hidden_states[-1][0, 2:] for run in runs])

    (logits, states), (wanted, wanted_states) = outputs(model), outputs(original)
    expected = cross_entropy(logits, torch.tensor(texts[0].ids[3:] + texts[1].ids[3:]))
    if not by_labels:
        expected = cross_entropy(logits, wanted.softmax(1)) - cross_entropy(wanted, wanted.softmax(1))
        expected += ((states - wanted_states).square().sum(1) / wanted_states.square().sum(1)).mean()
    weight = model.model.layers[0].mlp.up_proj.weight
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, weight)[0] for each in (found, expected)))
    assert max(sizes) == 3


def test_prompts_alone_get_the_originals_answers():
    alone = [{"prompt": each["prompt"]} for each in TRAIN[:120]]
    result = prune(alone, keep="params=40%", test=[{"prompt": each["prompt"]} for each in TEST])
    assert "exact_match" not in result.pruned.figures
    assert result.original.figures["token_accuracy"] == 1
    assert result.likeness["agreement"] > 0.9


def test_of_a_chat_only_the_assistants_turns_are_judged():
    turns = [("user", "What is my pear?"), ("assistant", "a fruit"), ("user", "And a saw?"), ("assistant", "a tool")]
    chat = [{"role": role, "content": content} for role, content in turns]
    found = prunelab.evaluate(decoders.tuned(), [{"messages": chat}], preprocessing=tokenizer())
    prompts = [tokenizer().apply_chat_template(chat[:n], tokenize=False, add_generation_prompt=True) for n in (1, 3)]
    nats = torch.cat([nats_of(decoders.tuned(), *each) for each in zip(prompts, ["a fruit", "a tool"], strict=True)])
    assert found.figures["perplexity"] == pytest.approx(float(nats.mean().exp()), rel=1e-4)


def test_plain_text_is_judged_on_every_token_but_the_first():
    texts = [each["prompt"] + each["completion"] + ". Καλημέρα" for each in TEST[:3]]
    found = prunelab.evaluate(decoders.tuned(), texts, preprocessing=tokenizer(), against=decoders.tuned())
    nats = torch.cat([nats_of(decoders.tuned(), "What", each.removeprefix("What")) for each in texts])
    size = sum(len(each.removeprefix("What").encode()) for each in texts)
    assert found.pruned.figures["bits_per_byte"] == pytest.approx(float(nats.sum()) / math.log(2) / size, rel=1e-4)
    assert found.likeness == {"agreement": 1.0}


def test_a_text_file_is_cut_into_passages_and_loses_nothing(tmp_path):
    from prunelab.data import TableOptions
    from prunelab.data.prompts import prompt_data

    text = "\n".join(["A title", "", "word " * 900, "x" * 4000, *(each["prompt"] for each in TRAIN)])
    (tmp_path / "book.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    passages = [each for (each,) in prompt_data(tmp_path / "book.txt", TableOptions()).main.store.texts]
    assert "".join(passages) == text
    assert len(passages) >= 20


def test_a_table_and_other_keys_give_what_json_lines_give(tuned, cli, tmp_path):
    rows = [{"Question": each["prompt"], "Answer": each["completion"]} for each in TEST[:5]]
    table = "Prompt;Completion\n" + "".join(f'"{each["prompt"]}";"{each["completion"]}"\n' for each in TEST[:5])
    (tmp_path / "a.csv").write_text(table)
    expected = cli.json("evaluate", tuned, "--data", written(tmp_path / "a.jsonl", TEST[:5]))
    assert cli.json("evaluate", tuned, "--data", tmp_path / "a.csv") == expected
    renamed = written(tmp_path / "b.jsonl", rows)
    assert cli.json("evaluate", tuned, "--data", renamed, "--text", "question,answer") == expected
    assert "has the keys question, answer" in cli.refusal("evaluate", tuned, "--data", renamed)
    (tmp_path / "c.csv").write_text("completion\na fruit\n")
    assert "has the keys completion" in cli.refusal("evaluate", tuned, "--data", tmp_path / "c.csv")
    assert prunelab.evaluate(tuned, prunelab.load_data(tmp_path / "a.jsonl")).figures == expected["figures"]


def test_a_smaller_vocabulary_answers_alike_and_still_encodes_anything(tuned, tmp_path):
    result = prunelab.prune(tuned, TRAIN, test=TEST, options={"vocabulary": True})
    prunelab.export(result.artifact, tmp_path / "folder", format="transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "folder")
    own = transformers.AutoTokenizer.from_pretrained(tmp_path / "folder")
    assert model.config.vocab_size == len(own) < 0.75 * len(tokenizer())
    prompts = [each["prompt"] for each in TEST[:10]]
    assert answers_of(model, prompts, own) == answers_of(decoders.tuned(), prompts)
    for text in ("Καλημέρα 🙂", decoders.UNUSED_WORDS):
        assert own.decode(own(text).input_ids) == text
    assert (own.chat_template, own.eos_token) == (decoders.TEMPLATE, END)
    assert (model.generation_config.temperature, model.generation_config.eos_token_id) == (0.7, own.eos_token_id)


def with_levels():
    return trimmed(opened(decoders.tuned(), tokenizer()), [Example(*each.values()) for each in TRAIN])


def test_a_budget_takes_tokens_that_no_text_needs_before_weights_and_leaves_those_that_new_texts_do():
    start, levels = with_levels()
    whole = decoders.tuned().config
    keep = f"params={start.model.num_parameters() - 1}"
    settings = {"keep": keep, "options": {"vocabulary": True, "plans": 1}, "test": TEST[:2]}
    spare = prune(val=TEST, **settings).model.config
    assert spare.vocab_size in map(len, levels)
    assert (spare.num_hidden_layers, spare.intermediate_size) == (whole.num_hidden_layers, whole.intermediate_size)

    own = Tokeniser(start.manifest).backend
    words = [own.decode([number]) for number in range(start.model.config.vocab_size) if number not in levels[0]]
    new = [
        {"prompt": each["prompt"].replace("?", f"{word}?"), "completion": " a"}
        for each, word in zip(TEST, cycle(words))
    ]
    needed = prune(val=new, **settings)
    assert (needed.model.config.vocab_size, needed.budget["met"]) == (start.model.config.vocab_size, True)


@torch.no_grad()
def test_a_vocabulary_costs_what_the_library_finds_an_answer_to_lose():
    start, levels = with_levels()
    larger, smaller = (Tokeniser(each.manifest) for each in (start, with_only(start, levels[-1])))
    example = Example(TEST[0]["prompt"], decoders.UNUSED_WORDS[:140])
    corpus = Corpus(encoded([example], larger))

    def nats(ids):
        first = corpus.texts[0].start
        return cross_entropy(start.model(ids[None]).logits[0, first - 1 : -1], ids[first:], reduction="sum")

    text = example.prompt + example.answer
    before, after = torch.tensor(larger.encode(text)), torch.tensor(levels[-1])[smaller.encode(text)]
    losses = losses_of(levels, Shapes(start), corpus)
    assert len(after) > len(before)
    assert float(losses[-1]) == pytest.approx(
        float(nats(after) - nats(before)) / (len(before) - corpus.texts[0].start), 1e-3
    )
    assert losses.tolist() == sorted(losses.tolist())


@pytest.mark.parametrize("method", ["consensus", "cosine-blocks", "loss-blocks"])
def test_a_depth_method_finds_the_layer_that_does_least(method):
    model = untrained()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        model.model.layers[2].get_submodule(name).weight.data *= 0.02
    result = prune(TRAIN[:60], model, method=method, keep="params=90%", test=TEST[:2])
    assert [each["removed"] for each in result.details["rounds"]] == ["model.layers.2"]
    assert result.kept_channels()["model.layers.2.mlp.up_proj"]["original"] == "model.layers.3.mlp.up_proj"


@pytest.mark.slow
@pytest.mark.parametrize("method", DEPTH_METHODS)
def test_every_depth_method_meets_its_budget_and_gains_from_the_repair(method):
    plain, repaired = (prune(method=method, keep="params=65%", steps=4, repair=each) for each in (False, True))
    assert (plain.model.config.num_hidden_layers, plain.steps) == (2, 4)
    assert repaired.pruned.figures["perplexity"] < plain.pruned.figures["perplexity"]
    with pytest.raises(PrunelabError, match=r"out of reach. The smallest size is [\d,]+ parameters"):
        prune(method=method, keep="params=20%", steps=4)


def test_a_budget_out_of_reach_is_refused_with_one_that_is_met():
    with pytest.raises(PrunelabError, match=r"smallest size is .* \((params=[\d.]+%)\)") as refusal:
        prune(keep="params=2%")
    least = str(refusal.value).partition("(")[2].partition(")")[0]
    assert prune(TRAIN[:40], keep=least, test=TEST[:2]).budget["met"]


def test_protected_layers_and_round_to_hold():
    config = prune(TRAIN[:60], keep="params=70%", protect="model.layers.*.self_attn", round_to=24).model.config
    assert (config.num_hidden_layers, config.num_attention_heads, config.hidden_size) == (4, 4, 64)
    assert config.intermediate_size in (24, 48)


@pytest.mark.slow
def test_a_latency_budget_is_met_as_timed(time_by_size):
    result = prune(keep="latency=50%")
    assert 0.4 < result.pruned.params / result.original.params == pytest.approx(1 / result.speedup)
    assert result.budget["met"]
    settings = result.pruned.latency_settings
    assert settings["reading_ms"] + settings["writing_ms"] == pytest.approx(result.pruned.latency_ms)
    assert settings["answer_tokens"] == len(tokenizer()(" a fruit" + END).input_ids)
    with pytest.raises(PrunelabError, match="latency=2% is out of reach"):
        prune(keep="latency=2%")


@pytest.mark.slow
def test_no_budget_finds_a_faster_model_within_one_point(time_by_size):
    result = prune(options={})
    search = result.details["max_drop"]
    assert (search["of"], search["drop_pp"] <= 1, result.speedup > 1.5) == ("exact_match", True, True)
    # A random model matches no answer, so exact match would let all of it go.
    assert prune(TRAIN[:80], untrained(), max_drop=0.1, test=TEST[:2]).details["max_drop"]["of"] == "perplexity"


def test_the_command_line_from_checkpoint_to_report(tuned, files, cli, tmp_path, time_by_size):
    hostile = written(tmp_path / "test.jsonl", [{"prompt": "=1+1 <script>", "completion": " a tool"}, *TEST[:3]])
    out, data = tmp_path / "small", [*files[:2], "--test", hostile]
    printed = cli("prune", tuned, *data, "--keep", "params=50%", "--set", "plans=2", "--steps", 3, "--out", out)
    assert printed.exit_code == 0, printed.stderr
    assert "Exact match" in printed.stdout
    assert "ms to write" in printed.stdout
    stored = json.loads((out / "prunelab.json").read_text())["measurements"]
    again = cli.json("evaluate", out, "--against", tuned, *data)
    assert [again[side]["figures"] for side in ("original", "pruned")] == [
        stored[side]["figures"] for side in ("original", "pruned")
    ]
    assert cli("inspect", out).exit_code == 0
    page = prunelab.write_report(out).path.read_text()
    assert "=1+1 &lt;script&gt;" in page
    assert "<script>" not in page


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    settings = {"keep": "params=30%", "steps": 40, "checkpoint": tmp_path, "checkpoint_every": 0}
    states, calls = distilling.Teacher.states, []

    def stopping(self, batch):
        calls.append(1)
        if len(calls) == 20:
            raise KeyboardInterrupt
        return states(self, batch)

    monkeypatch.setattr(distilling.Teacher, "states", stopping)
    with pytest.raises(KeyboardInterrupt):
        prune(**settings)
    resumed = prune(**settings).model.state_dict()
    # The step that was stopped, and the one that tried the rate.
    assert len(calls) == 40 + 2
    for name, each in small(40).model.state_dict().items():
        torch.testing.assert_close(resumed[name], each)


@pytest.mark.slow
def test_a_study_compares_the_depth_methods(tuned, files, tmp_path):
    study = {
        "models": [tuned],
        "data": [{"name": str(files[1]), "test": str(files[3])}],
        "methods": ["consensus", "cosine-blocks", "loss-blocks", "random-blocks"],
        "budgets": ["params=65%"],
        "seeds": [0],
    }
    results = prunelab.run_study(study, tmp_path / "study", workers=0)
    assert [record.message for _, record in results if not record.measured] == []
    assert "of exact match against the unpruned model" in prunelab.write_report(tmp_path / "study").answers[0]


def test_training_that_does_not_fit_in_memory_is_refused_or_left_out(monkeypatch, default_steps):
    monkeypatch.setattr(distilling, "free_memory", lambda device: 1000)
    with pytest.raises(PrunelabError, match="Training this model needs about"):
        prune(TRAIN[:40], keep="params=50%", steps=5)
    assert prune(TRAIN[:40], keep="params=50%", test=TEST[:2]).steps == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--target", "llama.cpp"], "conda install -c conda-forge llama.cpp"),
        (["--precision", "q4_0"], "llama.cpp is not installed"),
        (["--precision", "int8"], "Use --precision q8_0"),
        (["--target", "onnxruntime"], "does not run a model that generates"),
        (["--method", "thinet"], "These do: auto, bert-theseus, consensus"),
        (["--keep", "flash=1MB"], "not in flash"),
        (["--robustness", "fgsm"], "robustness does not apply"),
        (["--time", "0.01s"], "is too short"),
    ],
)
def test_a_mistake_is_refused_and_writes_nothing(flags, cause, tuned, files, cli, tmp_path):
    assert cause in cli.refusal("prune", tuned, *files, "--keep", "params=50%", *flags, "--out", tmp_path / "a")
    assert not list(tmp_path.iterdir())


def test_other_models_and_commands_are_told_apart(tuned, files, cli, tmp_path):
    other = ["prune", "mlp:8", "--data", "digits", "--keep", "flops=50%", "--out", tmp_path / "a"]
    for flags, cause in (
        (["--target", "llama.cpp"], "is for models that generate"),
        (["--task", "generate"], "this is none"),
        (["--precision", "q4_0"], "does not run q4_0"),
    ):
        assert cause in cli(*other, *flags).stderr
    assert "generates text" in cli.refusal("train", tuned, *files, "--out", tmp_path / "a")
    assert "--format gguf" in cli.refusal("export", tuned, "--out", tmp_path / "a.onnx")
    with pytest.raises(PrunelabError, match="needs its tokeniser"):
        prunelab.prune(untrained(), TRAIN, keep="params=50%")
    with pytest.raises(PrunelabError, match="needs texts"):
        prune(torch.ones(9, 4, dtype=torch.long), keep="params=50%")
    with pytest.raises(PrunelabError, match="line 2: a chat is a list of messages"):
        prune([{"messages": [{"role": "user", "content": "a"}]}, {"messages": [{"from": "human"}]}], keep="params=50%")


def test_a_mistyped_folder_is_not_blamed_on_the_prompts(files, tmp_path):
    with pytest.raises(PrunelabError, match=r"Cannot open hf:.*tunde"):
        prunelab.prune(f"hf:{tmp_path / 'tunde'}", files[1], keep="params=50%")
