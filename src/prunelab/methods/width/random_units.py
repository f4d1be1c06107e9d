"""A control for width methods: drop the same share of each group, at random."""

import numpy as np

from prunelab.methods import Candidate, Problem, fine_tune, register
from prunelab.methods.width.narrowing import APPLIES_TO, BUDGETS, Narrowing, OneShotOptions


@register("random", applies_to=APPLIES_TO, budgets=BUDGETS, options=OneShotOptions, any_task=True)
def random_units(problem: Problem, options: OneShotOptions) -> Candidate:
    """Drop units at random, the same share of each layer. A control."""
    narrowing = Narrowing(problem, options)
    scores = np.random.RandomState(problem.seed).rand(narrowing.map.unit_count)
    return fine_tune(problem, narrowing.cut_lowest(scores))
