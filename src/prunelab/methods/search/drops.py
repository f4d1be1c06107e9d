"""What a candidate has lost on validation data, by the first metric that applies."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeAlias

from torch import nn

from prunelab.data import ArrayPreprocessing, Feed
from prunelab.evaluation.fidelity import nearness
from prunelab.evaluation.figures import labelled_metrics
from prunelab.evaluation.measurement import class_logits
from prunelab.methods.problem import Candidate, Problem
from prunelab.methods.search.accuracy import counted_drop, estimated_drop
from prunelab.structure.edits.resizing import resizing_inputs
from prunelab.support.console import note
from prunelab.tasks.metrics import Metric, finite

# The validation samples that a judge reads, at a candidate's input size.
ValidationOf: TypeAlias = Callable[[Candidate], Feed]


@dataclass(frozen=True)
class Judge:
    """A metric on which the original scores `baseline` points. `drop_of` gives a candidate's (drop, margin)."""

    metric: str
    baseline: float
    drop_of: Callable[[Candidate], tuple[float, float]]


def judge_of(problem: Problem, most: int | None = None) -> Judge:
    """Return the first judge that applies. One that reads the validation samples itself takes at `most` so many."""

    def val_of(candidate: Candidate) -> Feed:
        val = candidate.data.val
        return val.over(val.samples.limited(most, problem.seed))

    return (
        _by_val_metric(problem)
        or _by_criterion(problem)
        or _by_classes(problem, val_of)
        or _by_labels(problem, val_of)
        or _by_likeness(problem, val_of)
    )


def _by_val_metric(problem: Problem) -> Judge | None:
    """Judge by the user's own function, in its own units."""
    metric = problem.val_metric
    if metric is None:
        return None
    baseline = metric(problem.original)

    def drop_of(candidate: Candidate) -> tuple[float, float]:
        return baseline - metric(candidate.shipped(problem.target), _smaller_input(candidate, problem)), 0.0

    return Judge("val_metric", baseline, drop_of)


def _by_criterion(problem: Problem) -> Judge | None:
    """Judge by the share of samples that pass the problem's criterion."""
    criterion = problem.criterion
    if criterion is None:
        return None
    before = criterion.passes(problem.original, problem.val)

    def drop_of(candidate: Candidate) -> tuple[float, float]:
        return counted_drop(before, criterion.passes(candidate.shipped(problem.target), candidate.data.val))

    return Judge(criterion.name, 100 * float(before.float().mean()), drop_of)


def _by_classes(problem: Problem, val_of: ValidationOf) -> Judge | None:
    """Judge by the share of samples that get their class."""
    if not problem.given.data.has_classes:
        return None
    val = val_of(problem.given)
    before, labels = class_logits(problem.original, val), val.samples.labels

    def drop_of(candidate: Candidate) -> tuple[float, float]:
        return estimated_drop(before, class_logits(candidate.shipped(problem.target), val_of(candidate)), labels)

    return Judge("accuracy", 100 * float((before.argmax(1) == labels).float().mean()), drop_of)


def _by_labels(problem: Problem, val_of: ValidationOf) -> Judge | None:
    """Judge by the first of the task's metrics that the labels give."""

    def deciding(model: nn.Module, val: Feed) -> dict[str, tuple[Metric, float]]:
        values = ((metric, finite(metric.value())) for metric in labelled_metrics(model, val, problem.task))
        return {each.name: (each, each.points(value)) for each, value in values if each.decides and value is not None}

    found = deciding(problem.original, val_of(problem.given))
    if not found:
        return None
    original, baseline = next(iter(found.values()))
    if baseline <= 0:
        # A collapsed model would lose nothing by them.
        note("The original fits these labels no better than a constant does, so its own outputs are the measure.")
        return None

    def drop_of(candidate: Candidate) -> tuple[float, float]:
        own = deciding(candidate.shipped(problem.target), val_of(candidate))
        if original.name not in own:
            return baseline, 0.0
        metric, points = own[original.name]
        return baseline - points, metric.margin(original)

    return Judge(original.name, baseline, drop_of)


def _by_likeness(problem: Problem, val_of: ValidationOf) -> Judge:
    """Judge by the task's first likeness to the original, or else by the outputs' largest relative error."""
    original, val, task = problem.original, val_of(problem.given), problem.task

    def drop_of(candidate: Candidate) -> tuple[float, float]:
        model = candidate.shipped(problem.target)
        smaller = _smaller_input(candidate, problem)
        with resizing_inputs(model, smaller, task.rescaled) if smaller else nullcontext():
            return 100 * min(1 - nearness(model, original, val, task).share_kept, 1), 0.0

    few = val.over(val.samples.limited(2, seed=0))
    names = nearness(original, original, few, task).likeness
    return Judge(next(iter(names), "fidelity"), 100.0, drop_of)


def _smaller_input(candidate: Candidate, problem: Problem) -> ArrayPreprocessing | None:
    own = candidate.data.val.preprocessing
    return own if isinstance(own, ArrayPreprocessing) and own != problem.val.preprocessing else None
