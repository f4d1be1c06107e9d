"""ONNX models of single layers, whose times a runtime's profiler gives.

Many layers run side by side in one graph. So a drift in the machine's speed hits all alike, and no layer finds its
weights in the cache, as in a real model. The changes of layout and precision at each layer's two ends, which a real
model would not have, are left out.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto, helper

from prunelab.artifact.quantization import ActivationScale
from prunelab.structure.cost import LayerShape
from prunelab.support.console import progress
from prunelab.targets.onnx_runtime.layered import RUNTIME_DOMAIN, Writer
from prunelab.targets.onnx_runtime.on_device import node_seconds
from prunelab.targets.qdq import Weights

OPSET, IR_VERSION = 20, 10
MOST_VALUES, MOST_LAYERS = 2**25, 160
# ONNX's names by PyTorch's.
ACTIVATIONS = {name.lower(): name for name in ("Relu", "HardSwish", "Gelu", "Sigmoid", "HardSigmoid", "Tanh")}
ACTIVATIONS["leaky_relu"] = "LeakyRelu"
SIGNED, RECTIFIED = ActivationScale(scale=0.05, zero_point=128), ActivationScale(scale=0.05, zero_point=0)
CONVERTED_VALUES = 2**17


def layer_models(shapes: Sequence[LayerShape], integer: bool, batch: int) -> Iterator[bytes]:
    chunks = list(_chunks(shapes, batch))
    for chunk in progress(chunks, "Timing layers", len(chunks)):
        writer, inputs, outputs = Writer(), dict[str, tuple[int, ...]](), []
        for number, shape in enumerate(chunk):
            writer.prefix = f"layer{number}"
            outputs.append(_add_layer(writer, shape, integer and not shape.transposed, batch, inputs))
        yield _model(writer, inputs, outputs)


def time_conversion(threads: int) -> float:
    """Measure the seconds that it takes to quantise or dequantise one value."""
    writer = Writer()
    model = _model(writer, {"x": (1, CONVERTED_VALUES)}, [writer.rounded("x", SIGNED)])
    return sum(node_seconds(model, threads)[0].values()) / 2 / CONVERTED_VALUES


def _chunks(shapes: Sequence[LayerShape], batch: int) -> Iterator[list[LayerShape]]:
    chunk: list[LayerShape] = []
    for shape in shapes:
        if chunk and (len(chunk) == MOST_LAYERS or batch * sum(each.values for each in chunk) > MOST_VALUES):
            yield chunk
            chunk = []
        chunk.append(shape)
    if chunk:
        yield chunk


def _add_layer(writer: Writer, shape: LayerShape, integer: bool, batch: int, inputs: dict[str, tuple[int, ...]]) -> str:
    """Add the layer to `writer` and its inputs' shapes to `inputs`, and return its output's name."""

    def add_input(name: str, channels: int, size: tuple[int, ...]) -> str:
        axes = (channels, *size) if shape.kernel else (*size, channels)
        name = f"{writer.prefix}:{name}"
        inputs[name] = (batch * shape.repeats, *axes)
        return name

    x, bias = add_input("x", shape.inputs, shape.size), np.zeros(shape.outputs, np.float32)
    if integer:
        weights = Weights(np.ones(shape.weight_shape, np.int8), bias, np.full(shape.outputs, 1e-3, np.float32))
        y = writer.layer(shape, writer.rounded(x, SIGNED), weights, SIGNED.scale)
    else:
        y = writer.layer(shape, x, Weights(np.full(shape.weight_shape, 1e-3, np.float32), bias))
    in_bytes = integer and bool(shape.kernel)
    # A residual sum is fused into a float convolution for next to nothing, if its other term comes from one too.
    if shape.adds and (in_bytes or not shape.kernel):
        terms = [y, add_input("skip", shape.outputs, shape.output_size)]
        y = writer.node("Add", [writer.rounded(term, SIGNED) for term in terms] if in_bytes else terms)
    if in_bytes:
        y = writer.rounded(y, RECTIFIED if shape.activation == "relu" else SIGNED)
    if shape.activation == "silu":
        return writer.node("Mul", [y, writer.node("Sigmoid", [y])])
    if shape.activation and not (in_bytes and shape.activation == "relu"):
        return writer.node(ACTIVATIONS[shape.activation], [y])
    return y


def _model(writer: Writer, inputs: dict[str, tuple[int, ...]], outputs: list[str]) -> bytes:
    input_infos = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()]
    output_infos = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(writer.nodes, "layers", input_infos, output_infos, writer.constants)
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    return bytes(model.SerializeToString())
