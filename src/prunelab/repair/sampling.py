"""Which output positions of an operation to learn from."""

import torch
from torch import Tensor

from prunelab.structure.graph.linear_ops import LinearOp

FEWEST_ROWS = 2**15
# A fit holds about this many tensors with a value for each row and output.
OUTPUT_COPIES = 6
MOST_ROW_VALUES = 3 * 2**25


def rows_wanted(op: LinearOp, per_column: int) -> int:
    held = max(op.columns * op.groups, OUTPUT_COPIES * op.width)
    # A group of a depthwise convolution has few columns, and needs few rows.
    return min(max(per_column * op.columns, FEWEST_ROWS // min(op.groups, 8)), MOST_ROW_VALUES // held)


def sampled(importance: Tensor, count: float, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    """Draw about `count` positions, the more important ones more often. Also return the chance that each had."""
    chance = (importance * count / importance.sum()).clamp(max=1) if count < len(importance) else importance.sign()
    positions = (torch.rand(len(chance), generator=generator).to(chance) < chance).nonzero()[:, 0]
    return positions, chance[positions]
