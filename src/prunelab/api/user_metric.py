"""The user's own measure of a model: `metric` and `val_metric`."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
from torch import nn

from prunelab.api.subject import Subject
from prunelab.data import ArrayPreprocessing
from prunelab.methods.problem import BoundMetric
from prunelab.structure.edits.resizing import resizing_inputs
from prunelab.structure.modules.running import clone, device_of
from prunelab.structure.modules.scores import detach_class_scores
from prunelab.support import distributed
from prunelab.support.errors import PrunelabError, explained
from prunelab.targets.shipped import Shipped

Metric: TypeAlias = Callable[[nn.Module], Any]


def bound_metric(metric: Metric | None, subject: Subject, name: str) -> BoundMetric | None:
    """Wrap the user's metric, so that it gets a copy in eval mode on their model's device, or the int8 export."""
    if metric is None:
        return None
    if not callable(metric):
        raise PrunelabError(f"{name}= is a function from a model to a number, not {metric!r}.")

    def measured(model: nn.Module, resizing: ArrayPreprocessing | None = None) -> float:
        given = model.as_raw() if isinstance(model, Shipped) else clone(model).to(device_of(subject.given))
        detach_class_scores(given)
        with (
            resizing_inputs(given, resizing, subject.task.rescaled) if resizing else nullcontext(),
            torch.no_grad(),
            torch.random.fork_rng([]),
            explained(f"{name} failed", "It takes a model, and returns a number."),
        ):
            value = float(metric(given.eval()))
        # Every rank calls it, since it may exchange values with the others itself, and all decide by one result.
        return distributed.from_rank_zero(-math.inf if math.isnan(value) else value)

    return measured
