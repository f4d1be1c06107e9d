"""ThiNet (Luo et al. 2017, arXiv:1707.06342).

From input to output, each group loses the channels whose summed contribution to the next layers is least, and
each kept channel's outgoing weights are scaled to make up for them. The ridge term pulls the scales towards 1
rather than 0, so a channel that the samples never activate keeps its weights.
"""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from prunelab.console import progress
from prunelab.methods import Candidate, Problem, fine_tune, register
from prunelab.methods.width.narrowing import APPLIES_TO, BUDGETS, Narrowing, OneShotOptions
from prunelab.methods.width.thinet.sweep import CalibrationSweep
from prunelab.structure.channels.refitting import ridge_fit


class ThiNetOptions(OneShotOptions):
    samples: int = Field(512, ge=2, description="Training samples, balanced over the classes, to choose on.")
    ridge: float = Field(1e-4, gt=0, description="λ in the fit of the scales, relative to the Gram matrix's diagonal.")


@register("thinet", applies_to=APPLIES_TO, budgets=BUDGETS, options=ThiNetOptions)
def thinet(problem: Problem, options: ThiNetOptions) -> Candidate:
    """Drop the channels that the next layer needs least, and rescale the rest."""
    narrowing = Narrowing(problem, options, thorough=True)
    sweep = CalibrationSweep(narrowing.map, problem.balanced_sample(options.samples))

    def choose() -> np.ndarray:
        sweep.restart()
        cut = narrowing.map.everything()
        counts = dict(zip(narrowing.map.groups, narrowing.counts(), strict=True))
        shrinking = [group for group in sweep.groups if counts[group] < len(group)]
        for group in progress(shrinking, "Choosing channels", len(shrinking)):
            grams = sweep.grams(group)
            total = sum(grams.values(), torch.zeros(len(group), len(group), dtype=torch.float64))
            kept = least_needed_removed(total, len(group) - counts[group])
            cut[group.units] = kept.numpy()
            for weight, gram in grams.items():
                sweep.scale(weight, group, scales(gram, kept, options.ridge))
        return cut

    return fine_tune(problem, narrowing.cut(choose, before=sweep.store))


def least_needed_removed(gram: Tensor, count: int) -> Tensor:
    """Grow the removed set R by the j with the least Gjj + 2 Σ_{t∈R} Gjt. True for the channels that stay."""
    kept = torch.ones(len(gram), dtype=torch.bool)
    growth = gram.diagonal().clone()
    for _ in range(count):
        channel = int(growth.where(kept, torch.inf).argmin())
        kept[channel] = False
        growth += 2 * gram[channel]
    return kept


def scales(gram: Tensor, kept: Tensor, ridge: float) -> Tensor:
    """Return s = 1 + (G_SS + λI)⁻¹ G_SR 1 for the kept channels S, and 0 for the removed ones R."""
    found = torch.zeros(len(gram), dtype=gram.dtype)
    found[kept] = 1 + ridge_fit(gram[kept][:, kept], gram[kept][:, ~kept].sum(1), ridge)
    return found
