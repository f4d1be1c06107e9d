"""Converting a model with PyTorch's ONNX exporter, and running the result in ONNX Runtime."""

import io
import math
import re
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import onnx
import onnx_ir
import onnxruntime
import torch

from prunelab.data.batch import Batch, Inputs
from prunelab.structure.modules.running import exportable
from prunelab.support.console import silenced
from prunelab.support.errors import PrunelabError, explained, first_line
from prunelab.support.files import scratch_folder
from prunelab.targets.deployed import OUTPUT, Deployed, Runner
from prunelab.targets.onnx_runtime.on_device import opened
from prunelab.targets.onnx_runtime.rewrites import attention, drop_unread_tokens, keep_norms_apart
from prunelab.targets.pt2_file import program_of

# The most that one protobuf message holds. A larger model's weights go into a second file, as external data.
MOST_BYTES = 2**31 - 2**24
TRANSLATIONS: dict[Any, Any] = {torch.ops.aten.scaled_dot_product_attention.default: attention}
OTHER_FORMAT = "`--format pt2` can express it."


def onnx_of(deployed: Deployed, batch: int | None = None) -> onnx.ModelProto:
    """Convert the model to ONNX, for one `batch` size or for any."""
    program, (inputs, outputs) = program_of(deployed, batch, only_tensors=True), deployed.ports
    try:
        with silenced(), exportable(), redirect_stdout(io.StringIO()):
            converted = torch.onnx.export(
                program, input_names=inputs, output_names=outputs, custom_translation_table=TRANSLATIONS, verbose=False
            )
    except Exception as error:
        raise PrunelabError(f"ONNX cannot express {_culprit(error)}. {OTHER_FORMAT}") from error
    assert converted is not None
    graph = converted.model.graph
    drop_unread_tokens(graph)
    keep_norms_apart(graph)
    if batch is None:
        converted.rename_axes(_axis_names(graph.inputs))
    # The exporter's metadata holds stack traces, with the paths of the user's files.
    parts: list[Any] = [graph, *graph.all_nodes(), *graph.inputs, *graph.outputs, *graph.initializers.values()]
    for each in parts:
        each.metadata_props.clear()
    converted.model.metadata_props.update(deployed.metadata())
    proto = converted.model_proto
    if deployed.is_unfiltered:
        # Ultralytics takes a batch with a name to mean that the image's size is free too, and then gives 640 pixels.
        for value in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
            for size in value.type.tensor_type.shape.dim:
                size.ClearField("dim_param")
    return proto


def _axis_names(inputs: Any) -> dict[Any, str]:
    """Return a name for each free axis, by its symbol. One that the first input lacks is named after its own input."""
    names = {}
    for number, each in enumerate(inputs):
        usual = {0: "batch", 1: "length"} | ({2: "height", 3: "width"} if len(each.shape) == 4 else {})
        for axis, size in enumerate(each.shape):
            is_free = not isinstance(size, int) and str(size).isidentifier()
            if is_free and number == 0:
                names[str(size)] = usual.get(axis, f"length_{axis}")
            elif is_free and str(size) not in map(str, inputs[0].shape):
                names[str(size)] = f"{each.name}_{axis or 'batch'}"
    return names


def _culprit(error: BaseException) -> str:
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    for cause in reversed(causes):
        named = re.search(r"op='([\w.]+)'|target=torch\.ops\.(\w+\.\w+)", str(cause))
        if named:
            return f"the operation {named[1] or named[2]}"
    return f"this model ({first_line(causes[-1])})"


def is_too_large(model: onnx.ModelProto) -> bool:
    """Tell whether the model needs external data."""
    item_size = onnx.helper.tensor_dtype_to_np_dtype
    return (
        sum(math.prod(each.dims) * item_size(each.data_type).itemsize for each in model.graph.initializer) > MOST_BYTES
    )


def data_file(path: Path) -> Path:
    """Return where the weights of a model of over 2 GB go. Its ONNX file holds that name."""
    return path.with_name(f"{path.name}.data")


def save_onnx(model: onnx.ModelProto, path: Path) -> None:
    if is_too_large(model):
        # ONNX's own writer would take the weights out of the model in memory.
        onnx_ir.save(onnx_ir.from_proto(model), path, external_data=data_file(path).name)
    else:
        path.write_bytes(model.SerializeToString())


def serialised(model: onnx.ModelProto) -> bytes:
    """Return the model as one file's content, for a reader that takes no external data."""
    if is_too_large(model):
        raise PrunelabError("The weights are over 2 GB, and this needs them in one ONNX file. Use ONNX Runtime, here.")
    return bytes(model.SerializeToString())


def session_of(model: onnx.ModelProto | Path, threads: int) -> onnxruntime.InferenceSession:
    if not isinstance(model, Path) and is_too_large(model):
        with scratch_folder() as folder:
            save_onnx(model, folder / "model.onnx")
            return session_of(folder / "model.onnx", threads)
    with explained("ONNX Runtime cannot run this model", OTHER_FORMAT):
        return opened(model if isinstance(model, Path) else model.SerializeToString(), threads)


def feed_of(session: onnxruntime.InferenceSession, inputs: Inputs) -> dict[str, Any]:
    tensors = Batch.of(inputs).tensors
    return {each.name: x.detach().contiguous().numpy() for each, x in zip(session.get_inputs(), tensors, strict=True)}


def runner_of(model: onnx.ModelProto | Path) -> Runner:
    """Return a function that runs the model. It gives a classifier's scores as a tensor, and other outputs by name."""
    session = session_of(model, torch.get_num_threads())
    names = [each.name for each in session.get_outputs()]

    def run(inputs: Inputs) -> Any:
        with explained("ONNX Runtime cannot run the export on these inputs"):
            outputs = list(map(torch.from_numpy, session.run(None, feed_of(session, inputs))))
        return outputs[0] if names == [OUTPUT] else dict(zip(names, outputs, strict=True))

    return run
