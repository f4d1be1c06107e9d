"""A control for width methods: drop the same share of each group, at random."""

import numpy as np

from prunelab.methods.job import Job
from prunelab.methods.registry import register
from prunelab.methods.width.narrowing import APPLIES_TO, BUDGETS, Narrowing, OneShotOptions


@register("random", applies_to=APPLIES_TO, budgets=BUDGETS, options=OneShotOptions, any_task=True)
def random_units(job: Job, options: OneShotOptions) -> None:
    """Drop units at random, the same share of each layer. A control."""
    narrowing = Narrowing(job, options)
    scores = np.random.RandomState(job.seed).rand(narrowing.map.unit_count)
    narrowing.cut(lambda: narrowing.best(scores, narrowing.counts()))
    job.fine_tune()
