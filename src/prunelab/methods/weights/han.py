"""Iterative magnitude pruning (Han et al. 2015, arXiv:1506.02626).

A layer's threshold is q times the deviation that its weights had before the first cut. Ranking all weights by
|w| over that deviation solves for the q that meets the budget.
"""

from functools import cache

import torch
from torch import Tensor

from prunelab.methods.job import Job
from prunelab.methods.registry import register
from prunelab.methods.weights.sparsifying import APPLIES_TO, Rounds, RoundsOptions
from prunelab.methods.weights.target import WeightTarget


@register("han", applies_to=APPLIES_TO, budgets=("weights",), options=RoundsOptions)
def han(job: Job, options: RoundsOptions) -> None:
    """Cut each layer at a multiple of its standard deviation, in rounds with retraining."""

    @cache
    def deviations(target: WeightTarget) -> Tensor:
        layers = target.weights.read().split(target.weights.sizes)
        return torch.cat([layer.std(correction=0).clamp(min=1e-12).expand_as(layer) for layer in layers])

    Rounds(job, options.first_cut(job), options.rounds, lambda t: t.weights.read().abs() / deviations(t)).run()
