"""What a model has lost on validation data.

The points are those of the user's `val_metric`, or else of detection at a false-alarm rate, or else of accuracy, or
else of likeness to the original's outputs.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from torch import Tensor, nn

from prunelab.data import ArrayPreprocessing
from prunelab.evaluation.fidelity import nearness
from prunelab.evaluation.figures import labelled_figures
from prunelab.evaluation.measurement import predictions
from prunelab.methods.job import Job
from prunelab.structure.edits.resizing import resizing_inputs

ONE_SIDED_95 = 1.645


def drop_with_margin(before: Tensor, after: Tensor) -> tuple[float, float]:
    """In points, from which samples each model gets right.

    The margin is for a paired difference. Only the samples on which the two differ add to it, and one more is
    assumed, so that a small set on which they happen to agree does not pass for certainty.
    """
    lost, gained, count = int((before & ~after).sum()), int((after & ~before).sum()), len(before)
    deviation = math.sqrt(lost + gained + 1 - (lost - gained) ** 2 / count)
    return 100 * (lost - gained) / count, 100 * ONE_SIDED_95 * deviation / count


@dataclass(frozen=True)
class Drops:
    """`what` is measured, and the original has `start` of it. `of` gives a finished job's drop, and its margin."""

    what: str
    start: float
    of: Callable[[Job], tuple[float, float]]

    @classmethod
    def below(cls, job: Job) -> "Drops":
        original, val, task = job.original, job.val, job.task

        def resizing(trial: Job) -> ArrayPreprocessing | None:
            own = trial.val.preprocessing
            return own if isinstance(own, ArrayPreprocessing) and own != val.preprocessing else None

        if metric := job.val_metric:
            start = metric(original)
            return cls("val_metric", start, lambda trial: (start - metric(_as_shipped(trial), resizing(trial)), 0.0))
        if job.is_judged_by_detection:
            caught = job.detected(original)
            return cls(
                "detection_rate",
                100 * float(caught.float().mean()),
                lambda trial: drop_with_margin(caught, trial.detected(_as_shipped(trial))),
            )
        if job.has_classes:
            before = predictions(original, val) == (labels := val.samples.labels)
            return cls(
                "accuracy",
                100 * float(before.float().mean()),
                lambda trial: drop_with_margin(before, predictions(_as_shipped(trial), trial.val) == labels),
            )
        if accuracy := 100 * labelled_figures(original, val, task).get("accuracy", 0):
            return cls(
                "accuracy",
                accuracy,
                lambda trial: (accuracy - 100 * labelled_figures(_as_shipped(trial), trial.val, task)["accuracy"], 0.0),
            )

        def unlikeness(trial: Job) -> tuple[float, float]:
            model, smaller = _as_shipped(trial), resizing(trial)
            with resizing_inputs(model, smaller) if smaller else nullcontext():
                return 100 * min(1 - nearness(model, original, val, task).share_kept, 1), 0.0

        few = val.over(val.samples.limited(2, seed=0))
        return cls(next(iter(nearness(original, original, few, task).likeness), "fidelity"), 100.0, unlikeness)


def _as_shipped(trial: Job) -> nn.Module:
    if trial.quantization is None:
        return trial.model
    return trial.target.shipped(trial.deployed_result(trial.model, trial.quantization))
