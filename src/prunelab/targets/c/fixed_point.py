"""The integer arithmetic of an int8 chain's C, in PyTorch. Each function has a namesake there, with the same result.

A vector is whole numbers with one `unit`: they stand for value x 2^unit. Before each layer they are shifted to as many
bits as its sums allow, so no range has to be calibrated, and none can be exceeded.
"""

import math

import numpy as np
import torch
from torch import Tensor

# Two values of this size can be added or subtracted in 32 bits.
MOST = 2**29 - 1
# A table has so many intervals, between which it is interpolated with so many bits.
INTERVALS, BETWEEN = 128, 9


def shifted(values: Tensor, by: Tensor | int) -> Tensor:
    """Divide by 2^by and round down. What a left shift would take beyond MOST saturates there."""
    by = torch.as_tensor(by)
    return torch.where(by >= 0, values >> by.clamp(0, 31), (values << (-by).clamp(0, 30)).clamp(-MOST, MOST))


def high(values: Tensor, factor: Tensor | int) -> Tensor:
    """Multiply by factor / 65,536, and round down."""
    return values * factor >> 16


def bit_length(values: Tensor) -> Tensor:
    return torch.frexp(values.double())[1].long()


def normalised(values: Tensor, unit: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Shift each row so that its largest value has `bits` bits, and return the rows with their new units."""
    by = bit_length(values.abs().amax(1, keepdim=True)) - bits
    return shifted(values, by), unit + by


def looked_up(table: np.ndarray, places: Tensor) -> Tensor:
    """Interpolate a table at places from 0 to 65,535. The result's unit is `BETWEEN` bits finer than the table's."""
    entries, places = torch.from_numpy(table).long(), places.clamp(0, 2**16 - 1)
    index, part = places >> BETWEEN, places % 2**BETWEEN
    found: Tensor = entries[index] * (2**BETWEEN - part) + entries[index + 1] * part
    return found


def exponents(floats: Tensor) -> Tensor:
    """Return the unit of each float's 24-bit significand."""
    return (floats.contiguous().view(torch.int32).long() >> 23 & 255) - 150


def from_float(floats: Tensor, unit: Tensor, knee: Tensor | None = None) -> Tensor:
    """Convert floats to `unit`. Above the `knee`, a biased exponent, each octave adds as much as the knee's own."""
    bits, own = floats.contiguous().view(torch.int32).long(), exponents(floats)
    octaves = 0 if knee is None else (own + 150 - knee).clamp(min=0)
    size = shifted((bits & 0x7FFFFF | 0x800000) + octaves * 2**23, unit - own + octaves)
    return torch.where(bits < 0, -size, size)


def in_one_unit(values: Tensor, most: int, dtype: type) -> tuple[np.ndarray, int]:
    """Return the values as whole numbers of at most `most`, and the unit that they share."""
    unit = math.ceil(math.log2(max(float(values.abs().max()), 1e-38) / most))
    return (values.double() * 2.0**-unit).round().numpy().astype(dtype), unit
