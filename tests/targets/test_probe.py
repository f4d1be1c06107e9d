import json
import subprocess
import sys

import pytest

import prunelab
from prunelab.structure.cost import LayerShape
from prunelab.targets.probing.kit import Timings, Work
from prunelab.targets.probing.target import Predictor
from tests.networks import fitted, tinted, two_convolutions

DATA = tinted(noise=0.1)
# Runs a script where neither PyTorch nor prunelab can be imported.
BARE = """import runpy, sys
sys.modules.update(torch=None, prunelab=None, onnx=None)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")"""


def on_device(script, *arguments):
    command = [sys.executable, "-c", BARE, script, "--seconds", "0.01", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def seconds_of(work):
    """A device whose time is exactly a sum of FLOPs, values and operations."""
    return (
        sum(1e-9 * shape.flops for each in work.layers for shape in each.shapes)
        + 3e-8 * work.values
        + 1e-5 * work.operations
    )


@pytest.fixture(scope="module")
def model():
    return fitted(two_convolutions(), DATA)


@pytest.fixture(scope="module")
def kit(model, tmp_path_factory):
    result = prunelab.probe(model, tmp_path_factory.mktemp("kit"), data=DATA)
    assert on_device(result.script, "--threads", "2").returncode == 0
    return result


@pytest.fixture(scope="module")
def timings(kit, tmp_path_factory):
    """The kit's own, with times from a formula."""
    content = json.loads(open(f"{kit.path}/timings.json").read())  # noqa: PTH123, SIM115
    description = Timings.model_validate(content).kit
    content["layer_seconds"] = [[1e-9 * shape.flops for shape in each.shapes] for each in description.layers]
    content["model_seconds"] = list(map(seconds_of, description.models))
    (file := tmp_path_factory.mktemp("device") / "Board Timings.JSON").write_text(json.dumps(content))
    return file


@pytest.mark.slow
def test_a_budget_is_met_on_the_device_and_its_time_is_labelled_predicted(model, kit, timings, tmp_path):
    from prunelab.targets.deployed import Deployed

    result = prunelab.prune(model, DATA, keep="latency=50%", target=timings)
    real = [seconds_of(Work.of(Deployed(each, result.artifact.preprocessing))) for each in (model, result.model)]
    assert result.pruned.latency_ms == pytest.approx(1000 * real[1], rel=0.01)
    assert 0.3 < real[1] / real[0] <= 0.5
    how = result.pruned.latency_settings
    assert (result.target, how["predicted"], how["threads"], result.budget["met"]) == ("onnxruntime", True, 2, True)
    assert "as predicted for" in how["runtime"]
    assert (
        prunelab.evaluate(result.artifact, DATA, latency=True, target=str(timings)).latency_ms
        == result.pruned.latency_ms
    )

    prunelab.export(result.artifact, tmp_path / "small.onnx")
    confirmed = json.loads(on_device(kit.script, "--model", tmp_path / "small.onnx").stdout)
    assert confirmed["speedup"] == pytest.approx(confirmed["original_ms"] / confirmed["latency_ms"])
    (tmp_path / "small.tflite").touch()
    assert "is not a .onnx file" in on_device(kit.script, "--model", tmp_path / "small.tflite").stderr


def test_a_layer_that_was_not_timed_gets_the_speed_of_the_nearest(timings):
    predictor = Predictor(Timings.model_validate_json(timings.read_text()))
    shape = LayerShape(24, 40, (9, 9), 1, (3, 3), (1, 1), (1, 1), (2, 2))
    assert predictor.layer_seconds([shape], False) == [pytest.approx(1e-9 * shape.flops, rel=0.02)]


@pytest.mark.slow
def test_timings_for_another_model_runtime_or_precision_are_refused(model, timings, tmp_path):
    with pytest.raises(prunelab.PrunelabError, match="for another model"):
        prunelab.prune(two_convolutions(32), DATA, keep="latency=50%", target=timings)
    with pytest.raises(prunelab.PrunelabError, match="for another precision: float32, and this is int8"):
        prunelab.prune(model, DATA, keep="latency=50%", target=timings, precision="int8")
    content = json.loads(timings.read_text())
    content["kit"] |= {"target": "litert", "precision": "int8"}
    (tmp_path / "other.json").write_text(json.dumps(content))
    quantised = prunelab.prune(model, DATA, precision="int8").artifact
    with pytest.raises(prunelab.PrunelabError, match="for another runtime: litert"):
        prunelab.evaluate(quantised, DATA, latency=True, target=tmp_path / "other.json")


def test_a_file_that_holds_no_timings_is_refused(cli, kit, timings, tmp_path):
    content = json.loads(timings.read_text())
    (tmp_path / "short.json").write_text(json.dumps(content | {"model_seconds": [1.0]}))
    (tmp_path / "cut.json").write_text(timings.read_text()[:500])
    causes = {f"{kit.path}/kit.json": "has no timings", tmp_path / "short.json": "a time for each"}
    for file, cause in (causes | {tmp_path / "cut.json": "Cannot read", tmp_path / "none.json": "Cannot read"}).items():
        assert cause in cli.refusal("evaluate", "resnet20", "--data", "digits", "--latency", "--target", file)
    assert "without PyTorch" in cli.refusal("probe", "resnet20", "--target", "executorch", "--out", tmp_path / "k")
    assert "already exists" in cli.refusal("probe", "resnet20", "--out", kit.path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["onnxruntime", "litert", "openvino"])
def test_an_int8_kit_runs_with_only_its_runtime_and_serves_a_frontier(name, model, tmp_path):
    kit = prunelab.probe(model, tmp_path, data=DATA, target=name, precision="int8")
    done = on_device(kit.script)
    assert done.returncode == 0, done.stderr
    found = prunelab.frontier(model, DATA, target=tmp_path / "timings.json", points=1, options={"resize": False})
    original = found.to_dict()["original"]
    assert (found.target, original["latency_settings"]["predicted"]) == (name, True)
    assert original["latency_ms"] == pytest.approx(
        1000 * json.loads((tmp_path / "timings.json").read_text())["model_seconds"][0]
    )
