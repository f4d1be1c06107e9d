"""A fresh, shallow network in the place of a plain MLP, for budgets at which little of the old one can survive.

A wider network learns first, while the inputs that it needs least, by |gradient x input|, are taken away bit by bit.
The small network then learns on those that are left.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from prunelab import distributed
from prunelab.data.batch import first_tensor
from prunelab.methods.auto.candidate import Candidate
from prunelab.methods.job import Job
from prunelab.methods.meters import Meters
from prunelab.search import Bracket, Outcome, halving, search
from prunelab.structure.edits.kinds import ReplaceModel, Selection
from prunelab.structure.modules.running import infer, logits_of
from prunelab.training import Hook, Loss, Turn

INPUTS_PER_UNIT = 2
SELECTOR_WIDTH = 64
SELECTING = 0.4
# The shares of the selector's steps at which inputs start and stop going, and in how many cuts.
FIRST_CUT, LAST_CUT, CUTS = 0.15, 0.85, 24
RATE = 1e-2
# A class with fewer samples counts as if it had this many.
RAREST = 10


@dataclass(frozen=True)
class Shape:
    inputs: int
    widths: tuple[int, ...]
    measured: dict[str, float] = field(default_factory=dict)

    def edit(self, kept: np.ndarray) -> ReplaceModel:
        return ReplaceModel(inputs=Selection.of(kept, []), widths=self.widths)


def largest_for_arrays(job: Job, meters: Meters, cuts_inputs: bool) -> Shape | None:
    return largest_shape(job, meters, (lambda width: INPUTS_PER_UNIT * width) if cuts_inputs else None)


def largest_shape(job: Job, meters: Meters, inputs: Callable[[int], int] | None, layers: int = 2) -> Shape | None:
    """Hidden layers of one width, which is found by bisection. At a width it reads `inputs` of them, or else all."""
    size, classes = first_tensor(job.example)[0].numel(), infer(job.original, job.example).shape[1]

    def shape(units: int) -> Shape:
        width = units * job.round_to
        return Shape(min(size, inputs(width)) if inputs else size, (*[width] * layers, classes))

    def attempt(units: float) -> Outcome[Shape]:
        tried = shape(int(units))
        # Spread out, so that the C export's list of their places is as long as it can get.
        kept = np.isin(np.arange(size), np.linspace(size - 1, 0, tried.inputs).round())
        measured = meters.within(tried.edit(kept).apply(job.original).eval())
        return Outcome(units, measured is not None, replace(tried, measured=measured or {}))

    too_wide = math.isqrt(job.budget.start.params) // job.round_to + 1
    return search(attempt, halving, Bracket[Shape](Outcome(0, True), Outcome(too_wide, False))).result


class Selector(Hook):
    """`probe` is a zero that is added to the inputs, so that a backward pass to it goes through them."""

    remembered = ("open", "_scores")

    def __init__(self, size: int, count: int, steps: int, device: torch.device) -> None:
        self.open, self._scores = torch.ones(size, device=device), torch.zeros(size, device=device)
        self._latest = torch.zeros(size, device=device)
        self.probe = nn.Parameter(torch.zeros((), device=device))
        places = np.linspace(0, 1, CUTS + 1)[1:]
        at = (steps * (FIRST_CUT + (LAST_CUT - FIRST_CUT) * places)).astype(int)
        self._counts = dict(
            zip(at.tolist(), np.round(size * (count / size) ** places).astype(int).tolist(), strict=True)
        )

    def masked(self, inputs: Tensor) -> Tensor:
        def score(gradient: Tensor) -> None:
            self._latest = (gradient * values).abs().sum(0)

        x = (values := inputs.flatten(1) * self.open) + self.probe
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


def fresh_network(job: Job, shape: Shape, steps: int) -> Candidate:
    size, trainer = first_tensor(job.example)[0].numel(), job.trainer
    own: dict[str, Any] = {"schedule": "onecycle", "weight_decay": 0.01, "clip": 1.0}
    recipe = job.recipe_with(own if "optimizer" in job.chosen_training else own | {"optimizer": "adamw", "lr": RATE})
    kept, selecting = np.ones(size, bool), int(SELECTING * steps) * (shape.inputs < size)
    if shape.inputs < size:
        wide = max(SELECTOR_WIDTH, shape.widths[0])
        network = Shape(size, (wide, wide, shape.widths[-1])).edit(kept).apply(job.original)
        selector = Selector(size, shape.inputs, selecting, job.example.device)
        turn = Turn(job.train, replace(recipe, lr=recipe.lr / 3), hooks=[selector], aids=[selector.probe], aid_rate=0)
        trainer.take_turns(
            network,
            selecting,
            _loss(job, shape.widths[-1], selector.masked),
            [turn],
            keep_zeros=False,
            label="Choosing inputs",
        )
        selector.keep(shape.inputs)
        kept = selector.open.bool().cpu().numpy()
    candidate = Candidate(job.original, {}, details={"fresh": True}, measured=dict(shape.measured), recipe=recipe)
    candidate.apply(shape.edit(kept))
    trainer.take_turns(
        candidate.model,
        steps - selecting,
        _loss(job, shape.widths[-1], lambda x: x),
        [Turn(job.train, recipe)],
        keep_zeros=False,
        label="A fresh network",
    )
    return candidate


def _loss(job: Job, classes: int, prepared: Callable[[Tensor], Tensor]) -> Loss:
    """On the labels, with rare classes weighted up. The original's scores added nothing to them, and took most of
    the time."""
    weights = job.train.samples.labels.bincount(minlength=classes).clamp(min=RAREST).rsqrt().to(job.example.device)
    return lambda model, inputs, labels: cross_entropy(logits_of(model(prepared(inputs))).float(), labels, weights)
