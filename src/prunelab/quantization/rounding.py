"""Rounding: the range of an activation, and weights whose errors cancel."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from prunelab.artifact.quantization import ActivationScale, WeightScales
from prunelab.quantization.calls import Call
from prunelab.structure.graph.linear_ops import LinearOp

LEVELS = 255
VALUES_PER_BATCH, MOST_VALUES = 2**14, 2**17
BINS = 1024
# The shares of the seen range that are tried, for each end.
SHARES = torch.linspace(1, 0.15, 18)
# Rounding errors cancel between positions, and clipping errors, which all have one sign, do not.
CLIPPING_WEIGHT = 4.0
# A tensor of few values is likely to exceed the range that was seen, so it gets some room.
FEW_VALUES, ROOM = 2**16, 1.15

# With a scale that is found at run time, an output depends a little on the rest of its batch. So that must leave at
# most this share of a fixed scale's error.
DYNAMIC_SHARE = 0.8

# GPTQ rounds so many columns between its large updates.
BLOCK = 64
LEAST_DAMPING = 0.01


@dataclass
class ValueSample:
    """A tensor's least and greatest value, and a sample of its values with the squared gradient at each."""

    low: float = 0.0
    high: float = 0.0
    count: int = 0
    values: list[Tensor] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    # Σ (gradient x error)² if each input has the scale of its own range. It is None where that is no choice.
    dynamic_error: float | None = None

    def observe(self, x: Tensor, gradient: Tensor, batches: int) -> None:
        """Add one batch, of `batches` in all."""
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        flat, slopes = (each.permute(order).reshape(-1) for each in (x, gradient))
        low, high = flat.aminmax()
        self.low, self.high, self.count = min(self.low, float(low)), max(self.high, float(high)), self.count + len(flat)
        wanted = max(VALUES_PER_BATCH, MOST_VALUES // batches)
        places = torch.randint(len(flat), (wanted,)) if len(flat) > wanted else torch.arange(len(flat))
        self.values.append(flat[places].float().cpu())
        self.weights.append(slopes[places].float().square().cpu() * (len(flat) / len(places)))

    def observe_ranges(self, x: Tensor, gradient: Tensor, real: Tensor) -> None:
        """Add one batch to `dynamic_error`. `real` is 0 at padding, whose values a runtime's range spans too."""
        low, high = x.flatten(1).aminmax(dim=1)
        steps = (high.clamp(min=0) - low.clamp(max=0)) / LEVELS
        slopes = (gradient * real * (x != 0)).flatten(1).float().square().sum(1)
        self.dynamic_error = (self.dynamic_error or 0.0) + float(steps.float().square() @ slopes) / 12

    def whole_range(self) -> ActivationScale:
        """Return the scale that clips nothing that was seen, and has some room."""
        scale = float(torch.tensor(max(ROOM * (self.high - self.low) / LEVELS, 1e-6)))
        return ActivationScale(scale=scale, zero_point=round(-ROOM * self.low / scale))

    def best_scale(self, bound: float | None = None) -> tuple[ActivationScale, float]:
        """Return the scale with the least error, and Σ (gradient x error)² at it. No range exceeds `bound`."""
        if self.high - self.low < 1e-20:
            return ActivationScale(scale=1e-6, zero_point=0), 0.0
        values, weights = torch.cat(self.values), torch.cat(self.weights)
        # Zero is stored exactly. And a value that the gradients happened to miss still counts.
        weights = (0.9 * weights + 0.1 * weights.mean()) * (values != 0)
        width = (self.high - self.low) / BINS
        mass = torch.zeros(BINS).index_add_(0, ((values - self.low) / width).long().clamp_(0, BINS - 1), weights)
        centres = self.low + width * (torch.arange(BINS) + 0.5)
        lows, highs = self.low * SHARES, self.high * SHARES
        below = (lows[:, None] - centres).clamp(min=0).square() @ mass
        above = (centres - highs[:, None]).clamp(min=0).square() @ mass
        rounding = mass.sum() * ((highs - lows[:, None]) / LEVELS).square() / 12
        errors = rounding + CLIPPING_WEIGHT * (below[:, None] + above)  # (lows, highs)
        low, high = divmod(int(errors.argmin()), len(SHARES))
        room = ROOM if self.count < FEW_VALUES else 1.0
        least, most = room * float(lows[low]), min(room * float(highs[high]), bound or torch.inf)
        scale = float(torch.tensor((most - least) / LEVELS))
        zero_point, error = round(-least / scale), float(errors.min())
        if self.dynamic_error is not None and self.dynamic_error < DYNAMIC_SHARE * error:
            return ActivationScale(scale=scale, zero_point=zero_point, dynamic=True), self.dynamic_error
        return ActivationScale(scale=scale, zero_point=zero_point), error


# Rounding weights so that their errors cancel (GPTQ: Frantar et al. 2023, arXiv:2210.17323).
#
# The columns are rounded one by one. Each error is made up for, as far as the inputs' correlations allow, by the
# columns that are still to come.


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


def rounded_table(table: Tensor) -> tuple[Tensor, Tensor]:
    """Return an embedding table in int8, and the scale of each row, as (rows, 1)."""
    scales = scales_of(table.float(), 127)
    return nearest(table, scales, 127).to(torch.int8), scales[:, None]


def compensated(matrix: Tensor, scales: Tensor, covariance: Tensor, rows: float, largest: int) -> Tensor:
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
