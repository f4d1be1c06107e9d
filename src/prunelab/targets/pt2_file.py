"""A torch.export program with a free batch size, which the ONNX export starts from too."""

import io
from pathlib import Path

import torch
from torch.export import ExportedProgram

from prunelab.console import silenced
from prunelab.errors import PrunelabError
from prunelab.structure.graph import export_failure, exported_program
from prunelab.targets.deployed import Deployed, Runner


def program_of(deployed: Deployed, batch: int | None = None) -> ExportedProgram:
    """For one `batch` size, or for any."""
    try:
        with torch.no_grad():
            return exported_program(deployed, deployed.made_up_inputs(batch or 2), () if batch else [[0]])
    except Exception as error:
        raise PrunelabError(f"{export_failure(error)} Every export format starts from that graph.") from error


def write_pt2(deployed: Deployed, path: Path) -> Runner:
    """Gives the written file, opened again."""
    program = program_of(deployed)
    # They would be stored as a pickle.
    program.example_inputs = None
    with silenced():
        # PyTorch's own writer aborts the process if a write fails.
        torch.export.save(program, content := io.BytesIO(), extra_files=deployed.metadata())
        path.write_bytes(content.getbuffer())
        run: Runner = torch.export.load(path).module()
    return run
