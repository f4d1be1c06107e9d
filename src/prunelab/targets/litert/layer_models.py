"""A .tflite file of one layer, for timing. The converter would take a second for each."""

import math
from typing import Any

import numpy as np

from prunelab.structure.cost.layer_shapes import LayerShape
from prunelab.targets.litert.flatbuffer import add_buffer, packed, schema

SCALE = 0.05


def layer_model(shape: LayerShape, integer: bool, batch: int) -> bytes:
    """Return a file of one layer. A 1D or 3D convolution becomes a 2D one with as many products."""
    tflite, rows, in_bytes = schema(), batch * shape.repeats, integer and bool(shape.kernel)
    graph = tflite.SubGraphT(tensors=[], inputs=[0], outputs=[3])
    model = tflite.ModelT(version=3, subgraphs=[graph], buffers=[tflite.BufferT()])

    def add(dtype: str, size: tuple[int, ...], scales: list[float], axis: int = 0, constant: bool = True) -> None:
        rounding = tflite.QuantizationParametersT(scale=scales, zeroPoint=[0] * len(scales), quantizedDimension=axis)
        values = np.full(size, 1e-3 if dtype == "float32" else 1, dtype)
        tensor = tflite.TensorT(list(size), getattr(tflite.TensorType, dtype.upper()))
        tensor.buffer = add_buffer(model, values.tobytes()) if constant else 0
        tensor.quantization = None if dtype == "float32" else rounding
        graph.tensors.append(tensor)

    kind, options, weight, sizes = _operation(shape)
    activations = "int8" if in_bytes else "float32"
    add(activations, (rows, *sizes[0], shape.inputs), [SCALE], constant=False)
    add("int8" if integer else "float32", weight, [1e-3] * shape.outputs, axis=3 * (kind == "DEPTHWISE_CONV_2D"))
    add("int32" if in_bytes else "float32", (shape.outputs,), [1e-3 * SCALE] * shape.outputs)
    add(activations, (rows, *sizes[1], shape.outputs), [SCALE], constant=False)
    code = getattr(tflite.BuiltinOperator, kind)
    model.operatorCodes = [tflite.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)]
    options_type = getattr(tflite.BuiltinOptions, type(options).__name__.removesuffix("T"))
    graph.operators = [tflite.OperatorT(0, [0, 1, 2], [3], options_type, options)]
    return packed(model)


def _operation(shape: LayerShape) -> tuple[str, Any, tuple[int, ...], list[tuple[int, ...]]]:
    """Return a layer's operation, its options, its weight's shape, and the spatial sizes of its input and output."""
    tflite = schema()
    if not shape.kernel:
        options = tflite.FullyConnectedOptionsT(keepNumDims=True, asymmetricQuantizeInputs=True)
        return "FULLY_CONNECTED", options, (shape.outputs, shape.inputs), [shape.size] * 2

    def flat(axes: tuple[int, ...]) -> tuple[int, int]:
        return math.prod(axes[:-1]), axes[-1]

    stride, size = ((1, 1), shape.size) if shape.transposed else (flat(shape.stride), shape.output_size)
    sizes: list[tuple[int, ...]] = [tuple(np.multiply(flat(size), stride).tolist()), flat(size)]
    steps = {"strideH": stride[0], "strideW": stride[1]}
    if shape.groups == shape.inputs > 1:
        options = tflite.DepthwiseConv2DOptionsT(depthMultiplier=shape.outputs // shape.inputs, **steps)
        return "DEPTHWISE_CONV_2D", options, (1, *flat(shape.kernel), shape.outputs), sizes
    weight = (shape.outputs, *flat(shape.kernel), shape.inputs // shape.groups)
    return "CONV_2D", tflite.Conv2DOptionsT(**steps), weight, sizes
