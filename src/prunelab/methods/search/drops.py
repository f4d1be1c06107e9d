"""What a model has lost on validation data.

The points are those of the user's `val_metric`, or else of detection at a false-alarm rate, or else of accuracy, or
else of another figure from labels, or else of likeness to the original's outputs.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from prunelab.data import ArrayPreprocessing, Feed
from prunelab.evaluation.fidelity import nearness
from prunelab.evaluation.figures import labelled_figures
from prunelab.evaluation.measurement import predictions
from prunelab.methods.problem import Candidate, Problem
from prunelab.structure.edits.resizing import resizing_inputs
from prunelab.support.console import note
from prunelab.tasks import Task

ONE_SIDED_95 = 1.645
# The figures from labels that can decide, in their order of precedence.
DECIDING = ("accuracy", "mean_iou", "spearman", "relative_error")


def drop_with_margin(before: Tensor, after: Tensor) -> tuple[float, float]:
    """Return the drop in points and its margin, given which samples each model gets right.

    The margin is for a paired difference. Only the samples on which the two differ add to it, and one more is
    assumed, so that a small set on which they happen to agree does not pass for certainty.
    """
    lost, gained, count = int((before & ~after).sum()), int((after & ~before).sum()), len(before)
    deviation = math.sqrt(lost + gained + 1 - (lost - gained) ** 2 / count)
    return 100 * (lost - gained) / count, 100 * ONE_SIDED_95 * deviation / count


def _labelled_points(model: nn.Module, feed: Feed, task: Task) -> dict[str, float]:
    """Return those of the deciding figures that the labels give, in points of which more is better."""
    fields = labelled_figures(model, feed, task)
    figures = {"accuracy": fields.get("accuracy")} | (fields.get("figures") or {})
    found = {name: figures[name] for name in DECIDING if figures.get(name) is not None}
    return {name: 100 * (1 - value if name == "relative_error" else value) for name, value in found.items()}


@dataclass(frozen=True)
class Drops:
    """A measure of candidates, on which the original scores `baseline`. `measure` returns (drop, margin)."""

    metric: str
    baseline: float
    measure: Callable[[Candidate], tuple[float, float]]

    @classmethod
    def for_problem(cls, problem: Problem) -> "Drops":
        original, val, task = problem.original, problem.val, problem.task
        shipped = partial(Candidate.shipped, target=problem.target)

        def resizing(trial: Candidate) -> ArrayPreprocessing | None:
            own = trial.data.val.preprocessing
            return own if isinstance(own, ArrayPreprocessing) and own != val.preprocessing else None

        def loss_by_labels(name: str, before: float, trial: Candidate) -> tuple[float, float]:
            return before - _labelled_points(shipped(trial), trial.data.val, task).get(name, 0.0), 0.0

        if metric := problem.val_metric:
            start = metric(original)
            return cls("val_metric", start, lambda trial: (start - metric(shipped(trial), resizing(trial)), 0.0))
        if problem.alarms:
            caught = problem.detected(original, val)
            return cls(
                "detection_rate",
                100 * float(caught.float().mean()),
                lambda trial: drop_with_margin(caught, problem.detected(shipped(trial), trial.data.val)),
            )
        if problem.given.data.has_classes:
            before = predictions(original, val) == (labels := val.samples.labels)
            return cls(
                "accuracy",
                100 * float(before.float().mean()),
                lambda trial: drop_with_margin(before, predictions(shipped(trial), trial.data.val) == labels),
            )
        for name, points in list(_labelled_points(original, val, task).items())[:1]:
            if points > 0:
                return cls(name, points, partial(loss_by_labels, name, points))
            # A collapsed model would lose nothing by them.
            note("The original fits these labels no better than a constant does, so its own outputs are the measure.")

        def unlikeness(trial: Candidate) -> tuple[float, float]:
            model, smaller = shipped(trial), resizing(trial)
            with resizing_inputs(model, smaller) if smaller else nullcontext():
                return 100 * min(1 - nearness(model, original, val, task).share_kept, 1), 0.0

        few = val.over(val.samples.limited(2, seed=0))
        return cls(next(iter(nearness(original, original, few, task).likeness), "fidelity"), 100.0, unlikeness)
