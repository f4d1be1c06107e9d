"""Rounding weights so that their errors cancel (GPTQ: Frantar et al. 2023, arXiv:2210.17323).

The columns are rounded one by one. Each error is made up for, as far as the inputs' correlations allow, by the
columns that are still to come.
"""

import torch
from torch import Tensor

from prunelab.artifact.quantization import WeightScales
from prunelab.quantization.calls import Call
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


def weight_scales(op: Call, integer: bool, fully_integer: bool) -> WeightScales:
    """Return the scales that span a layer's weights.

    In a fully integer model a Linear layer has one for all its outputs. TFLite Micro's builds from before late 2024,
    and some vendors' kernels, give wrong results with more, and no error.
    """
    largest = largest_weight(op, integer)
    scales, per_tensor = scales_of(op.matrix, largest), fully_integer and op.weight.ndim == 2
    if per_tensor:
        scales = (scales * op.shared_gain).max().clamp(min=1e-30).expand(op.width)
    return WeightScales(integer=integer, largest=largest, scales=tuple(scales.tolist()), per_tensor=per_tensor)


def steps_of(op: Call, scales: WeightScales) -> Tensor:
    """Return each output's step in the layer's weight as the model holds it, with no norm folded in."""
    steps = torch.tensor(scales.scales, device=op.weight.device)
    return steps / op.shared_gain if scales.per_tensor else steps


def nearest(matrix: Tensor, scales: Tensor, largest: int) -> Tensor:
    """Round each weight to the nearest whole number of steps, held as a float."""
    return (matrix / scales[..., None]).round().clamp(-largest, largest)


def compensated(matrix: Tensor, scales: Tensor, covariance: Tensor, rows: int, largest: int) -> Tensor:
    """Round a (groups, outputs, columns) matrix by GPTQ, to whole numbers of the (groups, outputs) `scales`.

    `covariance`, of shape (groups, columns, columns), is that of so many `rows` of inputs. Zeros stay zero, and a
    weight that is the largest number stays so, so that the scales can be found again from the result.
    """
    columns = matrix.shape[2]
    steps = matrix / scales[..., None]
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
