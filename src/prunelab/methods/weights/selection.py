"""The exact choice of the highest scores."""

import numpy as np
import torch
from torch import Tensor


def highest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return a mask of exactly the `count` highest scores, and the lowest of those. Of ties, the earlier ones stay."""
    if scores.is_cpu:
        # NumPy's partition is several times faster than torch's selections.
        values = scores.numpy()
        threshold = np.partition(values, len(values) - count)[len(values) - count]
        kept = values >= threshold
        if (surplus := np.count_nonzero(kept) - count) > 0:
            kept[np.flatnonzero(values == threshold)[-surplus:]] = False
        return torch.from_numpy(kept), torch.as_tensor(threshold)
    return highest_on_device(scores, count)


def highest_on_device(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Compute `highest` with no shape that depends on a value, so that the host never waits for the device."""
    threshold = scores.topk(count, sorted=False).values.min()
    above, tied = scores > threshold, scores == threshold
    return above | (tied & (tied.cumsum(0) <= count - above.sum())), threshold
