"""LiteRT as a target, with the XNNPACK delegate that it uses by default."""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from prunelab.errors import from_extra
from prunelab.structure.cost.layer_shapes import LayerShape
from prunelab.targets.converting import Files, TimedFileTarget
from prunelab.targets.deployed import Deployed
from prunelab.targets.litert import flatbuffer, on_device
from prunelab.targets.litert.layer_models import layer_model
from prunelab.targets.qdq import flat_qdq, integer_matrices
from prunelab.targets.target import ProbeableTarget

TFLITE = ".tflite"


class LiteRT(TimedFileTarget, ProbeableTarget):
    name, format, runtime, endings = "litert", "tflite", "LiteRT, XNNPACK", on_device.ENDINGS
    device_code: ClassVar[ModuleType] = on_device

    def require_installed(self) -> None:
        from_extra("litert_torch", "litert")

    def convert(self, deployed: Deployed, batch: int) -> Files:
        module, inputs = flat_qdq(deployed, batch, before_linear=lambda x: x, whole_numbers=False)
        model = flatbuffer.converted(module, inputs, is_int8=deployed.quantization is not None)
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
                if (number := waiting.pop()) not in part["inputs"] and number in own:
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
        if (data := model.buffers[tensor.buffer].data) is not None and tensor.type == schema.TensorType.FLOAT32:
            weight = data.view(np.float32).reshape(tensor.shape)
            if (whole := by_signs.get(np.sign(weight).astype(np.int8).tobytes())) is not None:
                scales = np.abs(weight).max(1).clip(min=1e-20) / np.abs(whole).max(1).clip(min=1)
                zeros = np.zeros(len(scales), np.int64)
                tensor.quantization = schema.QuantizationParametersT(scale=scales.astype(np.float32), zeroPoint=zeros)
                tensor.type, tensor.buffer = schema.TensorType.INT8, flatbuffer.add_buffer(model, whole.tobytes())
                operator.builtinOptions.asymmetricQuantizeInputs = True
    flatbuffer.drop_unused_buffers(model)
