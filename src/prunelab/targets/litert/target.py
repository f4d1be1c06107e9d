"""LiteRT as a target, with the XNNPACK delegate that it uses by default."""

import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from prunelab.structure.cost import LayerShape
from prunelab.support.errors import from_extra
from prunelab.targets.converting import Files, TimedFileTarget
from prunelab.targets.deployed import Deployed
from prunelab.targets.litert import flatbuffer, on_device
from prunelab.targets.litert.flatbuffer import add_buffer, packed, schema
from prunelab.targets.qdq import flat_qdq, integer_matrices
from prunelab.targets.target import ProbeableTarget

# A .tflite file of one layer, for timing. The converter would take a second for each.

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


TFLITE = ".tflite"


class LiteRT(TimedFileTarget, ProbeableTarget):
    name, format, runtime, endings = "litert", "tflite", "LiteRT, XNNPACK", on_device.ENDINGS
    device_code: ClassVar[ModuleType] = on_device

    def require_installed(self) -> None:
        from_extra("litert_torch", "litert")

    def convert(self, deployed: Deployed, batch: int) -> Files:
        module, inputs = flat_qdq(deployed, batch, before_linear=lambda x: x, whole_numbers=False)
        model = flatbuffer.converted(module, inputs, deployed.number_format)
        _multiply_in_integers(model, integer_matrices(module))
        _take_and_give_floats(model)
        (signature,) = model.signatureDefs
        for ports, names in zip((signature.inputs, signature.outputs), deployed.ports, strict=True):
            for port, name in zip(ports, names, strict=True):
                port.name = name
        flatbuffer.add_metadata(model, deployed.metadata())
        return {TFLITE: flatbuffer.packed(model)}

    def open(self, files: Files) -> on_device.Session:
        return on_device.Session(files, self.timing.threads)

    def facts(self, files: Files) -> dict[str, Any]:
        """List the operations that the delegate does not take, by walking back from each delegated part's outputs."""
        operations = self.open(files).interpreter._get_ops_details()
        own = {number: each for each in operations if each["op_name"] != "DELEGATE" for number in each["outputs"]}
        for part in (each for each in operations if each["op_name"] == "DELEGATE"):
            waiting = list(part["outputs"])
            while waiting:
                number = waiting.pop()
                if number not in part["inputs"] and number in own:
                    waiting += list(own.pop(number)["inputs"])
        return {"slow_operations": sorted({each["op_name"] for each in own.values()})}

    def layer_models(self, shapes: Sequence[LayerShape], integer: bool) -> Iterator[bytes]:
        return (layer_model(shape, integer, self.timing.batch) for shape in shapes)


def _take_and_give_floats(model: Any) -> None:
    """Put back the rounding that the converter drops where an integer layer comes first or last."""
    graph, (signature,), schema = model.subgraphs[0], model.signatureDefs, flatbuffer.schema()
    for port in (*signature.inputs, *signature.outputs):
        whole, tensor = port.tensorIndex, graph.tensors[port.tensorIndex]
        if tensor.quantization is None or tensor.quantization.scale is None:
            continue
        port.tensorIndex = len(graph.tensors)
        graph.tensors.append(schema.TensorT(tensor.shape, schema.TensorType.FLOAT32, name=port.name))
        if port in signature.inputs:
            flatbuffer.add_operator(model, 0, "QUANTIZE", port.tensorIndex, whole)
        else:
            flatbuffer.add_operator(model, len(graph.operators), "DEQUANTIZE", whole, port.tensorIndex)
    graph.inputs = [port.tensorIndex for port in signature.inputs]
    graph.outputs = [port.tensorIndex for port in signature.outputs]


def _multiply_in_integers(model: Any, matrices: list[np.ndarray]) -> None:
    """Give each Linear layer its int8 weights back. The runtime then rounds its input by that input's own range.

    The converter has made floats of them, and may have folded a factor in, so they are known by their signs.
    """
    graph, schema = model.subgraphs[0], flatbuffer.schema()
    by_signs = {np.sign(each).tobytes(): each for each in matrices}
    for operator in (each for each in graph.operators if flatbuffer.kind_of(model, each) == "FULLY_CONNECTED"):
        tensor = graph.tensors[operator.inputs[1]]
        data = model.buffers[tensor.buffer].data
        if data is not None and tensor.type == schema.TensorType.FLOAT32:
            weight = data.view(np.float32).reshape(tensor.shape)
            whole = by_signs.get(np.sign(weight).astype(np.int8).tobytes())
            if whole is not None:
                scales = np.abs(weight).max(1).clip(min=1e-20) / np.abs(whole).max(1).clip(min=1)
                zeros = np.zeros(len(scales), np.int64)
                tensor.quantization = schema.QuantizationParametersT(scale=scales.astype(np.float32), zeroPoint=zeros)
                tensor.type, tensor.buffer = schema.TensorType.INT8, flatbuffer.add_buffer(model, whole.tobytes())
                operator.builtinOptions.asymmetricQuantizeInputs = True
    flatbuffer.drop_unused_buffers(model)
