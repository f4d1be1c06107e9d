"""What the weight methods share: one training run, with cuts along the way, and its history."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from prunelab.evaluation.history import History
from prunelab.methods import Candidate, MethodOptions, Problem, fine_tune
from prunelab.methods.weights.selection import WeightTarget, highest
from prunelab.training import Hook

APPLIES_TO = "Linear and convolutional weights"
# The last cut comes this far through the steps that follow the first, so that it too is retrained.
LAST_CUT = 0.6


class RetrainingOptions(MethodOptions):
    dense: float = Field(0.3, ge=0, lt=1, description="For an untrained model: the share of the steps before any cut.")

    def first_cut(self, problem: Problem) -> int:
        return math.floor(self.dense * problem.trainer.remaining) if problem.untrained else 0


class RoundsOptions(RetrainingOptions):
    rounds: int = Field(5, ge=1, description="Rounds of cutting and retraining; each keeps the same share of the last.")


def target_of(problem: Problem, candidate: Candidate) -> WeightTarget:
    return WeightTarget(candidate.model, problem.budget.tightest_on_weights, problem.protect)


def train_with(problem: Problem, candidate: Candidate, hooks: Sequence[Hook]) -> None:
    """Spend all the steps under one schedule, so that a control can be given the same batches and rates."""
    history = History(candidate.model, problem.train, problem.val)
    hooks = [*hooks, history] if candidate.data.has_classes else hooks
    fine_tune(problem, candidate, hooks=hooks, keep_zeros=not problem.untrained)
    candidate.details["history"] = history.epochs


class IterativePruning(Hook):
    """A hook that cuts the weights of lowest `scores` in several rounds, for good, and keeps them at zero."""

    remembered: tuple[str, ...] = ("_plan", "_kept", "_masks", "_events")

    def __init__(self, problem: Problem, options: RetrainingOptions, rounds: int = 1) -> None:
        self._problem, self.candidate = problem, problem.given.copy()
        self._target = target_of(problem, self.candidate)
        self.weights = self._target.weights
        self._kept = self.weights.eligible()
        start = int(self._kept.sum())
        first = options.first_cut(problem)
        span = LAST_CUT * (problem.trainer.remaining - first)
        period = problem.trainer.settings.period
        if period:
            problem.trainer.expect(rounds + bool(first))
            first = period if first else 0
            span = period * (rounds - 1)
        steps = (first + int(span * i / max(rounds - 1, 1)) for i in range(rounds))
        counts = (round(start * (self._target.count / start) ** ((i + 1) / rounds)) for i in range(rounds))
        self._plan = list(zip(steps, counts, strict=True))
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

    def run(self) -> Candidate:
        train_with(self._problem, self.candidate, [self])
        self.before_step(self._problem.trainer.allowed)
        # Again, since a diverged run goes back to the weights that it started with.
        self.after_step(0)
        self.candidate.details |= {"events": self._events, "emptied": self._target.report_emptied()}
        return self.candidate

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
