"""Training a fresh network for images and other arrays.

A wider network learns first, while the inputs that it needs least, by |gradient x input|, are taken away bit by bit.
The small network then learns on those that are left.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from prunelab.methods import Candidate, Problem
from prunelab.methods.fresh.network import RAREST, MlpShape, fresh_settings, input_size
from prunelab.structure.modules.running import logits_of
from prunelab.support import distributed
from prunelab.training import Hook, Loss, Turn

SELECTOR_WIDTH = 64
SELECTING = 0.4
# The shares of the selector's steps at which inputs start and stop going, and in how many cuts.
FIRST_CUT, LAST_CUT, CUTS = 0.15, 0.85, 24


class Selector(Hook):
    """A hook that scores and masks inputs. `probe` is a zero that is added to them, so that gradients reach them."""

    remembered = ("open", "_scores")

    def __init__(self, size: int, count: int, steps: int, device: torch.device) -> None:
        self.open, self._scores = torch.ones(size, device=device), torch.zeros(size, device=device)
        self._latest = torch.zeros(size, device=device)
        self.probe = nn.Parameter(torch.zeros((), device=device))
        places = np.linspace(0, 1, CUTS + 1)[1:]
        at = (steps * (FIRST_CUT + (LAST_CUT - FIRST_CUT) * places)).astype(int)
        counts = np.round(size * (count / size) ** places).astype(int)
        self._counts = dict(zip(at.tolist(), counts.tolist(), strict=True))

    def masked(self, inputs: Tensor) -> Tensor:
        def score(gradient: Tensor) -> None:
            self._latest = (gradient * values).abs().sum(0)

        values = inputs.flatten(1) * self.open
        x = values + self.probe
        x.register_hook(score)
        return x

    def after_step(self, step: int) -> None:
        distributed.average([self._latest], samples=1)
        self._scores += self._latest
        if step in self._counts:
            self.keep(self._counts[step])

    def keep(self, count: int) -> None:
        best = self._scores.nan_to_num().where(self.open > 0, -1).topk(count).indices
        self.open = torch.zeros_like(self.open).index_fill_(0, best, 1)
        self._scores *= 0.5


def fresh_for_arrays(problem: Problem, shape: MlpShape, steps: int) -> Candidate:
    size, classes, trainer = input_size(problem), shape.widths[-1], problem.trainer
    settings = fresh_settings(problem, "adamw", weight_decay=0.01)
    kept, selecting = np.ones(size, bool), int(SELECTING * steps) * (shape.inputs < size)
    if shape.inputs < size:
        width = max(SELECTOR_WIDTH, shape.widths[0])
        wide = MlpShape(size, (width, width, classes)).untrained(problem).model
        selector = Selector(size, shape.inputs, selecting, problem.example.device)
        slower = replace(settings, lr=settings.lr / 3)
        loss = _loss(problem, classes, selector.masked)
        turn = Turn(problem.train, slower, hooks=[selector], aux=[selector.probe], aux_rate=0)
        trainer.take_turns(wide, selecting, loss, [turn], keep_zeros=False, label="Choosing inputs")
        selector.keep(shape.inputs)
        kept = selector.open.bool().cpu().numpy()
    network = shape.untrained(problem, kept)
    loss, turn = _loss(problem, classes, lambda x: x), Turn(problem.train, settings)
    trainer.take_turns(network.model, steps - selecting, loss, [turn], keep_zeros=False, label="A fresh network")
    return replace(network, training=settings)


def _loss(problem: Problem, classes: int, prepared: Callable[[Tensor], Tensor]) -> Loss:
    """Return cross-entropy with rare classes weighted up. Distilling as well is much slower, and no better."""
    counts = problem.train.samples.labels.bincount(minlength=classes)
    weights = counts.clamp(min=RAREST).rsqrt().to(problem.example.device)
    return lambda model, inputs, labels: cross_entropy(logits_of(model(prepared(inputs))).float(), labels, weights)
