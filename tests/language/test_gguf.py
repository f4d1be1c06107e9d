"""GGUF files, against llama.cpp's own programs."""

import copy
import subprocess

import gguf
import pytest
import torch

import prunelab
from prunelab import PrunelabError
from prunelab.api.language.subject import opened
from prunelab.language.shapes import Kept, Shapes
from prunelab.targets.llama_cpp.target import InLlamaCpp
from tests import decoders
from tests.decoders import TEST, TRAIN, greedy, tokenizer, untrained

IDS = torch.randint(4, 500, (40,), generator=torch.Generator().manual_seed(0)).tolist()
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
LONG = {
    "rope_type": "longrope",
    "short_factor": [1, 2, 3, 1, 2, 3],
    "long_factor": [9] * 6,
    "partial_rotary_factor": 0.75,
}
CASES = {name: (name, {}) for name in decoders.FAMILIES if name != "gpt_bigcode"}
CASES["yarn"] = "qwen3", {"rope_parameters": YARN}
CASES["own-yarn"] = "llama", {"rope_parameters": YARN | {"attention_factor": 1.5, "beta_fast": 4}}
CASES["longrope"] = (
    "phi3",
    {"rope_parameters": LONG, "original_max_position_embeddings": 256, "max_position_embeddings": 4096},
)
CASES["in-turn"] = "gpt_neox", {"use_parallel_residual": False}
CASES["llama3"] = "llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}
CASES["linear"] = "llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}


def in_llama_cpp(file, prompt):
    """The greedy answer, by a program that prunelab does not use."""
    flags = ["--model", file, "--prompt", prompt, "--predict", "8", "--temp", "0", "-no-cnv", "--no-display-prompt"]
    done = subprocess.run(
        ["llama-completion", *flags, "--offline"], capture_output=True, stdin=subprocess.DEVNULL, check=True
    )
    return done.stdout.decode().partition("[end of text]")[0].strip()


def test_without_llama_cpp_the_file_is_written_in_16_bits_and_the_message_says_how_to_install(tuned, cli, tmp_path):
    printed = cli("export", tuned, "--format", "gguf", "--out", tmp_path / "a.gguf")
    assert (printed.exit_code, "conda install -c conda-forge llama.cpp" in printed.stderr) == (0, True)
    reader = gguf.GGUFReader(tmp_path / "a.gguf")
    table = next(each for each in reader.tensors if each.name == "token_embd.weight")
    assert torch.tensor(table.data).equal(decoders.tuned().get_input_embeddings().weight.half())
    assert reader.fields["tokenizer.chat_template"].contents() == decoders.TEMPLATE
    assert "--force" in cli.refusal("export", tuned, "--out", tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gpt_bigcode", {}, "no GGUF of a gpt_bigcode model"),
        ("llama", {"hidden_act": "relu"}, "with relu"),
        ("qwen2", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "with dynamic"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 4}}, "with beta_fast"),
        ("gemma2", {"layer_types": ["full_attention"] * 4}, "one pattern of sliding windows"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(family, settings, cause, tmp_path):
    with pytest.raises(PrunelabError, match=cause):
        prunelab.export(untrained(family, **settings), tmp_path / "a.gguf", preprocessing=tokenizer())
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_cut_of_each_family_gives_its_own_logits_in_llama_cpp(case, llama_cpp, tmp_path):
    family, settings = CASES[case]
    sentencepiece = family.startswith(("gemma", "mistral"))
    shapes = Shapes(opened(untrained(family, sentencepiece, **settings), tokenizer(sentencepiece)))
    heads = torch.arange(4) if "heads" in shapes.held else torch.tensor([1, 2])
    cut = shapes.sliced(range(shapes.depth - 1), Kept(torch.arange(96), heads, torch.arange(64)))
    assert prunelab.export(cut, tmp_path / "a.gguf").checked
    found = torch.cat([each for _, each in InLlamaCpp(tmp_path / "a.gguf").logits([IDS], [1])])
    eager = copy.deepcopy(cut.model)
    # Only this attention caps Gemma 2's scores.
    eager.set_attn_implementation("eager")
    expected = eager(torch.tensor([IDS[:-1]])).logits[0]
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.slow
def test_what_is_reported_is_what_llama_cpp_answers(llama_cpp, tuned, files, cli, tmp_path, time_by_size):
    request = ["--keep", "params=35%", "--set", "vocabulary=true", "--set", "plans=1", "--precision", "q4_0"]
    found = cli.json("prune", tuned, *files, "--limit", 8, *request, "--out", tmp_path / "small")
    file = tmp_path / "small.gguf"
    assert cli.json("export", tmp_path / "small", "--out", file)["bytes"] == found["pruned"]["bytes"]
    assert (found["target"], found["precision"]) == ("llama.cpp", "q4_0")
    assert gguf.GGMLQuantizationType.Q4_0 in {each.tensor_type for each in gguf.GGUFReader(file).tensors}
    assert found["pruned"]["bytes"] < found["details"]["quantised_alone"]["bytes"] < found["original"]["bytes"]
    for each in found["details"]["answers"]:
        assert in_llama_cpp(file, each["prompt"]) == each["pruned"]
    assert "vocabulary of its own" in cli.refusal("evaluate", file, "--against", tuned, *files)


@pytest.mark.slow
def test_in_floats_both_runtimes_give_the_same_figures_and_answers(llama_cpp, tuned, tmp_path):
    file = prunelab.export(tuned, tmp_path / "a.gguf").path
    expected = prunelab.evaluate(tuned, TEST, target="transformers")
    found = prunelab.evaluate(file, TEST, against=tuned, latency=True)
    assert found.pruned.figures == pytest.approx(expected.figures, rel=0.02)
    assert (found.pruned.latency_settings["runtime"], found.pruned.latency_ms > 0) == ("llama.cpp", True)
    for each in TRAIN[:3]:
        ids = greedy(decoders.tuned(), tokenizer(), each["prompt"])
        assert in_llama_cpp(file, each["prompt"]) == tokenizer().decode(ids, skip_special_tokens=True).strip()


@pytest.mark.slow
def test_a_frontier_has_the_unpruned_model_at_each_precision(llama_cpp, tuned, files, cli, tmp_path, time_by_size):
    found = cli.json("frontier", tuned, *files, "--limit", 8, "--points", 2, "--out", tmp_path / "frontier")
    assert [each["name"] for each in found["baselines"]] == ["original", "q8_0", "q4_k_m", "q4_0"]
    assert {each["params"] for each in found["baselines"]} == {decoders.tuned().num_parameters()}
    assert found["points"][-1]["speedup"] > found["baselines"][-1]["speedup"] > 1
    assert prunelab.load(tmp_path / "frontier/q4_0").precision == "q4_0"
    assert "--format gguf" in (tmp_path / "frontier/report.html").read_text()
