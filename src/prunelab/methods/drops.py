"""What a model has lost on validation data.

The points are those of the user's `val_metric`, or else of detection at a false-alarm rate, or else of accuracy, or
else of likeness to the original's outputs.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from prunelab.data import ArrayPreprocessing
from prunelab.evaluation.fidelity import nearness
from prunelab.evaluation.figures import labelled_figures
from prunelab.evaluation.measurement import predictions
from prunelab.methods.candidate import Candidate
from prunelab.methods.problem import Problem
from prunelab.structure.edits.resizing import resizing_inputs

ONE_SIDED_95 = 1.645


def drop_with_margin(before: Tensor, after: Tensor) -> tuple[float, float]:
    """Return the drop in points and its margin, given which samples each model gets right.

    The margin is for a paired difference. Only the samples on which the two differ add to it, and one more is
    assumed, so that a small set on which they happen to agree does not pass for certainty.
    """
    lost, gained, count = int((before & ~after).sum()), int((after & ~before).sum()), len(before)
    deviation = math.sqrt(lost + gained + 1 - (lost - gained) ** 2 / count)
    return 100 * (lost - gained) / count, 100 * ONE_SIDED_95 * deviation / count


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
        if accuracy := 100 * labelled_figures(original, val, task).get("accuracy", 0):

            def loss_of_accuracy(trial: Candidate) -> tuple[float, float]:
                return accuracy - 100 * labelled_figures(shipped(trial), trial.data.val, task)["accuracy"], 0.0

            return cls("accuracy", accuracy, loss_of_accuracy)

        def unlikeness(trial: Candidate) -> tuple[float, float]:
            model, smaller = shipped(trial), resizing(trial)
            with resizing_inputs(model, smaller) if smaller else nullcontext():
                return 100 * min(1 - nearness(model, original, val, task).share_kept, 1), 0.0

        few = val.over(val.samples.limited(2, seed=0))
        return cls(next(iter(nearness(original, original, few, task).likeness), "fidelity"), 100.0, unlikeness)
