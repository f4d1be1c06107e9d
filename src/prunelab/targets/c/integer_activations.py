"""Activations in integers: a ReLU as it is, and any other from a table."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunelab.structure.graph.plain_chain import ACROSS_UNITS, Activation
from prunelab.targets.c.fixed_point import BETWEEN, INTERVALS, bit_length, high, in_one_unit, looked_up, shifted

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
        if (values := table(reach)[1]).abs().max() < 1e-6:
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
