"""TFLite Micro, in its real interpreter."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import prunelab
from tests.c_models import compiled
from tests.networks import blobs, fitted, tinted

pytestmark = pytest.mark.slow
RESOLVER = """
#include <cstdio>
#include "net_tflite.h"
struct Resolver {{ {methods} }};
int main() {{ Resolver resolver; digit_register_operations(resolver); }}
"""


def test_a_resnet_is_fully_integer_and_its_c_array_scores_as_reported(cli, resnet8, tmp_path):
    from ai_edge_litert import schema_py_generated as schema
    from tflite_micro.python.tflite_micro import runtime

    base = prunelab.train(resnet8, "digits", epochs=8).save(tmp_path / "base")
    found = cli.json("prune", base, "--data", "digits", "--target", "tflite-micro", "--out", tmp_path / "a")
    written = cli.json("export", tmp_path / "a", "--out", tmp_path / "net.tflite", "--name", "digit")
    assert (found["precision"], found["speedup"]) == ("int8", None)
    library = ctypes.CDLL(compiled(tmp_path, "-shared", "-fPIC", files=["net_tflite.c"], out="net.so"))
    content = bytes((ctypes.c_ubyte * written["flash_bytes"]).in_dll(library, "digit_tflite"))
    assert content == (tmp_path / "net.tflite").read_bytes()
    tensors = schema.ModelT.InitFromPackedBuf(content).subgraphs[0].tensors
    assert {each.type for each in tensors} == {schema.TensorType.INT8, schema.TensorType.INT32}

    interpreter = runtime.Interpreter.from_bytes(content, arena_size=written["ram_bytes"])
    # In too small an arena the interpreter may crash.
    smaller = (
        f"import {runtime.__name__} as r; r.Interpreter.from_file('net.tflite', None, {written['ram_bytes'] - 64})"
    )
    assert subprocess.run([sys.executable, "-c", smaller], cwd=tmp_path, capture_output=True).returncode
    gain, offset = (ctypes.c_float.in_dll(library, f"digit_input_{name}").value for name in ("gain", "offset"))
    test, right = prunelab.load_data("digits").test, []
    for image, label in zip(test.store.inputs[test.rows] / 255, test.labels, strict=True):
        interpreter.set_input(
            (image * gain + offset).round().clamp(-128, 127).to(torch.int8).numpy().reshape(1, 8, 8, 1), 0
        )
        interpreter.invoke()
        right.append(interpreter.get_output(0).argmax() == label)
    assert np.mean(right) == pytest.approx(found["pruned"]["accuracy"])
    assert found["delta_accuracy_pp"] > -1

    assert written["operations"] == [
        "ADD",
        "CONV_2D",
        "DEPTHWISE_CONV_2D",
        "FULLY_CONNECTED",
        "MEAN",
        "PAD",
        "STRIDED_SLICE",
        "TRANSPOSE",
    ]
    names = ["Add", "Conv2D", "DepthwiseConv2D", "FullyConnected", "Mean", "Pad", "StridedSlice", "Transpose"]
    (tmp_path / "main.cc").write_text(
        RESOLVER.format(methods=" ".join(f'void Add{n}() {{ puts("{n}"); }}' for n in names))
    )
    subprocess.run(["c++", "main.cc", "-o", "resolver"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "resolver"], text=True).split() == names


def test_ram_is_won_where_it_peaks_and_both_budgets_hold(tmp_path):
    def stage(inputs, outputs, stride):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU())

    layers = [stage(3, 32, 1), stage(32, 32, 1), nn.MaxPool2d(4), stage(32, 48, 1), stage(48, 48, 1)]
    model = fitted(
        nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 4)), data := tinted(noise=0.1)
    )
    result = prunelab.prune(model, data, keep=["ram=60%", "flash=90%"])
    widths = [each.out_channels for each in result.model.modules() if isinstance(each, nn.Conv2d)]
    assert (result.target, result.budget["met"]) == ("tflite-micro", True)
    assert sum(widths[:2]) < 40
    assert widths[2:] == [48, 48]
    assert result.budget["achieved_pct"]["ram"] > 55
    assert prunelab.export(result.artifact, tmp_path / "a.tflite").ram_bytes == result.budget["achieved"]["ram"]


def test_a_model_meets_a_budget_of_all_its_ram():
    model = fitted(nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 4)), data := blobs((6,)))
    result = prunelab.prune(model, data, keep="ram=100%")
    assert (result.budget["met"], result.pruned.params) == (True, result.original.params)


def test_a_mobile_networks_gates_stay_in_integers():
    import timm

    model = fitted(timm.create_model("test_efficientnet", num_classes=4), data := tinted(side=32, noise=0.1), steps=100)
    result = prunelab.prune(model, data, target="tflite-micro")
    assert result.pruned.accuracy >= result.original.accuracy - 0.03 > 0.8


def test_an_operation_with_no_integer_form_is_named():
    model = nn.Sequential(nn.Linear(6, 8), nn.Softplus(), nn.Linear(8, 2))
    with pytest.raises(prunelab.PrunelabError, match=r"EXP|LOG|SELECT"):
        prunelab.prune(model, (torch.randn(40, 6), torch.arange(40) % 2), target="tflite-micro")


def test_a_one_score_models_header_has_its_threshold_under_any_file_name(tmp_path):
    inputs = torch.randn(200, 6)
    model = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())
    result = prunelab.prune(model, (inputs, (model(inputs)[:, 0] > 0.5).long()), target="tflite-micro")
    prunelab.export(result.artifact, tmp_path / "net+v2.tflite")
    header = (tmp_path / "net+v2_tflite.h").read_text()
    assert "#define MODEL_SCORES 1\n#define MODEL_THRESHOLD (0)\n" in header
    compiled(tmp_path, "-c", "-include", tmp_path / "net+v2_tflite.h", files=["net+v2_tflite.c"])
