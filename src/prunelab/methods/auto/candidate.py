"""One pruned and repaired model, with the edits that make it from the job's."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from prunelab.artifact.quantization import Quantization
from prunelab.quantization.assignment import Assignment
from prunelab.repair.origins import Origin
from prunelab.structure.edits import Edit, KeepChannels
from prunelab.structure.linear_ops import Owner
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

    @classmethod
    def of(cls, original: nn.Module) -> "Candidate":
        owners = [(m, key) for m in original.modules() for key, p in m.named_parameters(recurse=False) if p.ndim > 1]
        return cls(original, {owner: Origin.of(owner) for owner in owners}).copy()

    def copy(self) -> "Candidate":
        model = clone(self.model)
        twins = dict(zip(self.model.modules(), model.modules(), strict=True))
        origins = {(twins[module], key): origin for (module, key), origin in self.origins.items() if module in twins}
        copy = Candidate(model, origins, list(self.edits), dict(self.details), dict(self.measured))
        copy.assignment = self.assignment and self.assignment.moved(twins)
        return copy

    def apply(self, edit: Edit) -> None:
        for selection in edit.selections if isinstance(edit, KeepChannels) else ():
            for name, axis in selection.axes:
                path, _, key = name.rpartition(".")
                if origin := self.origins.get(owner := (self.model.get_submodule(path), key)):
                    self.origins[owner] = origin.narrowed(axis, selection.positions())
        self.model = edit.apply(self.model)
        self.edits.append(edit)
