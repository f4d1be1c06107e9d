"""Short trials before a fine-tuning, which choose its rate and whether BatchNorm adapts."""

import math
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from prunelab.data import Feed
from prunelab.structure.modules.running import clone, infer
from prunelab.support import distributed
from prunelab.support.console import note
from prunelab.tasks.metrics import finite
from prunelab.training.batchnorm import FrozenStatistics, batch_norms
from prunelab.training.loop import Trainer
from prunelab.training.losses import Hook

# With their validation, so many trials of this share of the run's steps take under a third of its time.
MOST_TRIALS, SHARE = 4, 1 / 15
# A shorter trial has no time to warm up, and always prefers the lowest rate.
FEWEST_STEPS, MOST_STEPS = 25, 200
FEWEST_SAMPLES, MOST_SAMPLES = 50, 1000
# The ratio of neighbouring rates. A model bears about that much more when BatchNorm adapts, too.
RATIO = 3
# The best rate rises with a run's length, so a trial takes this share of the rate that it stands for.
TRIED_SHARE = 0.5
# Short trials favour caution. So a lower rate has to lower the loss by this share, and a higher one only at all.
LEAST_GAIN = 0.03


@dataclass(frozen=True)
class Choice:
    """A peak rate, and whether BatchNorm's statistics stay as they are stored."""

    lr: float
    frozen_statistics: bool

    def hooks(self, model: nn.Module) -> list[Hook]:
        return [FrozenStatistics(model)] if self.frozen_statistics else []

    def with_other_statistics(self) -> "Choice":
        return Choice(self.lr * RATIO if self.frozen_statistics else self.lr / RATIO, not self.frozen_statistics)


class Trials:
    """Trials from one model's weights, which they leave as they are, as they do the trainer's count of steps."""

    def __init__(self, model: nn.Module, trainer: Trainer, val: Feed) -> None:
        self._model, self._trainer = model, trainer
        self._steps = min(int(SHARE * trainer.allowed), MOST_STEPS)
        judged = min(self._steps * trainer.settings.batch_size // 2, MOST_SAMPLES)
        self._val = val.over(val.samples.limited(max(judged, FEWEST_SAMPLES), seed=0))
        self._losses: dict[Choice, float] = {}

    def best_near(self, guess: Choice) -> Choice:
        """Try the other statistics, then higher rates while they help, and else lower ones."""
        if self._steps < FEWEST_STEPS or len(self._val) < FEWEST_SAMPLES:
            return guess
        best, has_statistics = guess, bool(batch_norms(self._model))
        if has_statistics and self._beats(guess.with_other_statistics(), guess):
            best = guess.with_other_statistics()
        start = best
        for factor in (RATIO, 1 / RATIO):
            while len(self._losses) < MOST_TRIALS and self._beats(replace(best, lr=best.lr * factor), best):
                best = replace(best, lr=best.lr * factor)
            if best != start:
                break
        chosen = f"a rate of {best.lr:.2g} for {self._trainer.settings.optimizer}"
        if has_statistics:
            chosen += ", with BatchNorm's statistics " + ("frozen" if best.frozen_statistics else "adapting")
        note(f"{len(self._losses)} trials of {self._steps} steps chose {chosen}.")
        return best

    def records(self) -> list[dict[str, Any]]:
        """Return each trial's choice, steps and loss. The loss is None if the trial diverged."""
        return [asdict(each) | {"steps": self._steps, "val_loss": finite(loss)} for each, loss in self._losses.items()]

    def _beats(self, challenger: Choice, holder: Choice) -> bool:
        for choice in (holder, challenger):
            if choice not in self._losses:
                trial = partial(self._try, choice)
                self._losses[choice] = self._trainer.journal.once(f"Trial of {choice}", trial, shared=True)
        gain = LEAST_GAIN if challenger.lr < holder.lr else 0.0
        return self._losses[challenger] < (1 - gain) * self._losses[holder]

    def _try(self, choice: Choice) -> float:
        settings = replace(self._trainer.settings, lr=TRIED_SHARE * choice.lr, decay_steps=0)
        # This trainer has no journal, since the whole trial is one stage.
        trainer, model = Trainer(self._trainer.feed, settings, self._steps), clone(self._model)
        generators = distributed.generator_states()
        trainer.fit(model, self._steps, hooks=choice.hooks(model), label=f"Trying {choice.lr:.2g}")
        loss = math.inf if trainer.diverged else calibrated_loss(model, self._val)
        # Every trial sees the same batches, so that only the choice tells them apart.
        distributed.set_generator_states(generators)
        return loss


def calibrated_loss(model: nn.Module, feed: Feed) -> float:
    """Return the cross-entropy at the best temperature: steadier than accuracy, and as blind to mere confidence."""
    found = [(infer(model, inputs).flatten(1).float().cpu(), labels.cpu()) for inputs, labels in feed.batches()]
    logits, labels = map(torch.cat, zip(*found, strict=True))
    losses = torch.stack([cross_entropy(logits * scale, labels) for scale in torch.logspace(-1, 1, 41)])
    return float(losses.nan_to_num(math.inf, math.inf).min())
