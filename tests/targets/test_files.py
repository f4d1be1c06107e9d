import json
import os
import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import prunelab
from tests import networks
from tests.masked_twin import randomised
from tests.structure.test_architectures import SHALLOW


def onnx_scores(path, inputs):
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"input": inputs.numpy()})[0])


@pytest.fixture(scope="module")
def pruned(digits_resnet, tmp_path_factory):
    result = prunelab.prune(digits_resnet, "digits", method="first-blocks", keep="flops=42%", steps=60)
    return result.save(tmp_path_factory.mktemp("pruned") / "a")


@pytest.mark.slow
def test_an_export_takes_pixels_in_any_batch_and_names_its_classes(cli, pruned, tmp_path):
    artifact, test = prunelab.load(pruned), prunelab.load_data("digits").test
    images = test.store.inputs[test.rows]
    expected = artifact.model(artifact.preprocessing(images)).detach()
    for kind in ("onnx", "pt2"):
        found = cli.json("export", pruned, "--format", kind, "--out", tmp_path / f"m.{kind}")
        assert (found["bytes"], found["checked"]) == ((tmp_path / f"m.{kind}").stat().st_size, True)
        assert found["max_difference"] < 1e-4
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m.onnx", "m.pt2"]
    extras = {"classes": ""}
    program = torch.export.load(tmp_path / "m.pt2", extra_files=extras).module()
    for count in (1, 360):
        for scores in (program(images[:count] / 255), onnx_scores(tmp_path / "m.onnx", images[:count] / 255)):
            torch.testing.assert_close(scores, expected[:count], atol=1e-4, rtol=1e-4)
    metadata = {each.key: each.value for each in onnx.load(tmp_path / "m.onnx").metadata_props}
    assert json.loads(metadata["classes"]) == json.loads(extras["classes"]) == list("0123456789")
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.slow
def test_int8_is_smaller_and_its_loss_is_that_of_the_file(cli, pruned, tmp_path):
    found = cli.json("export", pruned, "--out", tmp_path / "m.onnx", "--int8", "--data", "digits")
    test = prunelab.load_data("digits").test
    predicted = onnx_scores(tmp_path / "m.onnx", test.store.inputs[test.rows] / 255).argmax(1)
    plain = prunelab.evaluate(pruned, "digits")
    assert found["accuracy_lost_pp"] == pytest.approx(
        100 * (plain.accuracy - float((predicted == test.labels).float().mean())), abs=1e-4
    )
    assert abs(found["accuracy_lost_pp"]) < 2
    assert found["bytes"] < 0.4 * 4 * plain.params
    assert "classes" in {each.key for each in onnx.load(tmp_path / "m.onnx").metadata_props}


@pytest.mark.parametrize("name", [name for name in SHALLOW if "resnet" not in name.lower()] + ["inline"])
@pytest.mark.slow
def test_each_pruned_architecture_exports(name, tmp_path):
    make, shape = SHALLOW.get(name, (networks.inline, (1, 8, 8)))
    data, method = networks.noise_data(shape, count=12), "first-blocks" if name == "inline" else "magnitude"
    result = prunelab.prune(randomised(make()), data, method=method, keep="flops=70%")
    for kind in ("onnx", "pt2"):
        prunelab.export(result.model, tmp_path / f"m.{kind}")
    expected = result.model.eval()(data[0]).detach()
    for scores in (onnx_scores(tmp_path / "m.onnx", data[0]), torch.export.load(tmp_path / "m.pt2").module()(data[0])):
        torch.testing.assert_close(scores, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["packets", "replace-layers-table"])
def test_rows_are_taken_unscaled(name, tmp_path, request):
    artifact = prunelab.load(request.config.rootpath / "tests/artifact/stored" / name)
    inputs = 200 * torch.rand(5, 1515 if name == "packets" else artifact.preprocessing.shape[0])
    if name != "packets":
        inputs[0, 0], inputs[1, 1] = torch.nan, -torch.inf
    prunelab.export(artifact, tmp_path / "m.onnx")
    expected = artifact.model(artifact.preprocessing(inputs)).detach()
    torch.testing.assert_close(onnx_scores(tmp_path / "m.onnx", inputs), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.slow
def test_an_operation_that_onnx_lacks_is_named_with_a_format_that_has_it(tmp_path):
    model = networks.Net(lambda m, x: m.a(torch.special.i0(x)), a=nn.Linear(4, 3))
    with pytest.raises(prunelab.PrunelabError, match=r'operation \w+\.\w*i0\. format="pt2"'):
        prunelab.export(model, tmp_path / "m.onnx", input_shape=[4])
    assert prunelab.export(model, tmp_path / "m.pt2", input_shape=[4]).checked
    assert [each.name for each in tmp_path.iterdir()] == ["m.pt2"]


@pytest.mark.slow
def test_a_model_that_its_export_does_not_follow_leaves_no_file(tmp_path):
    model = networks.Net(lambda m, x: m.a(x) + torch.randn_like(x), a=nn.Linear(4, 4))
    with pytest.raises(prunelab.PrunelabError, match="nothing was written"):
        prunelab.export(model, tmp_path / "m.onnx", input_shape=[4])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format onxx --out m", "Did you mean 'onnx'"),
        ("--out m.bin", "Give --format"),
        ("--format c --out m.c", "writes a folder"),
        ("--out m.onnx --int8", "needs --data"),
        ("--out m.pt2 --int8 --data digits", "Use --format onnx or --format c"),
        ("--out c --int8 --data digits", "--format onnx takes --int8"),
        ("--out c --name a;b", "letters, digits"),
        ("--out mine.onnx", "add --force"),
    ],
)
def test_refusals(cli, pruned, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.onnx").write_text("mine")
    assert message in cli.refusal("export", pruned, *flags.split())
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_evaluate_gives_the_speed_up_and_an_estimate_from_it(cli, tmp_path):
    big = prunelab.train("mlp:64", "digits", epochs=1).save(tmp_path / "big")
    small = prunelab.prune(big, "digits", method="magnitude", keep="flops=50%").save(tmp_path / "small")
    flags = "--latency", "--latency-batch", 4, "--watts", 36, "--grid-intensity", 200
    found = cli.json("evaluate", small, "--against", big, "--data", "digits", *flags)
    before, after = found["original"], found["pruned"]
    assert 0 < after["latency_ms"] <= after["latency_p95_ms"]
    assert (after["latency_settings"]["batch"], after["latency_settings"]["threads"]) == (4, 1)
    assert found["speedup"] == before["latency_ms"] / after["latency_ms"]
    hours = (before["latency_ms"] - after["latency_ms"]) / 3.6e6 * 1e6 / 4
    assert found["energy_estimate"]["co2_saved_g_per_million"] == pytest.approx(0.036 * hours * 200, abs=1e-8)


@pytest.mark.slow
def test_a_study_times_its_models_once_and_the_report_shows_it(tmp_path):
    study = {"models": "mlp:24", "data": "digits", "seeds": [0], "methods": "thinet", "budgets": "flops=50%"}
    prunelab.run_study(study, tmp_path, workers=0)
    runs = [
        prunelab.run_study(
            study | {"latency": True, "latency_options": {"seconds": 0.01, "watts": watts}}, tmp_path, workers=0
        )
        for watts in (5, 7)
    ]
    first, second = ([record for _, record in results][-1] for results in runs)
    assert [results.ran for results in runs] == [0, 0]
    assert first.measurement["latency_ms"] == second.measurement["latency_ms"]
    report = prunelab.write_report(tmp_path)
    assert f"{first.baseline_latency_ms / first.measurement['latency_ms']:.2f}x the speed" in report.answers[0]
    assert "an assumed 7 W" in report.path.read_text(encoding="utf-8")


def test_onnx_runtime_keeps_no_usage_data_to_send(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    # The check comes before the import, so that a failure sends nothing.
    script = "import os, prunelab; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'; import onnxruntime"
    subprocess.run([sys.executable, "-c", script], env=environment | {"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.rglob("*onnxruntime*"))


class GrowingPositions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(4, 24), torch.nn.Linear(24, 2)
        self.register_buffer("positions", torch.arange(8.0)[:, None])

    def forward(self, x):
        if x.shape[1] > len(self.positions):
            self.positions = torch.arange(float(x.shape[1]))[:, None]
        return self.last(self.first(x + self.positions[: x.shape[1]]).relu())


@pytest.mark.slow
def test_timing_at_other_lengths_leaves_the_results_buffers_as_they_were(tmp_path):
    settings = {"keep": "params=70%", "round_to": 1, "latency": True, "latency_options": {"seconds": 0.01}}
    result = prunelab.prune(GrowingPositions().eval(), torch.randn(100, 8, 4), **settings)
    assert prunelab.load(result.save(tmp_path / "a"), GrowingPositions()).model.positions.shape == (8, 1)
