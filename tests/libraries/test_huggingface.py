"""Hugging Face models, from a folder to an artifact that `transformers` uses."""

import csv
import io
import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from scipy.stats import spearmanr

import prunelab
from prunelab import PrunelabError
from tests.any_models import batches_for, encoder, review_model, reviews, tokenizer
from tests.masked_twin import randomised

TEXTS, LABELS = reviews()
STORED = Path(__file__).with_name("stored")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return review_model(tmp_path_factory.mktemp("published"))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rows = (f"{text}\t{['negative', 'Positive'][label]}\n" for text, label in zip(TEXTS, LABELS, strict=True))
    (file := tmp_path_factory.mktemp("texts") / "reviews.tsv").write_text("Review\tlabel\n" + "".join(rows))
    return file


@pytest.fixture(scope="module")
def small(published, table, tmp_path_factory):
    result = prunelab.prune(f"hf:{published}", prunelab.load_data(table, text="review"), keep="flops=40%")
    return result.save(tmp_path_factory.mktemp("pruned") / "small")


@pytest.mark.slow
def test_the_artifact_works_in_a_pipeline_with_no_network(small, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It used the network."))
    artifact = prunelab.load(small)
    own = transformers.AutoTokenizer.from_pretrained(small)
    answers = transformers.pipeline("text-classification", artifact.model, tokenizer=own, device="cpu")(TEXTS[:40])
    assert [each["label"] for each in answers] == [["NEGATIVE", "POSITIVE"][label] for label in LABELS[:40]]
    predicted = list(prunelab.predict(artifact, TEXTS[:40]))
    assert [each.confidence for each in predicted] == pytest.approx([each["score"] for each in answers], abs=1e-5)


def test_the_commands_remember_the_column(small, published, table, cli):
    found = cli.json("evaluate", small, "--data", table, "--against", f"hf:{published}")
    assert (found["pruned"]["accuracy"], found["pruned"]["samples"], list(found["fidelity"])) == (1, 80, ["logits"])
    assert found["flops_reduction_pct"] >= 60
    rows = list(csv.DictReader(io.StringIO(cli("predict", small, table).stdout)))
    assert [row["label"] == "POSITIVE" for row in rows] == LABELS
    assert (
        "Task classify, from input_ids (64,), token_type_ids (64,), attention_mask (64,) to logits (2,)"
        in cli("inspect", small).stdout
    )


@pytest.mark.slow
def test_lines_without_labels_are_pruned_on_and_the_odd_ones_counted(published, cli, tmp_path):
    (file := tmp_path / "lines.txt").write_text("\n".join([*TEXTS[:90], "", "  ", "good " * 63, *TEXTS[90:99]]))
    done = cli(
        "prune", f"hf:{published}", "--data", file, "--keep", "flops=80%", "--no-latency", "--out", tmp_path / "a"
    )
    for words in (
        "2 of 102 lines are empty",
        "1 of 100 texts are too long, and are cut at 64",
        "agreement with the original",
        "Task: classify",
    ):
        assert words in done.stderr
    assert "Relative error: logits" in done.stdout
    numbers = [each.row for each in prunelab.predict(tmp_path / "a", file)]
    assert numbers == [*range(1, 91), *range(93, 103)]


@pytest.mark.slow
def test_an_embedder_is_judged_by_spearman(tmp_path):
    model, words = randomised(encoder("BertModel")), tokenizer()
    pairs, scores = list(zip(TEXTS[:60], TEXTS[100:160], strict=True)), np.random.RandomState(0).rand(60)
    result = prunelab.prune(model, TEXTS, test=(pairs, scores), preprocessing=words, keep="flops=80%")

    def embedded(text):
        return result.model(**words(text, return_tensors="pt")).last_hidden_state.mean(1)

    cosines = [torch.cosine_similarity(embedded(a), embedded(b)).item() for a, b in pairs]
    assert (result.task, result.likeness["cosine"] > 0.99) == ("embed", True)
    assert result.pruned.figures["spearman"] == pytest.approx(spearmanr(cosines, scores).statistic, abs=2e-3)
    assert prunelab.load(result.save(tmp_path / "a")).preprocessing.tokenizer
    with pytest.raises(PrunelabError, match="its task is embed"):
        list(prunelab.predict(tmp_path / "a", TEXTS))


@pytest.mark.slow
def test_heads_units_and_whole_layers_go_where_a_norm_follows_the_sum():
    model = randomised(encoder("BertModel"))
    idle = model.encoder.layer[1]
    with torch.no_grad():
        for part in (idle.attention.output, idle.output):
            for parameter in part.dense.parameters():
                parameter.zero_()
        for norm in (model.encoder.layer[0].output.LayerNorm, idle.attention.output.LayerNorm, idle.output.LayerNorm):
            norm.reset_parameters()
    batches = batches_for(model)
    result = prunelab.prune(model, batches, keep="flops=68%")
    assert (result.details["rounds"], len(result.model.encoder.layer)) == ([{"removed": "encoder.layer.1"}], 2)
    assert max(result.fidelity.values()) < 1e-3
    layers = prunelab.prune(model, batches, keep="width=50%").model.encoder.layer
    assert {(each.attention.self.query.out_features, each.intermediate.dense.out_features) for each in layers} == {
        (16, 32)
    }


@pytest.mark.slow
def test_a_layer_whose_norm_matters_stays_though_its_branches_are_idle():
    model = randomised(encoder("BertModel"))
    with torch.no_grad():
        for part in (model.encoder.layer[2].attention.output, model.encoder.layer[2].output):
            part.dense.weight.zero_()
            part.dense.bias.zero_()
            part.LayerNorm.weight.normal_()
    result = prunelab.prune(model, batches_for(model), keep="flops=72%")
    assert (result.details["rounds"], max(result.fidelity.values()) < 0.05) == ([], True)


@pytest.mark.slow
def test_images_get_the_processors_size_and_normalisation(tmp_path):
    model = encoder("ViTForImageClassification", id2label={0: "dark", 1: "light"})
    model.save_pretrained(tmp_path / "vit")
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.1, 0.2, 0.3])
    processor.save_pretrained(tmp_path / "vit")
    (tmp_path / "photos").mkdir()
    for number in range(20):
        Image.linear_gradient("L").rotate(17 * number).resize((50, 30)).convert("RGB").save(
            tmp_path / f"photos/{number:02}.png"
        )
    result = prunelab.prune(f"hf:{tmp_path / 'vit'}", tmp_path / "photos", keep="flops=80%")
    folder, photo = result.save(tmp_path / "a"), str(tmp_path / "photos/03.png")
    own = transformers.AutoImageProcessor.from_pretrained(folder)
    answer = transformers.pipeline(
        "image-classification", prunelab.load(folder).model, image_processor=own, device="cpu"
    )(photo)[0]
    (predicted,) = prunelab.predict(folder, photo)
    assert (predicted.label, predicted.confidence) == (answer["label"], pytest.approx(answer["score"], abs=1e-4))


@pytest.mark.slow
def test_int8_under_a_latency_budget_is_scored_on_its_file(published, table, cli, tmp_path, simulated):
    import onnxruntime

    request = ["--text", "review", "--precision", "int8", "--keep", "latency=70%", "--steps", 10]
    found = cli.json("prune", f"hf:{published}", "--data", table, "--test", table, *request, "--out", tmp_path / "a")
    cli.json("export", tmp_path / "a", "--out", tmp_path / "a.onnx")
    inputs = dict(tokenizer()(TEXTS, padding=True, return_tensors="np"))
    answers = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(["logits"], inputs)[0].argmax(1)
    assert found["pruned"]["accuracy"] == (answers == LABELS).mean() > 0.95
    assert (found["budget"]["met"], found["details"]["int8"]["integer"] > 0) == (True, True)


def test_remote_code_is_refused_by_name(published, tmp_path):
    remote = shutil.copytree(published, tmp_path / "remote")
    (remote / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (remote / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(PrunelabError, match="needs remote code"):
        prunelab.load_model(f"hf:{remote}")
    assert not (tmp_path / "ran").exists()


def test_a_batch_with_the_wrong_keyword_is_shown_beside_the_signature():
    with pytest.raises(
        PrunelabError, match=r"takes \(input_ids=None, attention_mask=None.*gives \(tokens=int64\[2, 4\]\)"
    ):
        prunelab.prune(encoder("BertModel"), {"tokens": torch.ones(9, 4, dtype=torch.long)}, keep="flops=50%")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda base: base.update(name="hf:pipeline"), "has no model pipeline"),
        (lambda base: base["config"].update(num_hidden_layers=10**6), "the limit is 1,024"),
        (lambda base: base["config"].update(backbone="hf-hub:someone/else"), "names nothing outside"),
        (lambda base: base["config"].update(attn_implementation="someone/kernel", auto_map={"AutoModel": "a.b"}), None),
    ],
)
def test_a_stored_configuration_leads_nowhere(change, message, small, tmp_path):
    manifest = json.loads((file := shutil.copytree(small, tmp_path / "a") / "prunelab.json").read_text())
    change(manifest["base"])
    file.write_text(json.dumps(manifest))
    if message is None:
        assert prunelab.load(tmp_path / "a").model.config._attn_implementation == "sdpa"
        return
    with pytest.raises(PrunelabError, match=message):
        prunelab.load(tmp_path / "a")


def test_a_bare_classifier_is_matched_to_the_tables_labels_by_name(published, table):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(published)
    model.config.id2label = {0: "positive", 1: "negative"}
    found = prunelab.evaluate(model, prunelab.load_data(table, text="review"), preprocessing=tokenizer())
    assert found.accuracy == 0


def test_a_stored_text_artifact_gives_the_answers_that_it_gave():
    expected = json.loads((STORED / "expected.json").read_text())
    found = [[each.label, pytest.approx(each.confidence, abs=1e-5)] for each in prunelab.predict(STORED, TEXTS[:8])]
    assert found == expected


def test_folders_with_other_names_do_not_rename_the_models_classes(tmp_path):
    encoder("ViTForImageClassification", id2label={0: "dog", 1: "cat"}).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path / "vit")
    for name in ("cats", "dogs"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (16, 16)).save(tmp_path / "photos" / name / "0.png")
    with pytest.raises(PrunelabError, match="classes that the model does not know: cats, dogs"):
        prunelab.evaluate(f"hf:{tmp_path / 'vit'}", tmp_path / "photos")


def test_an_embedder_is_compared_with_its_original_without_the_head(published, cli, tmp_path):
    (file := tmp_path / "texts.csv").write_text("\n".join(["text", *TEXTS[:40]]))
    settings = {"task": "embed", "method": "magnitude", "keep": "flops=80%"}
    folder = prunelab.prune(f"hf:{published}", file, **settings).save(tmp_path / "a")
    assert 0.5 < cli.json("evaluate", folder, "--data", file, "--against", f"hf:{published}")["likeness"]["cosine"] < 1


def test_a_tokeniser_makes_a_table_texts(published, tmp_path):
    (file := tmp_path / "texts.csv").write_text("text,label\ngood a,1\nbad b,0\n")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(published)
    assert prunelab.evaluate(model, file, preprocessing=tokenizer()).accuracy == 1


@pytest.mark.slow
@pytest.mark.parametrize(("training", "rate"), [({}, 1.25e-5), ({"lr": 3e-4}, 3e-4)])
def test_a_classifier_that_can_afford_only_small_batches_gets_a_lower_rate(training, rate, monkeypatch):
    monkeypatch.setattr("prunelab.methods.auto.distilling._afforded", lambda *_: (2, 8))
    model = encoder("BertForSequenceClassification")
    result = prunelab.prune(model, batches_for(model), keep="flops=70%", steps=2, training=training)
    assert result.artifact.manifest.provenance[-1]["training"]["lr"] == pytest.approx(rate)


@pytest.mark.slow
def test_distillation_leaves_the_token_tables_as_they_are():
    model = encoder("BertForSequenceClassification")
    untrained, trained = (
        prunelab.prune(model, batches_for(model), keep="flops=70%", steps=steps, training={"keep_best": False}).model
        for steps in (0, 2)
    )
    assert torch.equal(*(each.get_input_embeddings().weight for each in (untrained, trained)))
    assert not torch.equal(untrained.classifier.weight, trained.classifier.weight)
