"""Models as users have them: wrapped, reparametrised, with whole numbers going in, or one score or two outputs."""

import copy
import json
from unittest import mock

import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import prunelab
from prunelab import PrunelabError
from tests.c_models import Library
from tests.networks import Net, blobs, conv, fitted, pooled_head

ROWS = blobs((10,))


def mlp(outputs=4, *last):
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, outputs), *last)


def in_onnx(file, inputs):
    return torch.from_numpy(onnxruntime.InferenceSession(file).run(None, {"input": inputs.numpy()})[0])


def on_layers(change):
    def wrap(model):
        change(model[0])
        change(model[2])
        return model

    return wrap


def compiled_within(model):
    model[2] = torch.compile(model[2], backend="eager")
    return model


WRAPPERS = {
    "prune": on_layers(lambda layer: prune.l1_unstructured(layer, "weight", 0.3)),
    "weight_norm": on_layers(parametrizations.weight_norm),
    "the older weight_norm": on_layers(nn.utils.weight_norm),
    "spectral_norm": on_layers(nn.utils.spectral_norm),
    "orthogonal": on_layers(parametrizations.orthogonal),
    "DataParallel": nn.DataParallel,
    "compile": lambda model: torch.compile(nn.DataParallel(model), backend="eager"),
    "compile within": compiled_within,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapped_model_is_cut_and_reloads_on_the_plain_base_or_its_own(name, tmp_path):
    model = fitted(WRAPPERS[name](mlp()), ROWS)
    before, keys = model(ROWS[0]), list(model.state_dict())
    assert prunelab.train(model, ROWS, steps=0).model(ROWS[0]).allclose(before, atol=1e-6)
    result = prunelab.prune(model, ROWS, keep="params=50%", options={"depth": False, "inputs": False})
    assert (result.pruned.accuracy > 0.9, set(result.model.state_dict())) == (True, set(mlp().state_dict()))
    assert (model(ROWS[0]).equal(before), list(model.state_dict())) == (True, keys)
    result.save(tmp_path / "a")
    for base in (mlp(), model):
        assert prunelab.load(tmp_path / "a", base=base).model(ROWS[0]).equal(result.model(ROWS[0]))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_torchscript_is_refused_by_name():
    for model in (torch.jit.script(mlp()), nn.Sequential(torch.jit.trace(mlp(), ROWS[0]))):
        with pytest.raises(PrunelabError, match="TorchScript"):
            prunelab.prune(model, ROWS, keep="params=50%")


@pytest.mark.slow
def test_inference_mode_changes_nothing(tmp_path):
    model, request = fitted(mlp(), ROWS), {"keep": "params=50%", "steps": 5}
    with torch.inference_mode():
        result = prunelab.prune(copy.deepcopy(model), (ROWS[0].clone(), ROWS[1].clone()), **request)
        loaded = prunelab.load(result.save(tmp_path / "a"), base=mlp())
    assert loaded.model(ROWS[0]).equal(prunelab.prune(model, ROWS, **request).model(ROWS[0]))


@pytest.mark.parametrize("pack", [lambda y, z: (y, z), lambda y, z: {"points": z, "logits": y}])
def test_which_output_holds_the_scores_is_never_guessed(pack):
    model = Net(lambda m, x: pack(m.scores(x), m.points(x)), scores=fitted(mlp(), ROWS), points=mlp())
    with pytest.raises(PrunelabError, match="train needs a classifier"):
        prunelab.train(model, ROWS)
    if isinstance(pack(0, 0), dict):
        assert prunelab.evaluate(model, ROWS).accuracy == prunelab.evaluate(model.scores, ROWS).accuracy
        return
    assert prunelab.evaluate(model, ROWS).accuracy is None
    for call in (
        lambda: prunelab.evaluate(model, ROWS, task="classify"),
        lambda: list(prunelab.predict(model, ROWS[0])),
    ):
        with pytest.raises(PrunelabError, match=r"2 outputs \(output_0, output_1\)"):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_tensor_filled_in_place_is_repaired_as_its_vectorised_equal_is(precision, simulated):
    def looped(m, x):
        filled = torch.zeros((a := m.a(x).relu()).shape)
        for channel in range(a.shape[1]):
            filled[:, channel] = a[:, channel] / 2
        return m.head(m.c(m.b(filled).relu()).relu())

    data = blobs((3, 6, 6))
    model = fitted(Net(looped, a=conv(3, 6), b=conv(6, 24), c=conv(24, 24), head=pooled_head(24)), data)
    equal = copy.deepcopy(model)
    equal.function = lambda m, x: m.head(m.c(m.b(m.a(x).relu() / 2).relu()).relu())
    errors = []
    for each in (model, equal):
        result = prunelab.prune(each, data, keep="params=30%", protect="a", round_to=1, precision=precision)
        errors.append((result.model(data[0]) - model(data[0])).norm() / model(data[0]).norm())
        assert result.pruned.accuracy > 0.9
    assert errors[0] < 2 * errors[1] < 0.3


@pytest.mark.slow
def test_category_columns_are_cut_and_exported(tmp_path):
    inputs = torch.cat([(ROWS[1] + torch.arange(300) % 3)[:, None].float(), ROWS[0][:, :4]], 1)

    def forward(m, x):
        return m.mlp(torch.cat([m.table(x[:, 0].long()), x[:, 1:]], 1))

    model = fitted(Net(forward, table=nn.Embedding(6, 6), mlp=mlp()), data := (inputs, ROWS[1]))
    result = prunelab.prune(model, data, keep="params=50%")
    prunelab.export(result.artifact, tmp_path / "a.onnx")
    assert result.pruned.accuracy > 0.8
    torch.testing.assert_close(in_onnx(tmp_path / "a.onnx", inputs), result.model(inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_token_ids_are_timed_quantised_and_exported(tmp_path):
    ids = torch.randint(5, (300, 7)) + 5 * ROWS[1][:, None]
    model = Net(lambda m, x: m.mlp(m.table(x).mean(1)), table=nn.Embedding(20, 10), mlp=mlp())
    request = {"keep": "params=60%", "latency": True, "latency_options": {"seconds": 0.05}}
    result = prunelab.prune(fitted(model, data := (ids, ROWS[1])), data, precision="int8", **request)
    assert (result.speedup > 0, result.pruned.accuracy) == (True, 1)
    prunelab.export(result.artifact, tmp_path / "int8.onnx")
    assert prunelab.export(model, tmp_path / "plain.onnx", int8=True, data=data).int8_accuracy == 1
    prunelab.export(model, tmp_path / "a.pt2", data=data)
    for scores in (in_onnx(tmp_path / "int8.onnx", ids), torch.export.load(tmp_path / "a.pt2").module()(ids)):
        assert scores.argmax(1).equal(ROWS[1])
    with pytest.raises(PrunelabError, match="whole numbers"):
        prunelab.export(model, tmp_path / "c", data=data)


BINARY = blobs((10,), classes=2, noise=2.5)
ONE_SCORE = {
    "a probability": (lambda: mlp(1, nn.Sigmoid()), F.binary_cross_entropy, 0.5),
    "a flat logit": (lambda: mlp(1, nn.Flatten(0)), F.binary_cross_entropy_with_logits, 0),
}


def binary(name):
    make, loss, threshold = ONE_SCORE[name]
    return fitted(make(), BINARY, loss=lambda scores, labels: loss(scores.ravel(), labels.float())), threshold


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_SCORE)
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_one_score_stays_one_score_and_is_judged_at_its_threshold(name, precision, tmp_path):
    (model, threshold), (inputs, labels) = binary(name), BINARY
    result = prunelab.prune(model, BINARY, test=BINARY, keep="params=40%", steps=10, precision=precision)
    assert (result.model(inputs).shape, result.model._forward_hooks) == (model(inputs).shape, {})
    loaded = prunelab.load(result.save(tmp_path / "a"), base=model)
    prunelab.export(loaded, tmp_path / "a.onnx")
    answers = in_onnx(tmp_path / "a.onnx", inputs).squeeze(1) > threshold
    assert 0.8 < result.pruned.accuracy == pytest.approx(float((answers == labels).float().mean()))
    assert [int(each.label) for each in prunelab.predict(loaded, inputs)] == answers.tolist()


@pytest.mark.parametrize("name", ONE_SCORE)
def test_the_c_and_predict_read_one_score(name, tmp_path):
    model, threshold = binary(name)
    scores = model(inputs := BINARY[0][:20]).detach().ravel()
    prunelab.export(model, tmp_path / "c", input_shape=[10])
    library = Library(tmp_path / "c", 1)
    assert [library.predict(row)[0] for row in inputs] == (scores > threshold).tolist()
    second = scores if threshold else scores.sigmoid()
    confidences = [each.confidence for each in prunelab.predict(model, inputs)]
    assert confidences == pytest.approx(second.maximum(1 - second).tolist(), abs=1e-5)


def test_one_number_is_not_taken_for_a_classifier_of_anything_else():
    with pytest.raises(PrunelabError, match="two classes, and the data has 4"):
        prunelab.prune(mlp(1), ROWS, keep="params=50%")
    for data in (ROWS[0], (ROWS[0], ROWS[0][:, :1])):
        assert prunelab.inspect(mlp(1), data)["task"] == "match"


@pytest.mark.parametrize("key", ["1.weight", "3.bias"])
def test_weights_that_hold_nan_are_refused_as_they_load(key, tmp_path, cli):
    artifact = prunelab.load_model("mlp:8", "digits")
    artifact.model.state_dict()[key].view(-1)[0] = torch.nan
    save_file(artifact.model.state_dict(), tmp_path / "w.safetensors")
    for call in (
        lambda: prunelab.load(artifact.save(tmp_path / "a")),
        lambda: prunelab.load_model("mlp:8", weights=tmp_path / "w.safetensors"),
        lambda: list(prunelab.predict(artifact, torch.ones(2, 1, 8, 8))),
        lambda: prunelab.export(artifact, tmp_path / "a.onnx"),
    ):
        with pytest.raises(PrunelabError, match=f"NaN or infinite values in {key}"):
            call()


def test_scores_that_are_nan_are_no_prediction():
    with pytest.raises(PrunelabError, match="for row 2"):
        list(prunelab.predict(mlp(), torch.tensor([[0.0] * 10, [torch.nan] * 10])))


@pytest.mark.parametrize("classes", [["a", "b"], ["a", "b", "c", "d"], ["a", "a", "c"]])
def test_an_edited_class_list_is_blamed(classes, tmp_path, cli):
    (table := tmp_path / "t.csv").write_text("x,label\n" + "".join(f"{n},{'abc'[n % 3]}\n" for n in range(60)))
    manifest = prunelab.train("mlp:4", table, steps=1).save(folder := tmp_path / "a") / "prunelab.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"classes": classes}))
    for command in (
        ["evaluate", folder, "--data", table],
        ["predict", folder, table],
        ["export", folder, "--out", tmp_path / "c"],
    ):
        assert "In prunelab.json, `classes`" in cli.refusal(*command)


@pytest.mark.usefixtures("default_steps")
def test_an_int8_export_and_a_studys_cell_neither_train_nor_search(tmp_path, monkeypatch):
    model = fitted(mlp(), ROWS)
    monkeypatch.setattr("torch.optim.Optimizer.__init__", mock.Mock(side_effect=AssertionError("It trained.")))
    written = prunelab.export(model, tmp_path / "c", int8=True, data=ROWS)
    assert written.layers == ["dense"] * 3
    assert written.flash_bytes > sum(each.numel() for each in model.parameters())

    study = {"models": model, "data": ROWS, "methods": "auto", "budgets": "params=50%", "seeds": [0]}
    assert prunelab.run_study(study, tmp_path / "study", workers=0).to_dict()["counts"] == {"done": 2}
