"""Converting to a .tflite model, and reading and writing one as the objects of its schema."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from prunelab.errors import from_extra


def schema() -> ModuleType:
    return from_extra("ai_edge_litert.schema_py_generated", "litert")


def converted(model: nn.Module, inputs: tuple[Tensor, ...], is_int8: bool) -> Any:
    """Convert a module to an unpacked .tflite model, with its inputs and outputs in the module's order."""
    pt2e = from_extra("litert_torch.quantize.pt2e_quantizer", "litert")
    settings = from_extra("litert_torch.quantize.quant_config", "litert")
    # This only tells the converter to keep the model's quantize operations, which it would otherwise drop.
    static = settings.QuantConfig(pt2e.PT2EQuantizer().set_global(pt2e.get_symmetric_quantization_config(True)))
    convert = from_extra("litert_torch", "litert").convert
    content = convert(model, inputs, quant_config=static if is_int8 else None).model_content()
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
    builder = from_extra("flatbuffers", "litert").Builder(1024)
    builder.Finish(model.Pack(builder), b"TFL3")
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
