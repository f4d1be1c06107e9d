"""A control for width methods (Broggi et al. 2025): the pruned shape, trained from scratch."""

from prunelab.methods import Candidate, Problem, fine_tune, register
from prunelab.methods.width.narrowing import APPLIES_TO, BUDGETS, Narrowing, WidthOptions
from prunelab.models.initialisation import reinitialise
from prunelab.structure.modules.protection import protected_modules


@register(
    "recreation", applies_to=APPLIES_TO, budgets=BUDGETS, options=WidthOptions, must_train=True, from_scratch=True
)
def recreation(problem: Problem, options: WidthOptions) -> Candidate:
    """Build the target shape with fresh weights, and train it from scratch. A control."""
    cut = Narrowing(problem, options).cut_lowest()
    reinitialise(cut.model, protected_modules(cut.model, problem.protect))
    return fine_tune(problem, cut, keep_zeros=False)
