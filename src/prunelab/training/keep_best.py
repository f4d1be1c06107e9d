"""Ending a phase with its best weights on validation data, which need not be its last."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from sklearn.metrics import f1_score
from torch import Tensor, nn

from prunelab.console import note, warn
from prunelab.data import Feed
from prunelab.structure.running import infer
from prunelab.training.hooks import Hook
from prunelab.training.losses import softened_divergence

# A short phase is judged on a sample, half as large as what it trains on.
FEWEST_SAMPLES, MOST_SAMPLES = 512, 5000
NOTABLE_FALL = 0.1


class Verdict(NamedTuple):
    """A higher `score` is better. `accuracy` is by the labels, or else by the teacher's answers."""

    score: float
    accuracy: float


@dataclass(frozen=True)
class Validation:
    """Judges a model by its divergence from `teacher`, or without one by the labels.

    Rows of tables and captures are judged by macro-F1, since their rare classes are the ones that matter.
    """

    feed: Feed
    teacher: nn.Module | None = None

    def sized_for(self, trained_samples: int) -> "Validation":
        count = min(MOST_SAMPLES, max(FEWEST_SAMPLES, trained_samples // 2))
        return Validation(self.feed.over(self.feed.samples.limited(count, seed=0)), self.teacher)

    def __call__(self, model: nn.Module) -> Verdict:
        logits = self._logits(model)
        if not logits.isfinite().all():
            return Verdict(-math.inf, 0.0)
        labels = self.feed.samples.labels if self.teacher is None else self._taught.argmax(1)
        accuracy = float((logits.argmax(1) == labels).float().mean())
        if self.teacher is not None:
            return Verdict(-float(softened_divergence(logits, self._taught)), accuracy)
        if self.feed.preprocessing.kind == "array":
            return Verdict(accuracy, accuracy)
        return Verdict(float(f1_score(labels, logits.argmax(1), labels=labels.unique(), average="macro")), accuracy)

    @cached_property
    def _taught(self) -> Tensor:
        assert self.teacher is not None
        return self._logits(self.teacher)

    def _logits(self, model: nn.Module) -> Tensor:
        # A Dataset's random transforms are the same each time, and leave training's random numbers alone.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return torch.cat([infer(model, x).reshape(len(x), -1).float().cpu() for x, _ in self.feed.batches()])


class KeepBest(Hook):
    """Judges the model at the start, after each epoch and at the end. Of equals, the later wins.

    Unless it `restores`, it only warns of a fall from start to end.
    """

    remembered = ("_verdicts", "_weights", "_done")

    def __init__(self, model: nn.Module, judge: Callable[[nn.Module], Verdict], steps: int, restores: bool) -> None:
        self._model, self._judge, self._steps, self._restores = model, judge, steps, restores
        # By the number of steps done. They are plain tuples, for the checkpoint.
        self._verdicts: dict[int, tuple[float, float]] = {}
        self._weights: dict[str, Tensor] = {}
        self._done = 0

    def before_step(self, step: int) -> None:
        if step == 0:
            self._consider()

    def after_step(self, step: int) -> None:
        self._done = step + 1
        if self._done == self._steps:
            self._consider()

    def after_epoch(self, epoch: int) -> None:
        if self._restores and self._done < self._steps:
            self._consider()

    def finish(self) -> None:
        best = self._best if self._restores else 0
        before, last = self._verdicts[best][1], self._verdicts[self._done][1]
        figures = f"{before:.1%} on validation data, against {last:.1%} at the end"
        if not self._restores:
            if before - last > NOTABLE_FALL:
                warn(f"Training made the model worse: it started with {figures}. Try a lower --lr.")
        elif best < self._done:
            self._model.load_state_dict(self._weights)
            if best:
                note(f"The weights of step {best:,} of {self._done:,} were the best, and are kept: {figures}.")
            else:
                say = warn if before - last > NOTABLE_FALL else note
                say(f"The steps did not help, and are undone: {figures}. Try a lower --lr, or --no-keep-best.")

    @property
    def _best(self) -> int:
        return max(self._verdicts, key=lambda done: (self._verdicts[done][0], done))

    def _consider(self) -> None:
        score, accuracy = self._judge(self._model)
        self._verdicts[self._done] = score, accuracy
        if self._restores and self._best == self._done:
            self._weights = {key: value.clone() for key, value in self._model.state_dict().items()}
