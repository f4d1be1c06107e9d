"""Iterative magnitude pruning (Han et al. 2015, arXiv:1506.02626).

A layer's threshold is q times the deviation that its weights had before the first cut. Ranking all weights by
|w| over that deviation solves for the q that meets the budget.
"""

from torch import Tensor

from prunelab.methods import Candidate, Problem, register
from prunelab.methods.weights.sparsifying import APPLIES_TO, IterativePruning, RoundsOptions


class HanPruning(IterativePruning):
    remembered = (*IterativePruning.remembered, "_deviations")
    _deviations: Tensor | None = None

    def scores(self) -> Tensor:
        values = self.weights.read()
        if self._deviations is None:
            self._deviations = self.weights.deviations(values)
        return values.abs() / self._deviations


@register("han", applies_to=APPLIES_TO, budgets=("weights",), options=RoundsOptions, any_task=True)
def han(problem: Problem, options: RoundsOptions) -> Candidate:
    """Cut each layer at a multiple of its standard deviation, in rounds with retraining."""
    return HanPruning(problem, options, options.rounds).run()
