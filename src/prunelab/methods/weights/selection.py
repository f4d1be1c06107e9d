"""What a `weights=` budget asks of one model, and the exact choice of the highest scores."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.methods.budget import Limit
from prunelab.structure.modules.tensors import (
    FlatWeights,
    count_nonzero_weights,
    count_weights,
    protected_modules,
    prunable_weights,
)
from prunelab.support.console import warn
from prunelab.support.errors import OutOfReachError, listing


class WeightTarget:
    """The prunable `weights`, and the `count` that may stay: the budget, less what protected layers have."""

    def __init__(self, model: nn.Module, limit: Limit, protect: Sequence[str]) -> None:
        free = prunable_weights(model, protected_modules(model, protect))
        if not free:
            raise OutOfReachError("The model has no Linear or convolutional weights to prune, or all are protected.")
        self.weights = FlatWeights(free)
        total = count_weights(model)
        fixed = count_nonzero_weights(model) - sum(int(weight.count_nonzero()) for weight in free.values())
        if limit.ceiling(total) <= fixed:
            percent = math.ceil(10**6 * (fixed + 1) / total) / 10**4
            raise OutOfReachError(
                f"The budget {limit.text} is out of reach. The smallest size is {fixed + 1:,} weights "
                f"(weights={percent:.4f}%){': protected layers count too' if fixed else ''}."
            )
        self.count = min(limit.ceiling(total) - fixed, int(self.weights.eligible().sum()))

    def report_emptied(self) -> list[str]:
        emptied = self.weights.emptied()
        if emptied:
            warn(f"No weight is left in {listing(emptied)}. Keep more weights, or spare such layers with `--protect`.")
        return emptied


def highest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return a mask of exactly the `count` highest scores, and the lowest of those. Of ties, the earlier ones stay."""
    if scores.is_cpu:
        # NumPy's partition is several times faster than torch's selections.
        values = scores.numpy()
        threshold = np.partition(values, len(values) - count)[len(values) - count]
        kept = values >= threshold
        surplus = np.count_nonzero(kept) - count
        if surplus > 0:
            kept[np.flatnonzero(values == threshold)[-surplus:]] = False
        return torch.from_numpy(kept), torch.as_tensor(threshold)
    return highest_on_device(scores, count)


def highest_on_device(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Compute `highest` with no shape that depends on a value, so that the host never waits for the device."""
    threshold = scores.topk(count, sorted=False).values.min()
    above, tied = scores > threshold, scores == threshold
    return above | (tied & (tied.cumsum(0) <= count - above.sum())), threshold
