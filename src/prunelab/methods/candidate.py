"""What a method returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from prunelab.artifact.quantization import Precision, Quantization
from prunelab.methods.budget import Budget
from prunelab.methods.feeds import Feeds
from prunelab.quantization.assignment import Assignment
from prunelab.repair.origins import Origin, follow, origins_in
from prunelab.structure.edits.kinds import Edit, SplitLayer
from prunelab.structure.edits.resizing import Shape, resizing_edits
from prunelab.structure.graph.linear_ops import Owner
from prunelab.structure.modules.running import clone
from prunelab.structure.modules.tensors import weights_digest
from prunelab.targets.deployed import Deployed
from prunelab.targets.registry import as_shipped
from prunelab.targets.target import Target
from prunelab.training import Recipe


@dataclass
class Candidate:
    """A model, with the data at its input size and the edits that made it from the original."""

    model: nn.Module
    data: Feeds
    # Where each weight was in the original.
    origins: dict[Owner, Origin] = field(default_factory=dict)
    edits: list[Edit] = field(default_factory=list)
    # The method's own record, which the result shows.
    details: dict[str, Any] = field(default_factory=dict)
    # Its size in each kind of budget that has to be measured.
    measured: dict[str, float] = field(default_factory=dict)
    # The budget that it meets, if that says more than the problem's.
    budget: Budget | None = None
    # The layers that are to be int8, and its scales once it is.
    assignment: Assignment | None = None
    quantization: Quantization | None = None
    # How it was trained.
    recipe: Recipe | None = None
    steps: int = 0
    diverged: bool = False
    _export: tuple[object, Deployed] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, original: nn.Module, data: Feeds, quantization: Quantization | None = None) -> "Candidate":
        """Wrap an uncut model, without copying it."""
        return cls(original, data, origins_in(original), quantization=quantization)

    @property
    def precision(self) -> Precision:
        return "int8" if self.quantization else "float32"

    def copy(self, copy_model: Callable[[nn.Module], nn.Module] = clone) -> "Candidate":
        """Return a copy to cut further. It has no scales, and no record of training."""
        model = copy_model(self.model)
        twins = dict(zip(self.model.modules(), model.modules(), strict=True))
        origins = {(twins[module], key): origin for (module, key), origin in self.origins.items() if module in twins}
        copy = Candidate(model, self.data, origins, list(self.edits), dict(self.details), dict(self.measured))
        copy.assignment = self.assignment and self.assignment.moved(twins)
        return copy

    def apply(self, *edits: Edit) -> None:
        """Change the model's shape. Nothing else may."""
        for edit in edits:
            whole = self.model.get_submodule(edit.layer) if isinstance(edit, SplitLayer) else None
            self.model = follow(edit, self.model, self.origins)
            self.edits.append(edit)
            if self.assignment and whole and isinstance(edit, SplitLayer):
                self.assignment = self.assignment.split(whole, self.model.get_submodule(edit.layer))

    def resize(self, shape: Shape) -> None:
        """Make the model take a smaller input."""
        self.apply(*resizing_edits(self.model, self.data.example, shape))
        self.data = self.data.at_shape(shape)

    def shipped(self, target: Target | None = None) -> nn.Module:
        """Return what gives its scores: the model, or if that is int8, its export."""
        return as_shipped(self.model, self.deployed(), target) if self.quantization else self.model

    def deployed(self) -> Deployed:
        """Return the model in the form that a target exports. While nothing changes, it is exported only once."""
        data = self.data
        key = weights_digest(self.model), len(self.edits), self.quantization, data.train.preprocessing, data.familiar
        if self._export is None or self._export[0] != key:
            self._export = key, data.deployed(self.model, self.quantization)
        return self._export[1]
