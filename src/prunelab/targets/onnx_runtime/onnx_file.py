"""Converting a model with PyTorch's ONNX exporter, and running the result in ONNX Runtime."""

import io
import re
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

from prunelab.data.batch import Batch, Inputs
from prunelab.structure.modules.running import exportable
from prunelab.support.console import silenced
from prunelab.support.errors import PrunelabError, explained, first_line
from prunelab.targets.deployed import OUTPUT, Deployed, Runner
from prunelab.targets.onnx_runtime.on_device import opened
from prunelab.targets.pt2_file import program_of

# The most that one protobuf message, and so one file, holds.
MOST_BYTES = 2**31 - 2**24
OTHER_FORMAT = "`--format pt2` can express it."


def onnx_of(deployed: Deployed, batch: int | None = None) -> onnx.ModelProto:
    """Convert the model to ONNX, for one `batch` size or for any."""
    if sum(tensor.nbytes for tensor in deployed.state_dict().values()) > MOST_BYTES:
        raise PrunelabError(f"The weights are over 2 GB, which is more than one ONNX file holds. {OTHER_FORMAT}")
    program, (inputs, outputs) = program_of(deployed, batch, only_tensors=True), deployed.ports
    try:
        with silenced(), exportable(), redirect_stdout(io.StringIO()):
            converted = torch.onnx.export(program, input_names=inputs, output_names=outputs, verbose=False)
    except Exception as error:
        raise PrunelabError(f"ONNX cannot express {_culprit(error)}. {OTHER_FORMAT}") from error
    assert converted is not None
    graph = converted.model.graph
    if batch is None:
        converted.rename_axes(_axis_names(graph.inputs))
    # The exporter's metadata holds stack traces, with the paths of the user's files.
    parts: list[Any] = [graph, *graph.all_nodes(), *graph.inputs, *graph.outputs, *graph.initializers.values()]
    for each in parts:
        each.metadata_props.clear()
    converted.model.metadata_props.update(deployed.metadata())
    return converted.model_proto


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


def session_of(model: onnx.ModelProto | Path, threads: int) -> onnxruntime.InferenceSession:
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
