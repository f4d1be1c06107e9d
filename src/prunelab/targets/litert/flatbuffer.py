"""Converting to a .tflite model, and reading and writing one as the objects of its schema."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from prunelab.artifact.quantization import NumberFormat
from prunelab.support.console import native_output
from prunelab.support.errors import from_extra

# The schema asks this of every buffer, and vector kernels rely on it.
ALIGNMENT = 16
LEAST_RUNTIME = b"min_runtime_version"


def schema() -> ModuleType:
    return from_extra("ai_edge_litert.schema_py_generated", "litert")


def converted(model: nn.Module, inputs: tuple[Tensor, ...], precision: NumberFormat) -> Any:
    """Convert a module to an unpacked .tflite model, with its inputs and outputs in the module's order."""
    pt2e = from_extra("litert_torch.quantize.pt2e_quantizer", "litert")
    settings = from_extra("litert_torch.quantize.quant_config", "litert")
    # This only tells the converter to keep the model's quantize operations, which it would otherwise drop.
    static = settings.QuantConfig(pt2e.PT2EQuantizer().set_global(pt2e.get_symmetric_quantization_config(True)))
    convert = from_extra("litert_torch", "litert").convert
    content = convert(model, inputs, quant_config=static if precision.is_quantised else None).model_content()
    found = unpacked(content)
    (graph, *_), (signature,) = found.subgraphs, found.signatureDefs
    for side in ("inputs", "outputs"):
        # The converter numbers them, as args_0 and output_0.
        ports = sorted(getattr(signature, side), key=lambda port: int(port.name.rpartition(b"_")[2]))
        setattr(signature, side, ports)
        setattr(graph, side, [port.tensorIndex for port in ports])
    return found


def unpacked(content: bytes) -> Any:
    return schema().ModelT.InitFromPackedBuf(content, 0)


def packed(model: Any) -> bytes:
    """Return the model's file, after setting its operations' versions."""
    _set_versions(model)
    return _serialised(model)


def _set_versions(model: Any) -> None:
    """Set the versions that the operations need as they now are, by which an older runtime knows to refuse them.

    The converter works them out whenever it writes a model.
    """
    ir = from_extra("litert_converter.mlir.ir", "litert")
    reader = from_extra("litert_converter.model_utils_ext", "litert")
    writer = from_extra("litert_converter.converter_api_ext", "litert")
    # The module may point into these bytes, so they must outlive it.
    content = _serialised(model)
    with ir.Context() as context, native_output():
        writer.prepare_mlir_context(context)
        module = reader.flatbuffer_to_mlir(content, context)
        written = unpacked(writer.export_flatbuffer_to_bytes(module.operation))
    for code in model.operatorCodes:
        needed = (each.version for each in written.operatorCodes if each.builtinCode == code.builtinCode)
        code.version = max(needed, default=code.version)
    (least,) = (written.buffers[each.buffer] for each in written.metadata if each.name == LEAST_RUNTIME)
    for entry in (each for each in model.metadata or () if each.name == LEAST_RUNTIME):
        model.buffers[entry.buffer] = least


@dataclass(frozen=True)
class _AlignedBuffer:
    """A buffer that is packed at the schema's alignment, which the schema's Python classes ignore."""

    buffer: Any

    def Pack(self, builder: Any) -> Any:
        if self.buffer.data is not None:
            builder.Prep(ALIGNMENT, len(self.buffer.data))
        return self.buffer.Pack(builder)


def _serialised(model: Any) -> bytes:
    aligned = copy.copy(model)
    aligned.buffers = list(map(_AlignedBuffer, model.buffers))
    builder = from_extra("flatbuffers", "litert").Builder(1024)
    builder.Finish(aligned.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def add_buffer(model: Any, content: bytes) -> int:
    """Add a buffer to the model, and return its index."""
    model.buffers.append(schema().BufferT(data=np.frombuffer(content, np.uint8)))
    return len(model.buffers) - 1


def add_metadata(model: Any, entries: Mapping[str, str]) -> None:
    added = (schema().MetadataT(key, add_buffer(model, value.encode())) for key, value in entries.items())
    model.metadata = [*(model.metadata or ()), *added]


def kind_of(model: Any, operator: Any) -> str:
    """Return the operation's name in the schema, such as CONV_2D."""
    code = model.operatorCodes[operator.opcodeIndex].builtinCode
    return next(str(name) for name, number in vars(schema().BuiltinOperator).items() if number == code)


def add_operator(model: Any, place: int, kind: str, source: int, result: int) -> None:
    """Insert an operation without options, from one tensor to another, into the main graph."""
    code, codes = getattr(schema().BuiltinOperator, kind), model.operatorCodes
    if code not in [each.builtinCode for each in codes]:
        codes.append(schema().OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
    index = [each.builtinCode for each in codes].index(code)
    model.subgraphs[0].operators.insert(place, schema().OperatorT(index, [source], [result]))


def drop_unused(model: Any) -> None:
    """Take out the tensors, the buffers' contents and the operations' codes that no operation refers to."""
    (graph,) = model.subgraphs
    ends = [graph, *graph.operators]
    used = sorted({int(number) for each in ends for number in (*each.inputs, *each.outputs)} - {-1})
    places = {number: place for place, number in enumerate(used)} | {-1: -1}
    graph.tensors = [graph.tensors[number] for number in used]
    for each in ends:
        each.inputs, each.outputs = ([places[number] for number in side] for side in (each.inputs, each.outputs))
    codes = sorted({each.opcodeIndex for each in graph.operators})
    for each in graph.operators:
        each.opcodeIndex = codes.index(each.opcodeIndex)
    model.operatorCodes = [model.operatorCodes[number] for number in codes]
    drop_unused_buffers(model)


def drop_unused_buffers(model: Any) -> None:
    holders = [*(tensor for graph in model.subgraphs for tensor in graph.tensors), *(model.metadata or ())]
    # By convention the first is the empty one.
    filled = [0, *sorted({each.buffer for each in holders if model.buffers[each.buffer].data is not None})]
    for each in holders:
        each.buffer = filled.index(each.buffer) if each.buffer in filled else 0
    model.buffers = [model.buffers[number] for number in filled]
