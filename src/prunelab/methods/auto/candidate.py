"""One pruned and repaired model, with the edits that make it from the job's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from prunelab.artifact.quantization import Quantization
from prunelab.methods.job import Job
from prunelab.quantization.assignment import Assignment
from prunelab.repair.origins import Origin
from prunelab.structure.edits import Edit, KeepChannels, SplitLayer
from prunelab.structure.linear_ops import Owner
from prunelab.structure.resizing import Shape
from prunelab.structure.running import clone
from prunelab.training import Recipe


@dataclass
class Candidate:
    """`origins` follows each weight of `model` back to the original's."""

    model: nn.Module
    origins: dict[Owner, Origin]
    edits: list[Edit] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    measured: dict[str, float] = field(default_factory=dict)
    recipe: Recipe | None = None
    assignment: Assignment | None = None
    quantization: Quantization | None = None
    # Set if it takes a smaller input than the job's model.
    input_shape: Shape | None = None

    @classmethod
    def of(cls, original: nn.Module) -> "Candidate":
        owners = [(m, key) for m in original.modules() for key, p in m.named_parameters(recurse=False) if p.ndim > 1]
        return cls(original, {owner: Origin.of(owner) for owner in owners}).copy()

    def copy(self, copied: Callable[[nn.Module], nn.Module] = clone) -> "Candidate":
        model = copied(self.model)
        twins = dict(zip(self.model.modules(), model.modules(), strict=True))
        origins = {(twins[module], key): origin for (module, key), origin in self.origins.items() if module in twins}
        copy = Candidate(model, origins, list(self.edits), dict(self.details), dict(self.measured))
        copy.assignment, copy.input_shape = self.assignment and self.assignment.moved(twins), self.input_shape
        return copy

    def apply(self, edit: Edit) -> None:
        for selection in edit.selections if isinstance(edit, KeepChannels) else ():
            for name, axis in selection.axes:
                path, _, key = name.rpartition(".")
                if origin := self.origins.get(owner := (self.model.get_submodule(path), key)):
                    self.origins[owner] = origin.narrowed(axis, selection.positions())
        whole = self.model.get_submodule(edit.layer) if isinstance(edit, SplitLayer) else None
        self.model = edit.apply(self.model)
        self.edits.append(edit)
        if whole and isinstance(edit, SplitLayer):
            pair = self.model.get_submodule(edit.layer)
            self.assignment = self.assignment and self.assignment.split(whole, pair)
            if origin := self.origins.pop((whole, "weight"), None):
                # The two together give what the layer gave.
                self.origins[pair, "weight"] = origin

    def hand_to(self, job: Job) -> None:
        """Make it the job's result."""
        job.model, job.quantization, job.trainer.recipe = (
            self.model,
            self.quantization,
            self.recipe or job.trainer.recipe,
        )
        job.edits += self.edits
        job.details |= self.details
