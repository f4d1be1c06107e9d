"""Group magnitude pruning (Li et al. 2017, arXiv:1608.08710; over coupled groups as in Fang et al. 2023)."""

import numpy as np

from prunelab.methods import Candidate, Problem, fine_tune, register
from prunelab.methods.width.narrowing import APPLIES_TO, BUDGETS, Narrowing, OneShotOptions
from prunelab.structure.channels.groups import ChannelMap


@register("magnitude", applies_to=APPLIES_TO, budgets=BUDGETS, options=OneShotOptions, any_task=True)
def magnitude(problem: Problem, options: OneShotOptions) -> Candidate:
    """Drop the channels whose weights have the smallest L2 norm, relative to the others in their group."""
    narrowing = Narrowing(problem, options)
    return fine_tune(problem, narrowing.cut_lowest(relative_norms(narrowing.map), across_groups=True))


def relative_norms(channel_map: ChannelMap) -> np.ndarray:
    """Return, for each unit, the norm of all parameters that go with it, over the mean of those norms in its group."""
    deps = channel_map.deps
    parameters = dict(deps.graph.model.named_parameters(remove_duplicate=False))
    squares = np.zeros(channel_map.unit_count)
    cuttable = np.zeros(channel_map.unit_count, bool)
    for group in channel_map.groups:
        cuttable[group.units] = True
    for name in deps.tensors:
        if name in parameters:
            squared = parameters[name].detach().float().square()
            for axis, ids in deps.tensors[name].items():
                if cuttable[channel_map.unit_of[ids]].any():
                    sums = squared[None].sum([other for other in range(squared.ndim + 1) if other != axis + 1])
                    np.add.at(squares, channel_map.unit_of[ids], sums.cpu().numpy())
    norms = np.sqrt(squares)
    for group in channel_map.groups:
        norms[group.units] /= norms[group.units].mean() or 1.0
    return norms
