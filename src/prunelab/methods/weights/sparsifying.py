"""What the weight methods share: one training run, with cuts along the way, and its history."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from prunelab.evaluation.history import History
from prunelab.methods.job import Job
from prunelab.methods.registry import Options
from prunelab.methods.weights.selection import highest
from prunelab.methods.weights.target import WeightTarget
from prunelab.training import Hook

APPLIES_TO = "Linear and convolutional weights"
# The last cut comes this far through the steps that follow the first, so that it too is retrained.
LAST_CUT = 0.6


class RetrainingOptions(Options):
    dense: float = Field(0.3, ge=0, lt=1, description="For an untrained model: the share of the steps before any cut.")

    def first_cut(self, job: Job) -> int:
        return math.floor(self.dense * job.trainer.remaining) if job.untrained else 0


class RoundsOptions(RetrainingOptions):
    rounds: int = Field(5, ge=1, description="Rounds of cutting and retraining; each keeps the same share of the last.")


def target_of(job: Job) -> WeightTarget:
    return WeightTarget(job.model, job.budget.tightest_on_weights, job.protect)


def train_with(job: Job, hooks: Sequence[Hook]) -> None:
    """All the steps under one schedule, so that a control can be given the same batches and rates."""
    history = History(job.model, job.train, job.val)
    job.fine_tune(hooks=[*hooks, *[history] * job.has_classes], keep_zeros=not job.untrained)
    job.details["history"] = history.epochs


class Rounds(Hook):
    """Cut the lowest `scores` in several rounds, for good, and hold the zeros in between."""

    remembered: tuple[str, ...] = ("_plan", "_kept", "_masks", "_events")

    def __init__(self, job: Job, first: int, rounds: int) -> None:
        self._job, self._target = job, target_of(job)
        self.weights = self._target.weights
        self._kept = self.weights.eligible()
        start, span = int(self._kept.sum()), LAST_CUT * (job.trainer.remaining - first)
        if period := job.trainer.recipe.period:
            job.trainer.expect(rounds + bool(first))
            first, span = period * bool(first), period * (rounds - 1)
        self._plan = [
            (
                first + int(span * i / max(rounds - 1, 1)),
                round(start * (self._target.count / start) ** ((i + 1) / rounds)),
            )
            for i in range(rounds)
        ]
        self._masks: list[Tensor] = []
        self._events: list[dict[str, Any]] = []

    def scores(self) -> Tensor:
        return self.weights.read().abs()

    def before_step(self, step: int) -> None:
        while self._plan and self._plan[0][0] <= step:
            self._cut(*self._plan.pop(0))

    def after_step(self, step: int) -> None:
        for weight, mask in zip(self.weights.tensors, self._masks, strict=False):
            weight.detach().mul_(mask)

    def run(self) -> None:
        train_with(self._job, [self])
        self.before_step(self._job.trainer.allowed)
        # Again, since a diverged run goes back to the weights that it started with.
        self.after_step(0)
        self._job.details |= {"events": self._events, "emptied": self._target.report_emptied()}

    def _cut(self, step: int, count: int) -> None:
        weights, before = self.weights, int(self._kept.sum())
        scores = self.scores().nan_to_num(0.0).where(self._kept, -torch.inf)
        self._kept, threshold = highest(scores, count)
        parts = self._kept.split(weights.sizes)
        self._masks = [part.view(w.shape).to(w.dtype) for part, w in zip(parts, weights.tensors, strict=True)]
        self.after_step(step)
        density = {name: float(part.float().mean()) for name, part in zip(weights.names, parts, strict=True)}
        event = {"step": step, "threshold": float(threshold), "kept": count, "cut": before - count, "recovered": 0}
        self._events.append(event | {"density": density})
