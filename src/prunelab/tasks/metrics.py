"""Metrics, which take batches one at a time and give a figure for the whole data set."""

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from prunelab.data.batch import Batch
from prunelab.structure.modules.outputs import Outputs, is_fixed
from prunelab.support.console import warn

if TYPE_CHECKING:
    from prunelab.tasks.task import Task


class Metric(ABC):
    """One model's figure on one data set. A task lists its kinds in `metrics`, and each pass makes them afresh.

    Attributes:
        name: Its key under `figures`, or under `likeness`.
        title: What the terminal and the report call it.
        other_titles: The same, by name, for any further figures that it reports.
        is_likeness: Whether its target is the original's outputs, and not the labels. It is then 1 for equal outputs.
        higher_is_better: Its direction.
        decides: Whether `--max-drop` and `frontier` may go by it. They take the task's first that applies.
    """

    name: str
    title: str
    other_titles: ClassVar[dict[str, str]] = {}
    is_likeness = False
    higher_is_better = True
    decides = True

    def __init__(self, task: "Task") -> None:
        self.task = task

    @abstractmethod
    def add(self, outputs: Outputs, target: Any, batch: Batch) -> None:
        """Take in a batch. The target is its labels in any form, or for a likeness the original's outputs."""

    @abstractmethod
    def value(self) -> float | None:
        """Return the figure for all the batches, or None if it does not apply to them. NaN is reported as null."""

    def points(self, value: float) -> float:
        """Return a value in the points that a drop is counted in. More is better, and 0 is no use at all."""
        return 100 * value if self.higher_is_better else 100 * (1 - value)

    def margin(self, original: Self) -> float:
        """Return by how many points chance may understate the drop from the original, which took the same batches."""
        return 0.0

    def figures(self) -> dict[str, float | None]:
        """Return what it reports, by name. Figures that come from the same sums may be added."""
        return {self.name: finite(self.value())}

    def fields(self) -> dict[str, Any]:
        """Return the fields of a `Measurement` that it fills, beside its figures."""
        return {}


class Mean(Metric):
    """A metric that is the mean of a value for each item, such as an input or a token."""

    def __init__(self, task: "Task") -> None:
        super().__init__(task)
        self._batches: list[Tensor | None] = []

    def items(self, outputs: Outputs, target: Any, batch: Batch) -> Tensor | None:
        """Return the value of each of a batch's items, or None if it does not apply to them."""
        return None

    def add(self, outputs: Outputs, target: Any, batch: Batch) -> None:
        self._batches.append(self.items(outputs, target, batch))

    def value(self) -> float | None:
        found = [items for items in self._batches if items is not None]
        # A figure that only some batches' labels give would pass for that of the whole set.
        is_partial = len(found) < len(self._batches) and not self.is_likeness
        if not found or is_partial:
            return None
        return float(torch.cat(found).cpu().double().mean())


class OwnMean(Mean):
    """The mean of one entry of what `Task.figures` or `Task.likeness` gave for each batch."""

    def __init__(self, task: "Task", name: str, is_likeness: bool, given: list[dict[str, Tensor]]) -> None:
        super().__init__(task)
        self.name = name
        self.is_likeness = is_likeness
        # Its direction is not known, unless it has the name of one of prunelab's own.
        self.decides = name in ("accuracy", "mean_iou", "spearman", "relative_error")
        self.higher_is_better = name != "relative_error"
        self._batches = [each.get(name) for each in given]


class PositionAccuracy(Metric):
    """The share of tokens or pixels that get the right class, with the macro-F1 and mean IoU of the same counts.

    Padding is left out, and so is a label that is no class, such as -100 or 255.
    """

    name = "accuracy"
    title = "Accuracy"

    def __init__(self, task: "Task") -> None:
        super().__init__(task)
        # For each batch, how often each class is rightly predicted, predicted and true: (3, classes).
        self._counts: list[Tensor] = []
        self._has_misfit = False

    def scores(self, outputs: Outputs, batch: Batch) -> Tensor | None:
        """Return the class scores, with the classes last."""
        return self.task.scores(outputs, batch)

    def add(self, outputs: Outputs, target: Any, batch: Batch) -> None:
        if self._has_misfit or not isinstance(target, Tensor):
            return
        scores = self.scores(outputs, batch)
        if scores is None or scores.ndim < 3:
            return
        labels = target.squeeze(1) if target.ndim == scores.ndim else target
        if labels.ndim == 3 == scores.ndim - 1 and labels.shape != scores.shape[:-1]:
            scores = interpolate(scores.movedim(-1, 1), labels.shape[1:], mode="bilinear").movedim(1, -1)
        if labels.shape != scores.shape[:-1]:
            self._has_misfit = True
            warn(
                f"The model gives a class at {tuple(scores.shape[:-1])} positions, and the labels have the shape "
                f"{tuple(target.shape)}, so there is no accuracy. Give one class number for each position."
            )
            return
        classes = scores.shape[-1]
        known = (labels >= 0) & (labels < classes) & scored_positions(scores, batch)
        true = labels[known].long()
        predicted = scores.argmax(-1)[known]
        counts = [each.bincount(minlength=classes) for each in (true[true == predicted], predicted, true)]
        self._counts.append(torch.stack(counts).cpu())

    def value(self) -> float | None:
        if self._has_misfit or not self._counts:
            return None
        right, _, true = self._totals()
        return float(right.sum() / true.sum()) if true.any() else None

    def figures(self) -> dict[str, float | None]:
        return {"mean_iou": mean_iou(*self._totals())}

    def fields(self) -> dict[str, Any]:
        right, predicted, true = self._totals()
        present = true > 0
        return {
            "accuracy": self.value(),
            "macro_f1": float((2 * right / (predicted + true))[present].mean()),
            "collapsed": bool(predicted.count_nonzero() == 1 < present.sum()),
        }

    def _totals(self) -> Tensor:
        return torch.stack(self._counts).sum(0).double()


class Tally:
    """One pass of a task's metrics over a data set: those of the labels, or those of likeness. Or `only` one."""

    def __init__(self, task: "Task", of_likeness: bool, only: str | None = None) -> None:
        self._task = task
        self._of_likeness = of_likeness
        kinds = (kind for kind in task.metrics if kind.is_likeness == of_likeness and only in (None, kind.name))
        self._metrics = [kind(task) for kind in kinds]
        # What `Task.figures` or `Task.likeness` gave for each batch.
        self._own: list[dict[str, Tensor]] = []

    def add(self, outputs: Outputs, target: Any, batch: Batch) -> None:
        own = self._task.likeness(outputs, target, batch) if self._of_likeness else self._task.figures(outputs, batch)
        self._own.append(own)
        for metric in self._metrics:
            metric.add(outputs, target, batch)

    def applying(self) -> list[Metric]:
        """Return the metrics that apply to the batches, in their order of precedence."""
        names = dict.fromkeys(name for own in self._own for name in own)
        means = [OwnMean(self._task, name, self._of_likeness, self._own) for name in names]
        return [metric for metric in (*means, *self._metrics) if metric.value() is not None]

    def figures(self) -> dict[str, float | None]:
        return {name: value for metric in self.applying() for name, value in metric.figures().items()}


def scored_positions(scores: Tensor, batch: Batch) -> Tensor:
    """Return True for the inputs, tokens or pixels that are not padding, and whose classes are not all masked."""
    real = ~is_fixed(scores).all(-1)
    mask = batch.mask_for(scores.shape[:-1]) if scores.ndim > 2 else None
    return real if mask is None else real & mask


def mean_iou(right: Tensor, predicted: Tensor, true: Tensor) -> float:
    """Return the mean intersection over union of the classes that occur, from three counts for each class."""
    return float((right / (predicted + true - right))[true > 0].mean())


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
