"""Dynamic Network Surgery (Guo et al. 2016, arXiv:1608.04493).

Each layer's threshold is t = mean|w| + c·std|w|. A weight is cut at 0.9 t and spliced back above 1.1 t, and goes
on learning while it is cut. Here c is solved for the budget at each update of the masks, and the surgery ends
with an exact cut, early enough for the last steps to retrain it.
"""

from random import Random

import torch
from pydantic import Field
from torch import Tensor

from prunelab.methods import Candidate, Problem, register
from prunelab.methods.weights.selection import highest
from prunelab.methods.weights.sparsifying import APPLIES_TO, RetrainingOptions, target_of, train_with
from prunelab.training import Hook

CUT_BELOW, SPLICE_ABOVE = 0.9, 1.1


class SurgeryOptions(RetrainingOptions):
    gamma: float = Field(0.001, ge=0, description="Masks are updated with probability 1 / (1 + gamma x step).")
    settle: float = Field(0.2, ge=0, le=1, description="The share of the steps that follow the exact cut.")


@register("surgery", applies_to=APPLIES_TO, budgets=("weights",), options=SurgeryOptions)
def surgery(problem: Problem, options: SurgeryOptions) -> Candidate:
    """Cut small weights and splice back those that grow again, while training."""
    cut = problem.given.copy()
    operation = Surgery(problem, cut, options)
    train_with(problem, cut, [operation])
    if problem.trainer.diverged:
        operation = Surgery(problem, cut, options)
    if not operation.closed:
        operation.close()
    cut.details |= {"spliced": operation.spliced, "emptied": operation.target.report_emptied()}
    return cut


class Surgery(Hook):
    remembered = ("_kept", "_held", "_moments", "closed", "spliced")

    def __init__(self, problem: Problem, cut: Candidate, options: SurgeryOptions) -> None:
        self.target = target_of(problem, cut)
        random = Random(problem.seed)
        self._first = options.first_cut(problem)
        self._last = max(self._first, round((1 - options.settle) * problem.trainer.remaining))
        chances = {step: 1 / (1 + options.gamma * (step - self._first)) for step in range(self._first, self._last)}
        self._updates = {step for step, probability in chances.items() if random.random() < probability}
        self._moments: tuple[Tensor, Tensor] | None = None
        self._eligible = self._kept = self.target.weights.eligible()
        self._held = torch.zeros_like(self._kept, dtype=torch.float32)
        self.closed, self.spliced = False, 0

    def before_step(self, step: int) -> None:
        if step >= self._last and not self.closed:
            self.close()
        elif step in self._updates:
            values = self._values()
            mean, deviation = self._layer_moments()
            _, c = highest(self._scores(values), self.target.count)
            self._apply(values, updated_mask(values.abs(), mean + c * deviation, self._kept) & self._eligible)

    def after_step(self, step: int) -> None:
        if step >= self._first:
            self._apply(self._values(), self._kept)

    def close(self) -> None:
        """Make the exact cut. Weights that are in use stay first, so that it disturbs the network least."""
        values = self._values()
        scores = self._scores(values).nan_to_num(0.0, neginf=-torch.inf)
        head_start = self._kept * 2 * scores[self._eligible].abs().max()
        kept, _ = highest(scores + head_start, self.target.count)
        self._apply(values, kept)
        self.closed = True

    def _values(self) -> Tensor:
        # The optimiser moved each cut weight from zero, so that is its step.
        return (self._held + self.target.weights.read()) * self._eligible

    def _apply(self, values: Tensor, kept: Tensor) -> None:
        if kept is not self._kept:
            self.spliced += int((kept > self._kept).sum())
        self._kept, self._held = kept, values * ~kept
        self.target.weights.write(values * kept)

    def _layer_moments(self) -> tuple[Tensor, Tensor]:
        """Return each layer's mean and deviation at the first cut. With later ones, a starved layer never regrows."""
        if self._moments is None:
            weights, magnitudes = self.target.weights, self._values().abs()
            self._moments = weights.by_layer(magnitudes, torch.mean), weights.deviations(magnitudes)
        return self._moments

    def _scores(self, values: Tensor) -> Tensor:
        """Return the c at which each weight sits exactly on its layer's threshold."""
        mean, deviation = self._layer_moments()
        return ((values.abs() - mean) / deviation).where(self._eligible, -torch.inf)


def updated_mask(magnitudes: Tensor, thresholds: Tensor, kept: Tensor) -> Tensor:
    return (kept & (magnitudes > CUT_BELOW * thresholds)) | (magnitudes > SPLICE_ABOVE * thresholds)
