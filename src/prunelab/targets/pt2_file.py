"""A torch.export program with free sizes, which the ONNX export starts from too."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from prunelab.data.batch import Batch, called
from prunelab.structure.graph.capturing import export_failure, exported_program
from prunelab.support.console import silenced, warn
from prunelab.support.errors import PrunelabError
from prunelab.targets.deployed import Deployed, Runner

Exported = TypeVar("Exported")


class OfTensors(nn.Module):
    """A model that takes only its tensors. Its other arguments are those of `example`."""

    def __init__(self, deployed: Deployed, example: Batch) -> None:
        super().__init__()
        self.deployed, self._fill = deployed, example.with_tensors

    def forward(self, *tensors: Tensor) -> Any:
        return called(self.deployed, self._fill(tensors))


def program_of(deployed: Deployed, batch: int | None = None, only_tensors: bool = False) -> ExportedProgram:
    """Export the model for one `batch` size, or for any. With `only_tensors`, other arguments become constants."""
    inputs = deployed.example_inputs(batch or 2)
    model: nn.Module = deployed
    if only_tensors:
        model = OfTensors(deployed, inputs)
        inputs = Batch(tuple(inputs.tensors))
    try:
        with torch.no_grad():
            return exported_program(model, inputs, () if batch else deployed.free_axes)
    except Exception as error:
        raise PrunelabError(f"{export_failure(error)} Every export format starts from that graph.") from error


def write_pt2(deployed: Deployed, path: Path) -> Runner:
    """Write the .pt2 file, and return a function that runs it."""
    program = program_of(deployed)
    # The example inputs would be stored as a pickle.
    program.example_inputs = None
    with silenced():
        # PyTorch's own writer aborts the process if a write fails.
        content = io.BytesIO()
        torch.export.save(program, content, extra_files=deployed.metadata())
        path.write_bytes(content.getbuffer())
        return partial(called, torch.export.load(path).module())


def with_free_sizes(deployed: Deployed, export: Callable[[], Exported]) -> Exported:
    """Call `export` with free lengths and image sizes, and again with fixed ones if that fails."""
    try:
        return export()
    except PrunelabError:
        if not deployed.other_sizes:
            raise
    deployed.fix_sizes()
    found = export()
    warn("The model takes inputs of other sizes, but cannot be exported that way. Only the batch's size is free.")
    return found
