"""Which plans to try, and what their measured losses say about the estimates.

A cut's loss is estimated as if it were the only one, and nothing after it were repaired. How wrong that is depends on
the model, and on the cut's traits: its kind, and how many layers follow it. So each place's estimate gets the factor
exp(traits · θ), and θ is fitted to the plans that were tried. The next to be tried is the one that could be best,
given how uncertain θ still is. This is Bayesian optimisation with a lower confidence bound.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from prunelab.methods.auto.cuts import Cut, Cuts

# Standard deviations, all of logarithms: of an error that all estimates share, of the error that goes with a trait,
# and of what the traits do not explain of a measured loss.
SHARED_ERROR, TRAIT_ERROR, NOISE = 10.0, 1.0, 0.1
# How many standard deviations a plan gets the benefit of.
OPTIMISM = 1.5
# Two plans are one if no more than this share of their estimated loss lies at other places.
ALIKE = 0.1
# A plan that loses less than this is as good as the original.
NO_LOSS = 1e-5


@dataclass(frozen=True)
class Proposal:
    """The `plan` that is best with these `factors` on the places' estimates.

    `losses` are the estimates for its places, without the factors. Its loss counts `slowness` times, and the
    `surcharge` is added.
    """

    plan: np.ndarray
    factors: np.ndarray
    losses: np.ndarray
    slowness: float = 1.0
    surcharge: float = 0.0

    def score(self, loss: float) -> float:
        return loss * self.slowness + self.surcharge


@dataclass(frozen=True)
class Tried:
    proposal: Proposal
    loss: float

    @property
    def score(self) -> float:
        return self.proposal.score(self.loss)


class _FailedCheckError(Exception):
    """A place of a plan failed its check, so the choices have changed."""


class Trials:
    """The trials of one model's plans. They run for the first budget that needs a cut, and serve any later one too.

    `loss_of` makes a cut roughly, and measures its loss on held-out inputs.
    """

    def __init__(self, cuts: Cuts, loss_of: Callable[[Cut], float], most: int) -> None:
        self._cuts, self._loss_of, self._most = cuts, loss_of, most
        self._factors: np.ndarray | None = None
        # An entry for each plan that was tried, for the result's details.
        self.record: list[dict[str, Any]] = []

    def factors(self, propose: Callable[[np.ndarray], Proposal]) -> np.ndarray:
        """Return the factors on the places' estimates that gave the best plan."""
        if self._most == 1:
            return np.ones(self._cuts.places)
        if self._factors is None:
            journal = self._cuts.analysis.problem.trainer.journal
            factors, self.record = journal.once("Trying plans", partial(self._run, propose), shared=True)
            self._factors = np.array(factors)
        return self._factors

    def _run(self, propose: Callable[[np.ndarray], Proposal]) -> tuple[list[float], list[dict[str, Any]]]:
        traits = self._cuts.traits()
        try:
            tried = try_plans(traits, propose, self._measure, self._most)
        except _FailedCheckError:
            return self._run(propose)
        if not tried:
            return [1.0] * len(traits), []
        best = min(tried, key=lambda each: each.score)
        record = [{"divergence": each.loss, "slowness": each.proposal.slowness, "kept": each is best} for each in tried]
        return best.proposal.factors.tolist(), record

    def _measure(self, plan: np.ndarray) -> float:
        cut = self._cuts.cut(plan)
        if cut is None:
            raise _FailedCheckError
        return self._loss_of(cut)


def try_plans(
    traits: np.ndarray, propose: Callable[[np.ndarray], Proposal], measure: Callable[[np.ndarray], float], most: int
) -> list[Tried]:
    """Try at most so many plans, the first as estimated. If the estimates leave no choice, none is tried.

    `traits` is (places, traits). `propose` takes a factor for each place, and `measure` a plan.
    """
    leanings = [sign * TRAIT_ERROR * trait for trait in traits.T for sign in (1, -1)]
    pool = _distinct([propose(np.exp(leaning)) for leaning in (np.zeros(len(traits)), *leanings)])
    if len(pool) == 1:
        return []
    tried: list[Tried] = []
    proposal = pool[0]
    while True:
        tried.append(Tried(proposal, measure(proposal.plan)))
        best = min(each.score for each in tried)
        if len(tried) == most or best < NO_LOSS:
            return tried
        corrections = Corrections(traits, tried)
        pool = _distinct([*pool, propose(corrections.factors)])
        untried = [each for each in pool if not any(each is done.proposal for done in tried)]
        hopeful = [each for each in untried if corrections.least_score(each) < best]
        if not hopeful:
            return tried
        proposal = min(hopeful, key=corrections.least_score)


def _distinct(proposals: list[Proposal]) -> list[Proposal]:
    """Keep each proposal whose losses lie elsewhere than those of the ones before it."""
    kept: list[Proposal] = []
    for proposal in proposals:
        own = proposal.losses
        if all(np.abs(own - each.losses).sum() > ALIKE * (own + each.losses).sum() for each in kept):
            kept.append(proposal)
    return kept


class Corrections:
    """The most probable θ after some trials, and its covariance by Laplace's approximation."""

    def __init__(self, traits: np.ndarray, tried: list[Tried]) -> None:
        self._traits = np.column_stack([np.ones(len(traits)), traits])
        priors = np.array([SHARED_ERROR, *[TRAIT_ERROR] * traits.shape[1]])
        # A plan whose outputs are not finite counts as far worse than any other.
        worst = 10 * max((each.loss for each in tried if np.isfinite(each.loss)), default=1.0)
        measured = np.log([min(each.loss, worst) for each in tried])

        def residuals(theta: np.ndarray) -> np.ndarray:
            expected = np.log([self._losses(each.proposal, theta).sum() for each in tried])
            return np.concatenate([(expected - measured) / NOISE, theta / priors])

        fit = least_squares(residuals, np.zeros(len(priors)))
        self._theta = fit.x
        self._covariance = np.linalg.inv(fit.jac.T @ fit.jac)

    @property
    def factors(self) -> np.ndarray:
        """What each place's estimate should be multiplied by."""
        factors: np.ndarray = np.exp(self._traits @ self._theta)
        return factors

    def least_score(self, proposal: Proposal) -> float:
        """Return the lowest score that the plan may plausibly have."""
        losses = self._losses(proposal, self._theta)
        # The gradient of the logarithm of their sum.
        gradient = losses @ self._traits / losses.sum()
        deviation = np.sqrt(gradient @ self._covariance @ gradient + NOISE**2)
        return proposal.score(float(losses.sum() * np.exp(-OPTIMISM * deviation)))

    def _losses(self, proposal: Proposal, theta: np.ndarray) -> np.ndarray:
        losses: np.ndarray = (proposal.losses + 1e-30) * np.exp(self._traits @ theta)
        return losses
