"""The rules that hold for every target, over the registry and the toy."""

import copy
import json
import os
import subprocess
import sys
from importlib.metadata import metadata

import pytest
import torch
from torch import nn

import prunelab
from prunelab.artifact.quantization import NumberFormat
from prunelab.targets.converting import FileTarget
from prunelab.targets.deployed import Deployed
from prunelab.targets.registry import TARGETS
from prunelab.targets.target import TimedTarget
from prunelab.targets.timing import LatencyOptions
from tests import toys
from tests.networks import blobs, fitted
from tests.simulated_runtime import QUICK

TRAIN, TEST = (part for part in zip(*(each.split([300, 100]) for each in blobs((12,), count=400)), strict=True))
ALL = TARGETS | toys.TARGETS
CONVERTING = [name for name, each in ALL.items() if issubclass(each, FileTarget)]
# A runtime comes with the extra that has its target's name.
WITH_EXTRA = [name for name in CONVERTING if name in metadata("prunelab").get_all("Provides-Extra")]


@pytest.fixture(autouse=True)
def with_toys(monkeypatch):
    for name, target in toys.TARGETS.items():
        monkeypatch.setitem(TARGETS, name, target)


@pytest.fixture
def without_extras(monkeypatch):
    def missing(module):
        raise ModuleNotFoundError(f"No module named {module!r}")

    monkeypatch.setattr("prunelab.support.errors.import_module", missing)


def targets(kind=object):
    """The converters' extras are heavy."""
    return [
        pytest.param(name, marks=[pytest.mark.slow] * (name in WITH_EXTRA))
        for name, each in ALL.items()
        if issubclass(each, kind)
    ]


def export_path(folder, name):
    target = TARGETS[name]
    return folder / f"model{target.endings[0] if issubclass(target, FileTarget) else '.onnx' * (name != 'c')}"


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return fitted(nn.Sequential(nn.Linear(12, 256), nn.ReLU(), nn.Linear(256, 4)), TRAIN)


def test_a_target_refuses_a_number_format_that_it_does_not_list(model, monkeypatch):
    monkeypatch.setattr(TARGETS["c"], "precisions", (NumberFormat.FLOAT32,))
    with pytest.raises(prunelab.PrunelabError, match=r'c does not run int8\. Use precision="float32"'):
        prunelab.prune(model, TRAIN, test=TEST, target="c", precision="int8")


@pytest.mark.parametrize("method", ["auto", "fresh"])
def test_the_option_int8_is_refused_with_its_successor(method, model):
    with pytest.raises(prunelab.PrunelabError, match='precision="int8"'):
        prunelab.prune(model, TRAIN, method=method, keep="flash=4KB", steps=1, options={"int8": True})


def test_weights_are_copied_for_export_only_if_they_have_to_change(model):
    preprocessing = prunelab.ArrayPreprocessing(shape=(12,))
    assert Deployed(model.eval(), preprocessing).model[0].weight is model[0].weight
    for other in (copy.deepcopy(model).train(), copy.deepcopy(model).double()):
        before = other.training, other[0].weight.dtype
        ready = Deployed(other, preprocessing).model
        assert (ready.training, ready[0].weight.dtype) == (False, torch.float32)
        assert (other.training, other[0].weight.dtype) == before
    assert all(each.requires_grad for each in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("name", targets())
def test_an_int8_artifact_exports_without_data_and_its_accuracy_is_the_files(name, model, tmp_path):
    result = prunelab.prune(model, TRAIN, test=TEST, target=name, precision="int8", latency_options=QUICK)
    loaded = prunelab.load(result.save(tmp_path / "a"), base=model)
    assert (result.target, loaded.manifest.quantization.target) == (name, name)
    written = prunelab.export(loaded, export_path(tmp_path, name), format=TARGETS[name].format)
    assert (written.int8, written.checked) == (True, True)
    # The artifact's weights are rounded already, so a file that rounds nothing else shows its int8 by its size.
    is_only_smaller = not TARGETS[name].integer_kernels and written.bytes < 2 * result.pruned.params
    assert written.max_difference > 1e-5 or is_only_smaller
    scored = prunelab.export(loaded, written.path, format=TARGETS[name].format, data=TEST, force=True)
    assert scored.int8_accuracy == pytest.approx(result.pruned.accuracy)
    assert prunelab.evaluate(loaded, TEST, target=name).accuracy == result.pruned.accuracy > 0.9


@pytest.mark.parametrize("name", targets())
def test_a_float_export_agrees_with_pytorch(name, model, tmp_path):
    path = export_path(tmp_path, name)
    written = prunelab.export(model, path, format=TARGETS[name].format, data=TEST)
    assert (written.int8, written.max_difference) == (False, pytest.approx(0, abs=1e-4))
    with pytest.raises(prunelab.PrunelabError, match="already exists"):
        prunelab.export(model, path, format=TARGETS[name].format, data=TEST)


@pytest.mark.slow
@pytest.mark.parametrize("name", targets())
def test_every_budget_in_bytes_is_met_by_the_export_and_one_under_the_floor_is_refused(name, tmp_path):
    # Wide enough for its activations to count beside the interpreter's own 1.5 KB.
    model = fitted(nn.Sequential(nn.Linear(12, 1024), nn.ReLU(), nn.Linear(1024, 4)), TRAIN)
    target = TARGETS[name]
    kinds = target.resources.keys() - {"latency"}
    request = {"target": name, "precision": "int8", "options": {"fresh": False, "inputs": False}}
    for kind in kinds:
        result = prunelab.prune(model, TRAIN, test=TEST, keep=f"{kind}=80%", **request)
        written = prunelab.export(result.artifact, export_path(tmp_path, name), format=target.format, force=True)
        assert getattr(written, f"{kind}_bytes") == result.budget["achieved"][kind] <= result.budget["ceilings"][kind]
        with pytest.raises(prunelab.PrunelabError, match=rf"smallest size is [\d,]+ bytes \({kind}=\d+\)"):
            prunelab.prune(model, TRAIN, keep=f"{kind}=100", **request)
    for kind in {"flash", "ram"} - kinds:
        with pytest.raises(prunelab.PrunelabError, match=f"does not measure {kind}"):
            prunelab.prune(model, TRAIN, keep=f"{kind}=80%", **request)


@pytest.mark.slow
@pytest.mark.parametrize("name", targets(TimedTarget))
def test_a_timed_target_says_where_it_timed(name, model):
    found = prunelab.evaluate(model, TEST, target=name, latency=True, latency_options=QUICK | {"batch": 3})
    assert found.latency_ms > 0
    assert (found.latency_settings["runtime"], found.latency_settings["batch"]) == (TARGETS[name].runtime, 3)


@pytest.mark.parametrize("name", WITH_EXTRA)
def test_a_missing_extra_gives_the_command_that_installs_it(name, model, monkeypatch, without_extras):
    for module in {*sys.modules, "executorch", "openvino", "litert_torch", "tflite_micro"}:
        if module.partition(".")[0] in ("executorch", "openvino", "litert_torch", "tflite_micro"):
            monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(prunelab.PrunelabError, match=rf'prunelab\[{name}\]\. Run: pip install .*"{name}[\w-]*>='):
        prunelab.prune(model, TRAIN, target=name, precision="int8")


@pytest.mark.parametrize("name", [name for name in CONVERTING if name not in WITH_EXTRA])
def test_a_target_with_no_extra_of_its_name_needs_none(name, without_extras):
    TARGETS[name](LatencyOptions()).require_installed()


@pytest.mark.slow
def test_no_runtime_is_left_to_send_usage_data(tmp_path):
    """OpenVINO's sender is replaced, so that nothing would leave even if this failed."""
    script = """if True:
        import json, os, prunelab, openvino_telemetry.utils.sender as sender
        sent = []
        sender.TelemetrySender.send = lambda *given: sent.append(str(given))
        prunelab.export("resnet20", "model.xml", input_shape=[3, 8, 8])
        print(json.dumps([sent, os.environ["ORT_DISABLE_TELEMETRY"]]))"""
    own = {key: each for key, each in os.environ.items() if "TELEMETRY" not in key and key != "CI"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=own | {"HOME": str(tmp_path)}, capture_output=True
    )
    assert json.loads(done.stdout) == [[], "1"]


def test_no_file_of_an_export_replaces_an_input(cli, tmp_path):
    torch.save(prunelab.load_model("resnet20").model.state_dict(), weights := tmp_path / "model.bin")
    before = weights.read_bytes()
    assert "model.bin" in cli.refusal(
        "export", "resnet20", "--weights", weights, "--out", tmp_path / "model.xml", "--force"
    )
    assert weights.read_bytes() == before


def test_an_arena_is_not_measured_for_another_runtime(model):
    with pytest.raises(prunelab.PrunelabError, match="tflite-micro does not measure latency"):
        prunelab.prune(model, TRAIN, keep=["latency=50%", "ram=48KB"])


@pytest.mark.slow
def test_export_quantises_a_float_model_for_a_converter_too(model, tmp_path):
    prunelab.export(model, tmp_path / "floats.xml", data=TRAIN, test=TEST)
    written = prunelab.export(model, tmp_path / "int8.xml", int8=True, data=TRAIN, test=TEST)
    assert (written.int8, written.checked, written.samples) == (True, True, len(TEST[1]))
    assert (tmp_path / "int8.bin").stat().st_size < 0.6 * (tmp_path / "floats.bin").stat().st_size
    assert abs(written.accuracy_lost_pp) < 3
