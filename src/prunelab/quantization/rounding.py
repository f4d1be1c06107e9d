"""Rounding weights so that their errors cancel (GPTQ: Frantar et al. 2023, arXiv:2210.17323).

The columns are rounded one by one. Each error is made up for, as far as the inputs' correlations allow, by the
columns that are still to come.
"""

import torch
from torch import Tensor

from prunelab.structure.graph.linear_ops import LinearOp

BLOCK = 64
LEAST_DAMPING = 0.01


def largest_weight(op: LinearOp, integer: bool) -> int:
    """Return the largest whole number that a layer's weights may be.

    Without VNNI, x86 adds two products of a byte and a weight in 16 bits, which 2 x 255 x 64 just fits. The depthwise
    kernels widen before they multiply.
    """
    return 64 if integer and not (op.groups == op.width > 1 and op.weight.shape[1] == 1) else 127


def scales_of(matrix: Tensor, largest: int) -> Tensor:
    """Return for each row the step at which its largest weight is `largest` steps."""
    return (matrix.abs().amax(-1) / largest).clamp(min=1e-30)


def nearest(matrix: Tensor, scales: Tensor, largest: int) -> Tensor:
    """Round each weight to the nearest whole number of steps, held as a float."""
    return (matrix / scales[..., None]).round().clamp(-largest, largest)


def compensated(matrix: Tensor, covariance: Tensor, rows: int, largest: int) -> Tensor:
    """Round a (groups, outputs, columns) matrix by GPTQ, to whole numbers of the steps that `scales_of` gives.

    `covariance`, of shape (groups, columns, columns), is that of so many `rows` of inputs. Zeros stay zero, and each
    output's largest weight stays the largest number, so that the scales can be found again from the result.
    """
    columns = matrix.shape[2]
    steps = matrix / scales_of(matrix, largest)[..., None]
    variances = covariance.diagonal(dim1=1, dim2=2)
    # The columns that vary most go first, while many others can still make up for them.
    order = variances.sum(0).argsort(descending=True, stable=True)
    # With few rows, any input seems to follow from the others.
    damping = (LEAST_DAMPING + 0.5 * columns / rows) * (variances + 0.1 * variances.mean(1, keepdim=True)) + 1e-30
    backwards = order.flip(0)
    damped = covariance[:, backwards][:, :, backwards]
    damped.diagonal(dim1=1, dim2=2).add_(damping[:, backwards])
    lower, failed = torch.linalg.cholesky_ex(damped)
    if failed.any():
        return steps.round()
    # With covariance = U Uᵀ for an upper triangular U, column j moves by Σ errorᵢ Uᵢⱼ / Uⱼⱼ over the i before it.
    upper = lower.flip(1, 2)
    feedback = upper / upper.diagonal(dim1=1, dim2=2)[:, None]
    exact = steps[:, :, order].mT.contiguous()  # (groups, columns, outputs)
    is_free = (exact != 0) & (exact.abs() < largest - 1e-3)
    errors = torch.zeros_like(exact)
    for start in range(0, columns, BLOCK):
        block = slice(start, start + BLOCK)
        moves = feedback[:, :start, block].mT @ errors[:, :start]
        for offset, column in enumerate(range(start, min(start + BLOCK, columns))):
            wanted = torch.addcmul(exact[:, column], moves[:, offset], is_free[:, column])
            errors[:, column] = error = exact[:, column] - wanted.round_().clamp_(-largest, largest)
            moves.addcmul_(feedback[:, column, block, None], error[:, None])
    return (exact - errors).round().mT[:, :, order.argsort()]
