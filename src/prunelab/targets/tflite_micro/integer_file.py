"""A .tflite file with no float in it, whose input is the model's own scaled one, with its channels last."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import relu6

from prunelab.artifact.quantization import ActivationScale, NumberFormat, Quantization
from prunelab.quantization.integer_graph import INPUT, FullyIntegerGraph
from prunelab.structure.graph.capturing import Graph, operation
from prunelab.support.errors import PrunelabError, listing
from prunelab.targets.c import literals
from prunelab.targets.c.literals import rendered
from prunelab.targets.deployed import Deployed
from prunelab.targets.litert import flatbuffer
from prunelab.targets.qdq import rounded, with_qdq

# The kernels give these their own scales.
ZERO_TO_ONE = ActivationScale(scale=1 / 256, zero_point=0)
FIXED_SCALES = {"sigmoid": ZERO_TO_ONE, "softmax": ZERO_TO_ONE, "tanh": ActivationScale(scale=1 / 128, zero_point=128)}
# The converter takes these apart, and would leave floats between the parts.
DECOMPOSED: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x * rounded(x.sigmoid(), ZERO_TO_ONE),
    "hardsigmoid": lambda x: rounded(relu6(x + 3), ActivationScale(scale=6 / 255, zero_point=0)) * (1 / 6),
}


class _FromChannelsLast(nn.Module):
    def __init__(self, deployed: Deployed, graph: Graph, scales: Quantization) -> None:
        super().__init__()
        integer = FullyIntegerGraph(graph)
        kinds = {name: operation(node) for name, node in integer.tensors().items()}
        fixed = {name: FIXED_SCALES[kind] for name, kind in kinds.items() if kind in FIXED_SCALES}
        scales = scales.model_copy(update={"activations": scales.activations | fixed})
        self.model = with_qdq(deployed, integer, scales, whole_numbers=False, replaced=DECOMPOSED)
        self._scale = scales.activations[INPUT]

    def forward(self, x: Tensor) -> tuple[Tensor]:
        (scores,) = self.model(rounded(x.permute(0, 3, 1, 2) if x.ndim == 4 else x, self._scale)).values()
        return (scores,)


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous() if x.ndim == 4 else x


def input_shape(deployed: Deployed) -> tuple[int, ...]:
    return tuple(channels_last(torch.empty(1, *deployed.preprocessing.shape or ())).shape[1:])


def integer_file(deployed: Deployed, graph: Graph, scales: Quantization) -> bytes:
    """Convert the model to a .tflite file without floats. `graph` is captured for a batch of one."""
    example = torch.zeros(1, *input_shape(deployed))
    model = flatbuffer.converted(
        _FromChannelsLast(deployed, graph, scales).eval(), (example,), precision=NumberFormat.INT8
    )
    _take_and_give_bytes(model)
    _rescale_in_integers(model)
    _merge_equal_scales(model)
    # Names, and a signature, would only take flash.
    model.signatureDefs = model.metadata = model.description = None
    for tensor in model.subgraphs[0].tensors:
        tensor.name = None
    flatbuffer.add_metadata(model, _metadata(deployed))
    flatbuffer.drop_unused(model)
    _require_integers(model)
    return flatbuffer.packed(model)


def _metadata(deployed: Deployed) -> dict[str, str]:
    """Return the file's metadata. The scaling of features would outweigh a small model, so only the C has it."""
    entries = {key: value for key, value in deployed.metadata().items() if key != "inputs"}
    shape = input_shape(deployed)
    entries["input_shape"] = json.dumps(shape)
    if deployed.bgr:
        entries["channels"] = json.dumps("bgr")
    scaling = {name: getattr(deployed.preprocessing, name) for name in ("mean", "std") if len(shape) > 1}
    return entries | {name: json.dumps(values) for name, values in scaling.items() if values}


def _take_and_give_bytes(model: Any) -> None:
    """Take out the first operation, which rounds the input, and the last, which makes floats of the output."""
    graph = model.subgraphs[0]
    for operator in list(graph.operators):
        kind = flatbuffer.kind_of(model, operator)
        if kind == "QUANTIZE" and list(operator.inputs) == list(graph.inputs):
            graph.inputs = operator.outputs
        elif kind == "DEQUANTIZE" and list(operator.outputs) == list(graph.outputs):
            graph.outputs = operator.inputs
        else:
            continue
        graph.operators.remove(operator)


def _rescale_in_integers(model: Any) -> None:
    """Remove each dequantize that only feeds a quantize. The converter leaves them where it drops a no-op."""
    graph = model.subgraphs[0]
    kinds = {each: flatbuffer.kind_of(model, each) for each in graph.operators}
    sources = {each.outputs[0]: each.inputs[0] for each, kind in kinds.items() if kind == "DEQUANTIZE"}
    for operator in (each for each, kind in kinds.items() if kind == "QUANTIZE"):
        operator.inputs = [sources.get(number, number) for number in operator.inputs]
    read = {number for each in graph.operators for number in each.inputs} | set(graph.outputs)
    graph.operators = [each for each, kind in kinds.items() if kind != "DEQUANTIZE" or each.outputs[0] in read]


def _merge_equal_scales(model: Any) -> None:
    """Make a Linear layer's weight and bias per-tensor, if all its outputs have one scale."""
    graph = model.subgraphs[0]
    layers = (each for each in graph.operators if flatbuffer.kind_of(model, each) == "FULLY_CONNECTED")
    for number in {number for layer in layers for number in layer.inputs[1:]} - {-1}:
        rounding = graph.tensors[number].quantization
        if rounding and rounding.scale is not None and len(set(rounding.scale)) == 1:
            rounding.scale, rounding.zeroPoint = rounding.scale[:1], rounding.zeroPoint[:1]


def _require_integers(model: Any) -> None:
    graph, float32 = model.subgraphs[0], flatbuffer.schema().TensorType.FLOAT32
    floats = {number for number, tensor in enumerate(graph.tensors) if tensor.type == float32}
    kinds = {flatbuffer.kind_of(model, each) for each in graph.operators if floats & {*each.inputs, *each.outputs}}
    if kinds:
        named = listing(sorted(kinds - {"QUANTIZE", "DEQUANTIZE"} or kinds))
        raise PrunelabError(f"A microcontroller has no integer form of {named}. `--target litert` runs that in floats.")


HEADER, SOURCE = "_tflite.h", "_tflite.c"
# The methods of MicroMutableOpResolver whose names are not the operation's in title case.
IRREGULAR = {"BATCH_MATMUL": "BatchMatMul", "PADV2": "PadV2", "CUMSUM": "CumSum"}


def c_sources(deployed: Deployed, content: bytes, facts: dict[str, Any], name: str) -> dict[str, bytes]:
    graph = flatbuffer.unpacked(content).subgraphs[0]
    given, scores = (graph.tensors[ends[0]] for ends in (graph.inputs, graph.outputs))
    mean, std = (np.array(getattr(deployed.preprocessing, key) or [at]) for key, at in (("mean", 0.0), ("std", 1.0)))
    gain = 1 / (std * given.quantization.scale[0])
    arrays = {"input_gain": gain, "input_offset": given.quantization.zeroPoint[0] - mean * gain}
    if deployed.knees is not None:
        arrays["input_knee"] = deployed.knees.numpy()
    one, rounding = deployed.one_score, scores.quantization
    values = {
        "name": name,
        "lines": [", ".join(map(str, content[start : start + 24])) for start in range(0, len(content), 24)],
        "facts": facts,
        "methods": [IRREGULAR.get(kind, kind.title().replace("_", "")) for kind in facts["operations"]],
        "shape": input_shape(deployed),
        "bgr": deployed.bgr,
        "arrays": {key: list(map(literals.number, each)) for key, each in arrays.items()},
        "classes": deployed.class_names,
        "input_zero": given.quantization.zeroPoint[0],
        "scores": scores,
        "threshold": one and math.floor(one.threshold / rounding.scale[0]) + rounding.zeroPoint[0],
        "places": None if deployed.kept is None else deployed.kept.tolist(),
        "input_names": deployed.input_names(),
    }
    return {ending: rendered(__package__, f"model{ending}.j2", values).encode() for ending in (HEADER, SOURCE)}
