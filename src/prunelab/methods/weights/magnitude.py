"""Pruning weights by magnitude: class-blind in one shot, and in Han's rounds.

The first is from See et al. 2016, arXiv:1606.09274. In Han et al. 2015, arXiv:1506.02626, a layer's threshold is
q times the deviation that its weights had before the first cut. Ranking all weights by |w| over that deviation
solves for the q that meets the budget.
"""

from torch import Tensor

from prunelab.methods import Candidate, Problem, register
from prunelab.methods.weights.sparsifying import APPLIES_TO, IterativePruning, RetrainingOptions, RoundsOptions


@register("class-blind", applies_to=APPLIES_TO, budgets=("weights",), options=RetrainingOptions, any_task=True)
def class_blind(problem: Problem, options: RetrainingOptions) -> Candidate:
    """Cut once, at one threshold for all layers, and fine-tune under the mask."""
    return IterativePruning(problem, options).run()


@register("han", applies_to=APPLIES_TO, budgets=("weights",), options=RoundsOptions, any_task=True)
def han(problem: Problem, options: RoundsOptions) -> Candidate:
    """Cut each layer at a multiple of its standard deviation, in rounds with retraining."""
    return HanPruning(problem, options, options.rounds).run()


class HanPruning(IterativePruning):
    remembered = (*IterativePruning.remembered, "_deviations")
    _deviations: Tensor | None = None

    def scores(self) -> Tensor:
        values = self.weights.read()
        if self._deviations is None:
            self._deviations = self.weights.deviations(values)
        return values.abs() / self._deviations
