"""The C of a chain in int8, and the flash that the C states."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import prunelab
from prunelab.artifact.quantization import NumberFormat
from prunelab.targets.c.integer_chain import IntegerActivation
from prunelab.targets.c.sources import CModel
from prunelab.targets.deployed import Deployed
from tests.c_models import Library, compiled
from tests.networks import noise_data
from tests.packets import FRAMES, packet_lines, write_capture, write_lines

needs_arm = pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="needs gcc-arm-none-eabi")
ACTIVATIONS = [nn.ReLU(), nn.LeakyReLU(0.2), nn.Tanh(), nn.GELU(), nn.SiLU(), nn.ELU(0.7), nn.ReLU6(), nn.Sigmoid()]
ACTIVATIONS += [nn.Hardtanh(-0.3, 0.4), nn.Softmax(1), nn.LogSoftmax(1)]
SANITISED = "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


def written(folder, model, preprocessing, layout="auto"):
    code = CModel.of(Deployed(model, preprocessing), NumberFormat.INT8, layout)
    for name, text in code.sources("model").items():
        (folder / name).write_text(text)
    return code


def sanitised_scores(folder, inputs):
    lines = "\n".join(" ".join(f"{value:.9g}" for value in row) for row in inputs.tolist())
    done = subprocess.run(
        compiled(folder, *SANITISED),
        input=lines,
        capture_output=True,
        text=True,
        env={"ASAN_OPTIONS": "detect_leaks=0"},
    )
    assert (done.returncode, done.stderr) == (0, "")
    return torch.tensor([[float(cell) for cell in line.split()[1:]] for line in done.stdout.splitlines()])


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_lines(
        tmp_path_factory.mktemp("packets") / "t.csv", packet_lines({"Benign": 60, "Scan": 60, "Flood": 60})
    )


@pytest.fixture(scope="module")
def detector(table):
    trained = prunelab.train("mlp:24,9", table, epochs=15).artifact
    # A budget in flash would give another model where there is no cross-compiler.
    settings = {"keep": "params=300", "precision": "int8", "target": "c", "options": {"fresh": False}}
    return prunelab.prune(trained, table, **settings).artifact


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("size", [0.1, 3, 1000])
def test_an_activation_in_integers_is_near_pytorchs(activation, size):
    code = CModel.of(Deployed(nn.Sequential(nn.Linear(2, 9), activation), prunelab.ArrayPreprocessing(shape=(2,)))).code
    x, unit = size * torch.randn(50, 9), int(np.log2(size)) - 22
    y, units = IntegerActivation.of(code.chain.layers[0].activations[0])(
        (x * 2.0**-unit).long(), torch.full((50, 1), unit)
    )
    torch.testing.assert_close((y * 2.0 ** units.double()).float(), activation(x), atol=4e-3, rtol=1e-3)


@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_the_c_gives_its_twins_very_scores_for_inputs_of_any_size_and_never_overflows(tmp_path, layout):
    layers = [each for activation in ACTIVATIONS for each in (nn.Linear(7, 7), activation)]
    for layer in layers[::2]:
        layer.weight.data *= 6 * (torch.rand(7, 7) < 0.7)
    code = written(tmp_path, nn.Sequential(*layers), prunelab.ArrayPreprocessing(shape=(7,)), layout)
    inputs = torch.randn(300, 7) * 10.0 ** torch.randint(-30, 30, (300, 1)) ** torch.randint(0, 2, (300, 1))
    inputs[0] = 0
    assert sanitised_scores(tmp_path, inputs).equal(code.twin(inputs))
    assert len(code.twin(inputs).unique(dim=0)) > 20


@pytest.mark.parametrize("size", [1e-6, 1, 1e9])
def test_integers_add_next_to_nothing_to_the_weights_own_rounding(size):
    model = nn.Sequential(nn.Linear(300, 40), nn.ReLU(), nn.Linear(40, 5))
    for layer in model[::2]:
        step = layer.weight.abs().amax(1, keepdim=True) / 127
        layer.weight.data = (layer.weight / step).round() * step
    inputs = size * torch.randn(100, 300)
    found = CModel.of(Deployed(model, prunelab.ArrayPreprocessing(shape=(300,))), NumberFormat.INT8).twin(inputs)
    assert (found - model(inputs)).abs().max() < 2e-3 * model(inputs).abs().max()


def test_a_tables_missing_infinite_and_far_off_values(tmp_path):
    rows = [f"{n % 7 - 3},{1.7e9 + 128 * n},{n * 1e-9},{'abc'[n % 3]}" for n in range(90)]
    table = prunelab.load_data(write_lines(tmp_path / "t.csv", ["small,time,tiny,label", *rows]), use="time")
    artifact = prunelab.train("mlp:8", table, epochs=2).artifact
    code = written(tmp_path, artifact.model, artifact.preprocessing)
    inputs = torch.tensor([[np.nan, 1.7e9 + 1280, 0], [np.inf, -np.inf, 2e-8], [-3, 1.7e9, 9e-7], [3e38, 0, -3e38]])
    found, expected = sanitised_scores(tmp_path, inputs), artifact.model(artifact.preprocessing(inputs)).detach()
    assert found.equal(code.twin(inputs))
    torch.testing.assert_close(found[:3], expected[:3], atol=0.02, rtol=0.02)
    whole, library = np.int32([-3, 1_700_001_280, 0]), Library(tmp_path, 3)
    assert (
        library._call("predict_integers", ctypes.c_void_p(whole.ctypes.data))[1].tolist()
        == library.predict(whole)[1].tolist()
    )


def test_an_input_that_is_not_read_costs_the_others_no_precision():
    model, inputs = nn.Sequential(nn.Linear(8, 3)), torch.randn(20, 8)
    model[0].weight.data[:, 0] = 0
    twin = CModel.of(Deployed(model, prunelab.ArrayPreprocessing(shape=(8,))), NumberFormat.INT8).twin
    assert twin(inputs.index_fill(1, torch.tensor([0]), 1e12)).equal(twin(inputs))


def test_one_score_is_compared_with_its_threshold(tmp_path):
    model, inputs = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), 3 * torch.randn(60, 4)
    written(tmp_path, model, prunelab.ArrayPreprocessing(shape=(4,)))
    classes, scores = zip(*map(Library(tmp_path, 1).predict, inputs.numpy()), strict=True)
    assert list(classes) == (np.concatenate(scores) > 0.5).tolist()
    assert 10 < sum(classes) < 50


@pytest.mark.slow
def test_every_entry_point_gives_predicts_verdict(detector, tmp_path):
    from prunelab.intrusion.c_check import features_of

    frames = [frame for frame, link, _ in FRAMES if link == 1 and features_of(frame) is not None]
    expected = [each.label for each in prunelab.predict(detector, write_capture(tmp_path / "a.pcap", frames))]
    result = prunelab.export(detector, tmp_path / "c")
    places = re.search(r"MODEL_INPUT_PLACES \{(.*?)\}", (tmp_path / "c/model.h").read_text(), re.DOTALL)[1]
    places, library = list(map(int, re.findall(r"\d+", places))), Library(tmp_path / "c", 3)
    assert len(places) == result.inputs_read < 100
    for frame, label in zip(frames, expected, strict=True):
        found, scores = library.predict_packet(frame)
        assert detector.classes[found] == label
        for function, dtype in (("predict_read", np.float32), ("predict_integers", np.int32)):
            read = features_of(frame).numpy()[places].astype(dtype)
            assert library._call(function, ctypes.c_void_p(read.ctypes.data))[1].tolist() == scores.tolist()


@pytest.mark.slow
@needs_arm
def test_no_floating_point_routine_is_needed_on_a_cortex_m0(detector, tmp_path):
    def needed(folder):
        built = compiled(folder, "-mcpu=cortex-m0", "-Os", "-c", files=["model.c"], compiler="arm-none-eabi-gcc")
        return set(subprocess.check_output(["arm-none-eabi-nm", "-uj", built], text=True).split())

    smooth = nn.Sequential(*(each for activation in ACTIVATIONS for each in (nn.Linear(4, 4), activation)))
    prunelab.export(detector, tmp_path / "packets")
    prunelab.export(smooth, tmp_path / "smooth", int8=True, data=noise_data((4,)))
    prunelab.export(smooth, tmp_path / "floats", input_shape=[4])
    assert needed(tmp_path / "packets") | needed(tmp_path / "smooth") <= {"memset", "memcpy"}
    assert "__aeabi_fmul" in needed(tmp_path / "floats")


@pytest.mark.slow
@needs_arm
@pytest.mark.parametrize(("name", "int8"), [("mlp:3", True), ("mlp:3", False), ("mlp:45,45", True)])
def test_the_stated_flash_is_a_little_over_the_compiled_size(tmp_path, name, int8):
    stated = prunelab.export(prunelab.load_model(name, "digits"), tmp_path, int8=int8, data="digits").flash_bytes
    core = ["-mcpu=cortex-m0"] if int8 else ["-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"]
    built = compiled(tmp_path, *core, "-Os", "-c", files=["model.c"], compiler="arm-none-eabi-gcc")
    size = sum(map(int, subprocess.check_output(["arm-none-eabi-size", built]).split()[6:8]))
    # The floats' kernels also need memset.
    assert size <= stated <= 1.15 * size


def test_without_a_cross_compiler_the_flash_has_an_allowance(detector, tmp_path, monkeypatch):
    monkeypatch.setattr("prunelab.targets.c.compiling.COMPILER", "no-such-compiler")
    assert 2560 < prunelab.export(detector, tmp_path).flash_bytes < 5000
