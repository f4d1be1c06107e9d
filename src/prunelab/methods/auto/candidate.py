"""One pruned and repaired model, with the edits that make it from the job's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from prunelab.artifact.quantization import Quantization
from prunelab.methods.job import Job
from prunelab.quantization.assignment import Assignment
from prunelab.repair.origins import Origin, follow, origins_in
from prunelab.structure.edits.kinds import Edit, SplitLayer
from prunelab.structure.edits.resizing import Shape
from prunelab.structure.graph.linear_ops import Owner
from prunelab.structure.modules.running import clone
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
        return cls(original, origins_in(original)).copy()

    def copy(self, copied: Callable[[nn.Module], nn.Module] = clone) -> "Candidate":
        model = copied(self.model)
        twins = dict(zip(self.model.modules(), model.modules(), strict=True))
        origins = {(twins[module], key): origin for (module, key), origin in self.origins.items() if module in twins}
        copy = Candidate(model, origins, list(self.edits), dict(self.details), dict(self.measured))
        copy.assignment, copy.input_shape = self.assignment and self.assignment.moved(twins), self.input_shape
        return copy

    def apply(self, edit: Edit) -> None:
        whole = self.model.get_submodule(edit.layer) if isinstance(edit, SplitLayer) else None
        self.model = follow(edit, self.model, self.origins)
        self.edits.append(edit)
        if self.assignment and whole and isinstance(edit, SplitLayer):
            self.assignment = self.assignment.split(whole, self.model.get_submodule(edit.layer))

    def hand_to(self, job: Job) -> None:
        """Make it the job's result."""
        job.model, job.quantization, job.trainer.recipe = (
            self.model,
            self.quantization,
            self.recipe or job.trainer.recipe,
        )
        job.edits += self.edits
        job.details |= self.details
