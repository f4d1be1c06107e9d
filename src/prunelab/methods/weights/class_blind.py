"""Class-blind pruning (See et al. 2016, arXiv:1606.09274)."""

from prunelab.methods import Candidate, Problem, register
from prunelab.methods.weights.sparsifying import APPLIES_TO, IterativePruning, RetrainingOptions


@register("class-blind", applies_to=APPLIES_TO, budgets=("weights",), options=RetrainingOptions, any_task=True)
def class_blind(problem: Problem, options: RetrainingOptions) -> Candidate:
    """Cut once, at one threshold for all layers, and fine-tune under the mask."""
    return IterativePruning(problem, options).run()
