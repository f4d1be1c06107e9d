"""A chain of Linear layers in int8, as the constants of C that has no float operation, and its twin in PyTorch."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunelab.data.tables.scaling import compressed
from prunelab.structure.graph.plain_chain import ACROSS_UNITS, Activation, Layer, PlainChain
from prunelab.targets.c.layouts import quantised

# The C's integer arithmetic, in PyTorch. Each function has a namesake there, with the same result.
#
# A vector is whole numbers with one `unit`: they stand for value x 2^unit. Before each layer they are shifted to as
# many bits as its sums allow, so no range has to be calibrated, and none can be exceeded.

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


# Slopes, and a softmax's logarithms, have so many bits after the point.
FRACTION = 12
LOG_2 = round(np.log(2) * 2**FRACTION)
# The exponential from −16 to 0, and the logarithm from 1 to 2, with 14 bits after the point.
EXP, LOG = (
    np.rint(2**14 * function(np.linspace(*ends, INTERVALS + 1))).astype(np.int16)
    for function, ends in ((np.exp, (-16, 0)), (np.log, (1, 2)))
)
# A curve's slopes are read so far out, and its table is the one that errs least at these inputs.
FAR, TRIED = 2.0**20, torch.linspace(-11, 11, 2001).double().sinh()


@dataclass(frozen=True)
class IntegerActivation:
    """An activation in fixed point. A "curve" is a line with one of two `slopes`, plus a `table` over ±2^`reach`."""

    kind: str
    slopes: tuple[int, int] = (0, 0)
    table: np.ndarray | None = None
    table_unit: int = 0
    reach: int = 0

    @classmethod
    def of(cls, activation: Activation) -> "IntegerActivation":
        if activation.name in ("relu", *ACROSS_UNITS):
            return cls(activation.name)
        far = activation(FAR * torch.tensor([-2.0, -1, 1, 2]).double())
        below, above = (float(far[1] - far[0]) / FAR, float(far[3] - far[2]) / FAR)
        slopes = round(below * 2**FRACTION), round(above * 2**FRACTION)

        def rest(x: Tensor) -> Tensor:
            return activation(x) - x * torch.where(x < 0, torch.tensor(below).double(), torch.tensor(above).double())

        def table(reach: int) -> tuple[Tensor, Tensor]:
            places = 2.0**reach * torch.linspace(-1, 1, INTERVALS + 1).double()
            return places, rest(places)

        reach = min(range(-4, 16), key=lambda each: np.abs(np.interp(TRIED, *table(each)) - rest(TRIED).numpy()).max())
        values = table(reach)[1]
        if values.abs().max() < 1e-6:
            return cls("curve", slopes)
        return cls("curve", slopes, *in_one_unit(values, 2**15 - 1, np.int16), reach)

    def __call__(self, y: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
        if self.kind == "relu":
            return y.clamp(min=0), unit
        if self.kind == "curve":
            return self._curve(y, unit)
        y = shifted(y - y.amax(1, keepdim=True), -FRACTION - unit)
        total = (looked_up(EXP, y + 65535) >> BETWEEN).sum(1, keepdim=True)
        length = bit_length(total)
        y = y - (looked_up(LOG, shifted(total, length - 17) - 65536) >> 11) - (length - 15) * LOG_2
        if self.kind == "log_softmax":
            return y, torch.full_like(unit, -FRACTION)
        return looked_up(EXP, y + 65535), torch.full_like(unit, -14 - BETWEEN)

    def _curve(self, y: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
        slope = torch.where(y < 0, *self.slopes)
        line, line_unit = slope.sign() * high(y, slope.abs()), unit + 16 - FRACTION
        if self.table is None:
            return line, line_unit
        own = self.table_unit - BETWEEN
        new = line_unit.clamp(min=own) if any(self.slopes) else torch.full_like(unit, own)
        rest = looked_up(self.table, shifted(y, self.reach - 15 - unit) + 32768)
        return shifted(line, new - line_unit) + shifted(rest, new - own), new


# A scaled input has so many bits after the point.
INPUT_FRACTION = 12
# A bias has 16 bits, and may grow by so many beside the sums. A score has as many bits as a float.
BIAS_ROOM, SCORE_BITS = 14, 24


@dataclass(frozen=True)
class IntegerLayer:
    """A Linear layer in fixed point. Its inputs are shifted to `bits` bits, at which no sum overflows."""

    weight: Tensor
    bits: int
    scale: np.ndarray
    scale_unit: int
    bias: np.ndarray
    bias_unit: int
    activations: tuple[IntegerActivation, ...]

    @classmethod
    def of(cls, layer: Layer) -> "IntegerLayer":
        weight, scale = quantised(layer.weight)
        bits = 29 - max(int(weight.long().abs().sum(1).max()).bit_length(), 5)
        scales = in_one_unit(scale * weight.any(1), 2**16 - 1, np.uint16)
        activations = tuple(map(IntegerActivation.of, layer.activations))
        return cls(weight, bits, *scales, *in_one_unit(layer.bias, 2**15 - 1, np.int16), activations)

    def __call__(self, x: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
        x, unit = normalised(x, unit, self.bits)
        # These sums are exact in doubles, which multiply much faster than whole numbers do.
        sums, sum_unit = (x.double() @ self.weight.double().T).long(), unit + self.scale_unit + 16
        unit = sum_unit.clamp(min=self.bias_unit - BIAS_ROOM)
        scale, bias = (torch.from_numpy(each.astype(np.int64)) for each in (self.scale, self.bias))
        y = shifted(high(sums, scale), unit - sum_unit) + shifted(bias, unit - self.bias_unit)
        for activation in self.activations:
            y, unit = activation(y, unit)
        return y, unit


@dataclass(frozen=True)
class IntegerChain:
    """The twin of the int8 C. From an export's inputs, of which it reads `places`, it gives the very same scores.

    `scaling` has numbers for each of those, if the inputs are scaled. An input is taken in its `unit`, less its `mean`,
    times its `gain`, and moved up by the bits that a large mean has left it `short` of. `low` and `high` are the
    results for infinities. If the inputs are `compared`, that has each comparison's input and its whole threshold.
    """

    places: Tensor
    scaling: dict[str, Tensor]
    layers: tuple[IntegerLayer, ...]
    compared: dict[str, Tensor]

    @classmethod
    def of(
        cls, chain: PlainChain, places: Tensor, numbers: dict[str, np.ndarray], compared: dict[str, Tensor]
    ) -> "IntegerChain":
        """Convert a float chain, and the float `numbers` of its inputs' scaling, to fixed point."""
        given, scaling = {name: torch.from_numpy(each).double() for name, each in numbers.items()}, {}
        if given:
            fraction, exponent = torch.frexp(given["gain"].abs())
            wanted = -INPUT_FRACTION - exponent.long()
            unit = wanted.maximum(torch.frexp(given["mean"])[1].long() - 28)
            scaling = {"unit": unit, "mean": (given["mean"] * 2.0 ** -unit.double()).round().long()}
            scaling |= {"gain": (fraction * 2**16).round().long().clamp(max=2**16 - 1), "short": unit - wanted}
        if "knee" in given:
            scaling["knee"] = given["knee"].long()
            given |= {end: compressed(given[end], 2 ** (given["knee"] - 127)) for end in ("low", "high")}
        for end in given.keys() & {"low", "high"}:
            scaled = (given[end] - given["mean"]) * given["gain"] * 2**INPUT_FRACTION
            scaling[end] = scaled.round().clamp(-MOST, MOST).long()
        return cls(places, dict(sorted(scaling.items())), tuple(map(IntegerLayer.of, chain.layers)), compared)

    def __call__(self, inputs: Tensor) -> Tensor:
        y, unit = self._scaled_inputs(inputs.detach().flatten(1)[:, self.places].float())
        if self.compared:
            halves = shifted(y, -1 - unit)[:, self.compared["inputs"]]
            y, unit = (halves > 2 * self.compared["thresholds"]).long(), torch.zeros_like(unit)
        for layer in self.layers:
            y, unit = layer(y, unit)
        y, unit = normalised(y, unit, SCORE_BITS)
        return (y * 2.0 ** unit.double()).float()

    def _scaled_inputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scaling = self.scaling
        if not scaling:
            unit = exponents(x).amax(1, keepdim=True)
            return from_float(x, unit), unit
        taken = from_float(x, scaling["unit"], scaling.get("knee"))
        y = shifted(high(taken - scaling["mean"], scaling["gain"]), -scaling["short"])
        if "low" in scaling:
            y = torch.where(x.isinf(), torch.where(x < 0, scaling["low"], scaling["high"]), y).masked_fill(x.isnan(), 0)
        return y, torch.full((len(x), 1), -INPUT_FRACTION)
