"""How much each channel of an output varies from one input to the next. Errors are measured against that."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Channels are measured on about so many of an output's values, and on at least so many inputs.
MOST_VALUES, FEWEST_INPUTS = 2**23, 8
# An axis holds channels if the deviations at two neighbouring places along it differ by this factor. Those of positions
# change gradually.
JUMP = 3.0
# A deviation under the first share of a channel's size is rounding. None is taken to be under the second.
ROUNDING, LEAST_OF_SIZE = 1e-6, 1e-4
# Channels in 0..1, such as probabilities, have one unit. None is taken to vary by less than this share of the
# liveliest, or the score of a class that never occurs would count as much as that of one that does.
LEAST_OF_LIVELIEST = 0.1
# More channels than this are taken to come first in a picture.
MOST_CHANNELS_LAST = 4


def channel_variances(output: Tensor, weights: Tensor) -> Tensor:
    """Return a positive variance for each channel, in a shape that broadcasts to the output's.

    Each entry varies about its own mean over the inputs, so a fixed offset such as a grid does not count. The positions
    of a channel are pooled by their `weights`, which are 0 for entries that do not count.
    """
    weights = torch.atleast_1d(weights).float()
    real = weights > 0
    values = torch.atleast_1d(output).detach().float().where(real, 0)
    counts = real.sum(0, keepdim=True)
    means = values.sum(0, keepdim=True) / counts.clamp(min=1)

    # For each entry, sums over the inputs. A mean takes up one input's worth of the weight.
    weight = weights.sum(0, keepdim=True)
    freedom = weight * (counts - 1).clamp(min=0) / counts.clamp(min=1)
    deviations = (weights * (values - means).square()).sum(0, keepdim=True)
    squares = (weights * values.square()).sum(0, keepdim=True)
    outside_unit = ((values < 0) | (values > 1)).sum(0, keepdim=True)

    def by_channel(axes: Sequence[int]) -> Tensor:
        others = [axis for axis in range(values.ndim) if axis not in axes]

        def pooled(sums: Tensor) -> Tensor:
            return sums.sum(others, keepdim=True)

        variance = pooled(deviations) / pooled(freedom).clamp(min=1e-30)
        square = pooled(squares) / pooled(weight).clamp(min=1e-30)
        return _floored(variance, square, in_unit=pooled(outside_unit) == 0)

    axes = [axis for axis in range(1, values.ndim) if _has_jump(by_channel([axis]))]
    return by_channel(axes or _usual_axes(values.shape))


def _floored(variance: Tensor, square: Tensor, in_unit: Tensor) -> Tensor:
    """Give the channels that hardly vary a variance against which an error still means something."""
    varies = variance > ROUNDING**2 * square
    liveliest = (variance * (in_unit & varies)).max()
    # A constant is measured against its own size.
    variance = variance.maximum(LEAST_OF_SIZE**2 * square).where(varies, square)
    variance = variance.maximum(LEAST_OF_LIVELIEST**2 * liveliest * in_unit)
    known = variance[variance > 0]
    return variance.where(variance > 0, known.median() if len(known) else 1.0)


def _has_jump(variances: Tensor) -> bool:
    return bool((variances.ravel().log().diff().abs() > 2 * math.log(JUMP)).any())


def _usual_axes(shape: torch.Size) -> list[int]:
    """Return the axis that the channels are likely on. None stands out, so a wrong choice changes little."""
    if len(shape) < 2:
        return []
    is_last = shape[-1] < shape[1] and (len(shape) == 3 or shape[-1] <= MOST_CHANNELS_LAST < shape[-2])
    return [len(shape) - 1 if is_last else 1]


def for_shape(variances: Tensor, shape: torch.Size) -> Tensor:
    """Return the variances for an output of another size. An axis whose length has changed is one of positions."""
    if variances.ndim != len(shape):
        return variances.mean()
    changed = [axis for axis, size in enumerate(variances.shape) if size not in (1, shape[axis])]
    return variances.mean(changed, keepdim=True) if changed else variances


class RelativeError:
    """The root mean square of an error, with each entry's in units of its channel's deviation.

    It takes one batch at a time. The first ones are held back, since the deviations are measured on them. An
    embedding's channels all have one unit, and some hardly vary, so without `by_channel` they share one variance.
    """

    def __init__(self, by_channel: bool = True) -> None:
        self._by_channel = by_channel
        self._waiting: list[tuple[Tensor, Tensor, Tensor]] = []
        self._variances: Tensor | None = None
        self._values = self._inputs = self._count = 0
        self._total = 0.0

    def add(self, found: Tensor, expected: Tensor, real: Tensor) -> None:
        """Count the entries at which `real` is True."""
        self._waiting.append(torch.atleast_1d(found.float(), expected.float(), real))
        self._values += real.numel()
        self._inputs += real.shape[:1].numel()
        if self._values >= MOST_VALUES and self._inputs >= FEWEST_INPUTS:
            self._flush()

    def value(self) -> float:
        self._flush()
        return math.sqrt(self._total / max(self._count, 1))

    def _flush(self) -> None:
        if self._variances is None:
            _, expected, real = zip(*self._waiting, strict=True)
            self._variances = channel_variances(_joined(expected), _joined(real))
            self._variances = self._variances if self._by_channel else self._variances.mean()
        for found, aim, counted in self._waiting:
            errors = (found - aim).square() / for_shape(self._variances, aim.shape)
            self._total += float(errors[counted].sum())
            self._count += int(counted.sum())
        self._waiting.clear()


def _joined(batches: Sequence[Tensor]) -> Tensor:
    """Concatenate batches of different sizes, padded with zeros. A batch of one may have been squeezed."""
    axes = max(batch.ndim for batch in batches)
    batches = [batch[(None,) * (axes - batch.ndim)] for batch in batches]
    largest = [max(sizes) for sizes in zip(*(batch.shape[1:] for batch in batches), strict=True)]
    padded = [batch.new_zeros(len(batch), *largest) for batch in batches]
    for whole, batch in zip(padded, batches, strict=True):
        whole[tuple(map(slice, batch.shape))] = batch
    return torch.cat(padded)
