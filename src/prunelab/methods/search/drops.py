"""What a candidate has lost on validation data, by the first metric that applies."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from torch import Tensor, nn

from prunelab.data import ArrayPreprocessing, Feed
from prunelab.evaluation.fidelity import nearness
from prunelab.evaluation.figures import labelled_metrics
from prunelab.evaluation.measurement import predictions
from prunelab.methods.problem import Candidate, Problem
from prunelab.structure.edits.resizing import resizing_inputs
from prunelab.support.console import note
from prunelab.tasks.metrics import Metric, finite

ONE_SIDED_95 = 1.645


@dataclass(frozen=True)
class Judge:
    """A metric on which the original scores `baseline` points. `drop_of` gives a candidate's (drop, margin)."""

    metric: str
    baseline: float
    drop_of: Callable[[Candidate], tuple[float, float]]


def judge_of(problem: Problem) -> Judge:
    """Return the first judge that applies."""
    return _by_val_metric(problem) or _by_samples(problem) or _by_labels(problem) or _by_likeness(problem)


def drop_with_margin(before: Tensor, after: Tensor) -> tuple[float, float]:
    """Return the drop in points and its margin, given which samples each model gets right.

    The margin is for a paired difference. Only the samples on which the two differ add to it, and one more is
    assumed, so that a small set on which they happen to agree does not pass for certainty.
    """
    count = len(before)
    lost = int((before & ~after).sum())
    gained = int((after & ~before).sum())
    deviation = math.sqrt(lost + gained + 1 - (lost - gained) ** 2 / count)
    return 100 * (lost - gained) / count, 100 * ONE_SIDED_95 * deviation / count


def _by_val_metric(problem: Problem) -> Judge | None:
    """Judge by the user's own function, in its own units."""
    metric = problem.val_metric
    if metric is None:
        return None
    baseline = metric(problem.original)

    def drop_of(candidate: Candidate) -> tuple[float, float]:
        return baseline - metric(candidate.shipped(problem.target), _smaller_input(candidate, problem)), 0.0

    return Judge("val_metric", baseline, drop_of)


def _by_samples(problem: Problem) -> Judge | None:
    """Judge by the share of samples that pass the problem's criterion, or else that get their class."""
    criterion = problem.criterion
    if criterion is None and not problem.given.data.has_classes:
        return None

    def passes(model: nn.Module, val: Feed) -> Tensor:
        return criterion.passes(model, val) if criterion else predictions(model, val) == problem.val.samples.labels

    before = passes(problem.original, problem.val)

    def drop_of(candidate: Candidate) -> tuple[float, float]:
        return drop_with_margin(before, passes(candidate.shipped(problem.target), candidate.data.val))

    return Judge(criterion.name if criterion else "accuracy", 100 * float(before.float().mean()), drop_of)


def _by_labels(problem: Problem) -> Judge | None:
    """Judge by the first of the task's metrics that the labels give."""

    def deciding(model: nn.Module, val: Feed) -> dict[str, tuple[Metric, float]]:
        values = ((metric, finite(metric.value())) for metric in labelled_metrics(model, val, problem.task))
        return {each.name: (each, each.points(value)) for each, value in values if each.decides and value is not None}

    found = deciding(problem.original, problem.val)
    if not found:
        return None
    original, baseline = next(iter(found.values()))
    if baseline <= 0:
        # A collapsed model would lose nothing by them.
        note("The original fits these labels no better than a constant does, so its own outputs are the measure.")
        return None

    def drop_of(candidate: Candidate) -> tuple[float, float]:
        own = deciding(candidate.shipped(problem.target), candidate.data.val)
        if original.name not in own:
            return baseline, 0.0
        metric, points = own[original.name]
        return baseline - points, metric.margin(original)

    return Judge(original.name, baseline, drop_of)


def _by_likeness(problem: Problem) -> Judge:
    """Judge by the task's first likeness to the original, or else by the outputs' largest relative error."""
    original, val, task = problem.original, problem.val, problem.task

    def drop_of(candidate: Candidate) -> tuple[float, float]:
        model = candidate.shipped(problem.target)
        smaller = _smaller_input(candidate, problem)
        with resizing_inputs(model, smaller) if smaller else nullcontext():
            return 100 * min(1 - nearness(model, original, val, task).share_kept, 1), 0.0

    few = val.over(val.samples.limited(2, seed=0))
    names = nearness(original, original, few, task).likeness
    return Judge(next(iter(names), "fidelity"), 100.0, drop_of)


def _smaller_input(candidate: Candidate, problem: Problem) -> ArrayPreprocessing | None:
    own = candidate.data.val.preprocessing
    return own if isinstance(own, ArrayPreprocessing) and own != problem.val.preprocessing else None
