"""Percentile Pruning: class-blind pruning during training, in which cut weights can come back.

After "Effects of Pruning while Training Using Percentile Pruning: A Proposed Magnitude-based Pruning Method".
`update_pruned` and the cubic schedule (Zhu and Gupta 2017) are additions, and off by default.
"""

from contextlib import suppress

from prunelab.methods import Candidate, Problem, register
from prunelab.methods.weights.pruner import NonFiniteError, PercentileOptions, PercentilePruner
from prunelab.methods.weights.sparsifying import APPLIES_TO, target_of, train_with
from prunelab.training import Hook


@register("percentile", applies_to=APPLIES_TO, budgets=("weights",), options=PercentileOptions)
def percentile(problem: Problem, options: PercentileOptions) -> Candidate:
    """Prune the smallest weights again and again while training; no fine-tuning is needed afterwards."""
    cut = problem.given.copy()

    def new_pruner() -> PrunerHook:
        keep, steps = problem.budget.tightest_on_weights.text, problem.trainer.allowed
        return PrunerHook(cut.model, keep=keep, total_steps=steps, protect=problem.protect, **options.model_dump())

    pruner = new_pruner()
    train_with(problem, cut, [pruner])
    if problem.trainer.diverged:
        pruner = new_pruner()
    pruner.finish()
    cut.details |= {"events": pruner.events, "emptied": target_of(problem, cut).weights.emptied()}
    return cut


class PrunerHook(PercentilePruner, Hook):
    def after_step(self, step: int) -> None:
        self.step()

    def after_epoch(self, epoch: int) -> None:
        # The trainer reports this itself, as a collapse.
        with suppress(NonFiniteError):
            self.epoch_end()
