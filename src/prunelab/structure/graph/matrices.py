"""Products of large matrices, which may have a first axis for groups."""

import math

from torch import Tensor

GRAM_BLOCK = 192


def gram_of(rows: Tensor) -> Tensor:
    """Return rowsᵀ rows, with each block below the diagonal copied from above it."""
    width = rows.shape[-1]
    gram, step = rows.new_empty(*rows.shape[:-2], width, width), max(GRAM_BLOCK, math.ceil(width / 10))
    for start in range(0, width, step):
        gram[..., start : start + step, start:] = part = product(rows[..., start : start + step].mT, rows[..., start:])
        gram[..., start:, start : start + step] = part.mT
    return gram


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right. A batch of one goes to the plain kernel, which takes strided matrices without a copy."""
    return (left[0] @ right[0])[None] if left.ndim == 3 and len(left) == 1 else left @ right
