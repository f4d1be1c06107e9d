"""A chain of Linear layers with int8 weights, as the constants of C that has no float operation, and its twin."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunelab.data.tables.tails import compressed
from prunelab.structure.graph.plain_chain import Layer, PlainChain
from prunelab.targets.c.fixed_point import MOST, exponents, from_float, high, in_one_unit, normalised, shifted
from prunelab.targets.c.integer_activations import IntegerActivation
from prunelab.targets.c.layouts import quantised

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
    results for infinities.
    """

    places: Tensor
    scaling: dict[str, Tensor]
    layers: tuple[IntegerLayer, ...]

    @classmethod
    def of(cls, chain: PlainChain, places: Tensor, numbers: dict[str, np.ndarray]) -> "IntegerChain":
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
        return cls(places, dict(sorted(scaling.items())), tuple(map(IntegerLayer.of, chain.layers)))

    def __call__(self, inputs: Tensor) -> Tensor:
        y, unit = self._scaled_inputs(inputs.detach().flatten(1)[:, self.places].float())
        for layer in self.layers:
            y, unit = layer(y, unit)
        y, unit = normalised(y, unit, SCORE_BITS)
        return (y * 2.0 ** unit.double()).float()

    def _scaled_inputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not (scaling := self.scaling):
            return from_float(x, unit := exponents(x).amax(1, keepdim=True)), unit
        taken = from_float(x, scaling["unit"], scaling.get("knee"))
        y = shifted(high(taken - scaling["mean"], scaling["gain"]), -scaling["short"])
        if "low" in scaling:
            y = torch.where(x.isinf(), torch.where(x < 0, scaling["low"], scaling["high"]), y).masked_fill(x.isnan(), 0)
        return y, torch.full((len(x), 1), -INPUT_FRACTION)
