"""What any reader of a .tflite file relies on: its versions, its alignment, its ports and its kinds of scale."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import prunelab
from prunelab.structure.cost import LayerShape
from prunelab.structure.graph.capturing import capture
from prunelab.structure.graph.linear_ops import find_linear_ops
from prunelab.targets.litert.flatbuffer import kind_of, schema, unpacked
from prunelab.targets.litert.target import layer_model
from tests.masked_twin import randomised
from tests.networks import digit_tensors, two_convolutions
from tests.targets.test_converted import all_in_integers

pytestmark = pytest.mark.slow
STORED = Path(__file__).parents[1] / "artifact" / "stored"
TRAIN, TEST = digit_tensors()


def versions(content):
    model = unpacked(content)
    return {
        kind_of(model, each): model.operatorCodes[each.opcodeIndex].version for each in model.subgraphs[0].operators
    }


def misalignments(content):
    model, start = schema().Model.GetRootAs(content), np.frombuffer(content, np.uint8).ctypes.data
    buffers = map(model.Buffers, range(model.BuffersLength()))
    return {(each.DataAsNumpy().ctypes.data - start) % 16 for each in buffers if each.DataLength()}


def linear_scale_counts(content):
    model = unpacked(content)
    (graph,) = model.subgraphs
    layers = (each for each in graph.operators if kind_of(model, each) == "FULLY_CONNECTED")
    return [len(graph.tensors[number].quantization.scale) for each in layers for number in each.inputs[1:]]


def litert_file(model, path):
    result = prunelab.prune(model.eval(), TRAIN[0], test=TEST[0], precision="int8", target="litert", task="match")
    prunelab.export(result.artifact, path)
    return path.read_bytes()


def test_a_hybrid_per_channel_layer_states_the_version_and_the_runtime_that_it_needs(tmp_path, monkeypatch):
    """The numbers are those of op_version.cc and runtime_version.cc in TensorFlow Lite."""
    all_in_integers(monkeypatch)
    content = litert_file(
        nn.Sequential(nn.Conv2d(1, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(180, 7)), tmp_path / "m.tflite"
    )
    assert versions(content).items() >= {"FULLY_CONNECTED": 12, "DEPTHWISE_CONV_2D": 3}.items()
    model = unpacked(content)
    entries = {each.name: model.buffers[each.buffer].data.tobytes() for each in model.metadata}
    assert entries[b"min_runtime_version"].rstrip(b"\0") == b"2.17.0"
    assert misalignments(content) == {0}


def test_a_file_takes_and_gives_floats_where_integer_layers_are_its_ends(tmp_path, monkeypatch):
    from ai_edge_litert.interpreter import Interpreter

    all_in_integers(monkeypatch)
    model = nn.Sequential(nn.Conv2d(1, 5, 3), nn.ReLU(), nn.Conv2d(5, 3, 3))
    run = Interpreter(model_content=litert_file(model, tmp_path / "m.tflite")).get_signature_runner()
    (found,) = run(input=TEST[0][:1].numpy()).values()
    expected = model(TEST[0][:1]).detach().numpy()
    assert found.dtype == np.float32
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def test_the_files_for_timing_layers_have_true_versions_too():
    model = nn.Sequential(nn.Conv2d(4, 6, 3), nn.Conv2d(6, 6, 3, groups=6), nn.Flatten(), nn.Linear(24, 5))
    shapes = map(LayerShape.of, find_linear_ops(capture(model, torch.zeros(2, 4, 6, 6))))
    files = [layer_model(shape, integer=True, batch=1) for shape in shapes]
    assert list(map(versions, files)) == [{"CONV_2D": 3}, {"DEPTHWISE_CONV_2D": 3}, {"FULLY_CONNECTED": 12}]
    assert set().union(*map(misalignments, files)) == {0}


def test_a_microcontrollers_linear_layers_are_per_tensor_and_hold_the_artifacts_weights(tmp_path):
    layers = nn.Flatten(), nn.Linear(64, 33), nn.BatchNorm1d(33), nn.ReLU(), nn.Linear(33, 10)
    model = prunelab.train(
        randomised(nn.Sequential(*layers)), TRAIN, test=TEST, steps=300, training={"lr": 0.03}
    ).model.eval()
    result = prunelab.prune(model, TRAIN, test=TEST, target="tflite-micro")
    prunelab.export(result.artifact, tmp_path / "m.tflite")
    content = (tmp_path / "m.tflite").read_bytes()
    assert set(linear_scale_counts(content)) == {1}
    assert misalignments(content) == {0}
    assert result.pruned.accuracy > result.original.accuracy - 0.03 > 0.8

    file = unpacked(content)
    (graph,) = file.subgraphs
    first = next(each for each in graph.operators if kind_of(file, each) == "FULLY_CONNECTED")
    weight = graph.tensors[first.inputs[1]]
    shipped = file.buffers[weight.buffer].data.view(np.int8).reshape(weight.shape) * weight.quantization.scale[0]
    folded = nn.utils.fuse_linear_bn_eval(*result.model.eval()[1:3])
    np.testing.assert_allclose(shipped, folded.weight.detach(), atol=1e-5)


def test_a_released_artifact_keeps_its_scale_for_each_output(tmp_path):
    """The scores are those that the release which stored it gave."""
    from tflite_micro.python.tflite_micro import runtime

    prunelab.export(prunelab.load(STORED / "fully-integer", base=two_convolutions(4)), tmp_path / "m.tflite")
    content = (tmp_path / "m.tflite").read_bytes()
    assert set(linear_scale_counts(content)) == {4}
    interpreter = runtime.Interpreter.from_bytes(content)
    for byte, expected in ((-100, [-110, 34, 96, -47]), (100, [-60, 33, 108, -42])):
        interpreter.set_input(np.full((1, 24, 24, 3), byte, np.int8), 0)
        interpreter.invoke()
        assert interpreter.get_output(0).tolist() == [expected]
