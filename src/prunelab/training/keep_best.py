"""Ending a phase with its best weights on validation data, which need not be its last."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from sklearn.metrics import f1_score
from torch import Tensor, nn

from prunelab.data import Feed
from prunelab.data.batch import Batch
from prunelab.structure.modules.outputs import Outputs
from prunelab.structure.modules.running import infer, outputs_of
from prunelab.support import distributed
from prunelab.support.console import note, warn
from prunelab.tasks import Classify, Task
from prunelab.tasks.metrics import Tally
from prunelab.training.losses import Hook

# A short phase is judged on a sample, half as large as what it trains on.
FEWEST_SAMPLES, MOST_SAMPLES = 512, 5000
NOTABLE_FALL = 0.1
# The teacher's outputs are kept for as many batches as fit in this.
MOST_KEPT_BYTES = 2**28


class Score(NamedTuple):
    """A `score`, where higher is better, and the `accuracy` by the labels or the teacher; NaN without classes."""

    score: float
    accuracy: float


@dataclass(frozen=True)
class Validation:
    """A judge of models: by their divergence from `teacher`, or without one by the labels.

    Rows of tables and captures are judged by macro-F1, since their rare classes are the ones that matter.
    """

    feed: Feed
    teacher: nn.Module | None = None
    task: Task = field(default_factory=Classify)
    _teacher_outputs: list[Outputs] = field(default_factory=list)
    # The teacher's outputs for rows of the store, where it takes other inputs than the feed's.
    stored: Callable[[Tensor], Outputs] | None = field(default=None, kw_only=True)
    # At least this share of a phase's steps lies between two validations.
    spacing: float = field(default=0.0, kw_only=True)
    # Earlier weights are kept only if their score beats the last ones' by more than this.
    margin: float = field(default=0.0, kw_only=True)
    # What runs in the model's place, on its weights: the model with int8's rounding.
    run_as: nn.Module | None = field(default=None, kw_only=True)

    def sized_for(self, trained_samples: int) -> "Validation":
        count = min(MOST_SAMPLES, max(FEWEST_SAMPLES, trained_samples // 2))
        return self if len(self.feed) <= count else self.limited(count, seed=0)

    def limited(self, count: int, seed: int) -> "Validation":
        return replace(self, feed=self.feed.over(self.feed.samples.limited(count, seed)), _teacher_outputs=[])

    def __call__(self, model: nn.Module) -> Score:
        return distributed.on_rank_zero(lambda: self._verdict(self.run_as or model))

    def _verdict(self, model: nn.Module) -> Score:
        # A Dataset's random transforms are the same each time, and leave training's random numbers alone.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return self._by_labels(model) if self.teacher is None else self._by_teacher(model, self.teacher)

    def _by_labels(self, model: nn.Module) -> Score:
        found = [(infer(model, x).reshape(len(x), -1).float().cpu(), y.cpu()) for x, y in self.feed.batches()]
        logits, labels = map(torch.cat, zip(*found, strict=True))
        if not logits.amax(1).isfinite().all():
            return Score(-math.inf, 0.0)
        accuracy = float((logits.argmax(1) == labels).float().mean())
        if self.feed.preprocessing.kind not in ("packets", "table"):
            return Score(accuracy, accuracy)
        return Score(float(f1_score(labels, logits.argmax(1), labels=labels.unique(), average="macro")), accuracy)

    def _by_teacher(self, model: nn.Module, teacher: nn.Module) -> Score:
        totals, kept_bytes = torch.zeros(2, dtype=torch.float64), 0
        parts = self.feed.parts()
        for number, (inputs, _) in enumerate(self.feed.stream(parts)):
            if number < len(self._teacher_outputs):
                target = self._teacher_outputs[number]
            else:
                rows = self.feed.samples.rows[parts[number]]
                target = self.stored(rows) if self.stored else outputs_of(teacher, inputs)
            kept_bytes += sum(each.nbytes for each in target.values())
            if number == len(self._teacher_outputs) and kept_bytes <= MOST_KEPT_BYTES:
                self._teacher_outputs.append(target)
            compared = outputs_of(model, inputs), target, Batch.of(inputs)
            likeness = Tally(self.task, of_likeness=True, only="agreement")
            likeness.add(*compared)
            agreement = likeness.figures().get("agreement")
            divergence = float(self.task.divergence(*compared))
            totals += len(inputs) * torch.tensor([divergence, math.nan if agreement is None else agreement])
        divergence, accuracy = (totals / len(self.feed)).tolist()
        return Score(-divergence, accuracy) if math.isfinite(divergence) else Score(-math.inf, 0.0)


class KeepBest(Hook):
    """A hook that validates at the start, after each epoch and at the end, and keeps the best; of equals, the later.

    Unless it `restores`, it only warns of a fall from start to end.
    """

    remembered = ("_verdicts", "_weights", "_done")

    def __init__(
        self, model: nn.Module, judge: Callable[[nn.Module], Score], steps: int, restores: bool, spacing: float = 0.0
    ) -> None:
        self._model, self._judge, self._steps, self._restores = model, judge, steps, restores
        self._steps_between = spacing * steps
        # By the number of steps done. They are plain tuples, for the checkpoint.
        self._verdicts: dict[int, tuple[float, float]] = {}
        self._weights: dict[str, Tensor] = {}
        self._done = 0

    def before_step(self, step: int) -> None:
        if step == 0:
            self._validate()

    def after_step(self, step: int) -> None:
        self._done = step + 1
        if self._done == self._steps:
            self._validate()

    def after_epoch(self, epoch: int) -> None:
        is_due = self._done - max(self._verdicts) >= self._steps_between
        if self._restores and is_due and self._done < self._steps:
            self._validate()

    def finish(self, advises: bool = True, margin: float = 0.0) -> None:
        # A phase that the clock has stopped never came to its last step.
        if self._done not in self._verdicts:
            self._validate()
        best = self._best if self._restores else 0
        before, last = self._verdicts[best][1], self._verdicts[self._done][1]
        figures = f"{before:.1%} on validation data, against {last:.1%} at the end"
        if math.isnan(before):
            least, final = (-self._verdicts[done][0] for done in (best, self._done))
            figures = f"a divergence of {least:.3g} on validation data, against {final:.3g} at the end"
        if not self._restores:
            if before - last > NOTABLE_FALL:
                warn(f"Training made the model worse: it started with {figures}. Try a lower rate in `--lr`.")
        elif self._verdicts[best][0] > self._verdicts[self._done][0] + margin:
            self._model.load_state_dict(self._weights)
            if best:
                note(f"The weights of step {best:,} of {self._done:,} were the best, and are kept: {figures}.")
            elif not advises:
                note(f"Training did not help, and is undone: {figures}.")
            else:
                say = warn if before - last > NOTABLE_FALL else note
                say(f"The steps did not help, and are undone: {figures}. Try a lower `--lr`, or `--no-keep-best`.")

    @property
    def _best(self) -> int:
        return max(self._verdicts, key=lambda done: (self._verdicts[done][0], done))

    def _validate(self) -> None:
        score, accuracy = self._judge(self._model)
        self._verdicts[self._done] = score, accuracy
        if self._restores and self._best == self._done:
            self._weights = {key: value.clone() for key, value in self._model.state_dict().items()}
