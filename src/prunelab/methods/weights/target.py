"""What a `weights=` budget asks of one model."""

import math
from collections.abc import Sequence

from torch import nn

from prunelab.console import warn
from prunelab.errors import OutOfReachError, listing
from prunelab.methods.budget import Limit
from prunelab.structure.modules.protection import protected_modules
from prunelab.structure.modules.weights import FlatWeights, count_nonzero_weights, count_weights, prunable_weights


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
        if emptied := self.weights.emptied():
            warn(f"No weight is left in {listing(emptied)}. Keep more weights, or spare such layers with `--protect`.")
        return emptied
