"""Which of its inputs a model with pruned inputs still reads."""

from collections.abc import Sequence

import torch

from prunelab.structure.edits.kinds import Edit, KeepInputs, ReplaceModel


def inputs_read(edits: Sequence[Edit]) -> list[int] | None:
    """Return the positions in the flattened input that the model reads, or None if it reads them all."""
    positions = None
    for edit in edits:
        if isinstance(edit, ReplaceModel):
            positions = edit.inputs.positions() if len(edit.inputs.positions()) < edit.inputs.size else None
        elif isinstance(edit, KeepInputs):
            positions = (torch.arange(edit.inputs.size) if positions is None else positions)[edit.inputs.positions()]
    return None if positions is None else positions.tolist()
