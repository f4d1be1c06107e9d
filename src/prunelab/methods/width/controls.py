"""Controls for the width methods: units dropped at random, and the pruned shape trained from scratch.

The second is from Broggi et al. 2025. It trains on the whole training split: they describe a smaller set, but give
no size.
"""

import numpy as np

from prunelab.methods import Candidate, Problem, fine_tune, register
from prunelab.methods.width.narrowing import APPLIES_TO, BUDGETS, Narrowing, OneShotOptions, WidthOptions
from prunelab.structure.modules.building import reinitialise
from prunelab.structure.modules.tensors import protected_modules


@register("random", applies_to=APPLIES_TO, budgets=BUDGETS, options=OneShotOptions, any_task=True)
def random_units(problem: Problem, options: OneShotOptions) -> Candidate:
    """Drop units at random, the same share of each layer. A control."""
    narrowing = Narrowing(problem, options)
    scores = np.random.RandomState(problem.seed).rand(narrowing.map.unit_count)
    return fine_tune(problem, narrowing.cut_lowest(scores))


@register(
    "recreation", applies_to=APPLIES_TO, budgets=BUDGETS, options=WidthOptions, must_train=True, from_scratch=True
)
def recreation(problem: Problem, options: WidthOptions) -> Candidate:
    """Build the target shape with fresh weights, and train it from scratch. A control."""
    cut = Narrowing(problem, options).cut_lowest()
    reinitialise(cut.model, protected_modules(cut.model, problem.protect))
    return fine_tune(problem, cut, keep_zeros=False)
