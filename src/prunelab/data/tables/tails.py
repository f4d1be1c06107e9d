"""Logarithmic scaling for columns with heavy tails.

A value stays as it is up to its column's knee, a power of two. Beyond that, each doubling adds one knee, along a
straight line. That is how a float's own bits grow, so C needs one comparison and no logarithm for it.

>>> compressed(torch.tensor([0.5, 4, 8, 12, 16, -1024]), torch.tensor(4.0)).tolist()
[0.5, 4.0, 8.0, 10.0, 12.0, -36.0]
"""

import math

import numpy as np
import torch
from torch import Tensor

# The exponents that a knee may have, and one that no value reaches.
LOWEST_KNEE, HIGHEST_KNEE, NO_KNEE = -40, 100, 127
# A tail is heavy if it reaches so many times the median size of the values that are not zero.
HEAVY = 16
# This share of those values lies below the knee, at most.
BELOW_KNEE = 0.05


def knee_of(values: np.ndarray) -> int | None:
    """Return the exponent of the knee for a column's finite values, or None if its tail is not heavy."""
    sizes = np.abs(values[values != 0])
    if not len(sizes) or sizes.max() < HEAVY * np.median(sizes):
        return None
    return min(max(math.floor(math.log2(np.quantile(sizes, BELOW_KNEE))), LOWEST_KNEE), HIGHEST_KNEE)


def compressed(values: Tensor, knees: Tensor) -> Tensor:
    sizes = torch.maximum(values.abs(), knees)
    # A logarithm that is rounded across a whole number does no harm: the two lines meet there.
    octaves = (sizes.log2().floor()).clamp(max=NO_KNEE)
    beyond = knees * (octaves - knees.log2().round() + sizes / 2**octaves)
    return torch.where(values.abs() > knees, torch.where(values < 0, -beyond, beyond), values)


def expanded(values: Tensor, knees: Tensor) -> Tensor:
    """Invert `compressed`."""
    steps = (values.abs() / knees).clamp(min=1)
    octaves = steps.floor() - 1
    return torch.where(steps > 1, values.sign() * knees * (steps - octaves) * 2**octaves, values)
