"""What a plan costs a runtime beyond its FLOPs: padded channels, and the second layer of each split.

This is a formula, and not a timing, so that a budget of FLOPs or parameters gives the same model on every machine.
Its constants come from ONNX Runtime on an AVX-512 processor.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from prunelab.methods.auto.allocation import Allocator, Choices
from prunelab.methods.auto.analysis import FAST_MULTIPLE, Widths
from prunelab.methods.auto.cuts import Cuts
from prunelab.structure.graph.linear_ops import find_linear_ops

# In the time that one layer takes to write a value and the next to read it, a processor does so many FLOPs.
FLOPS_PER_VALUE = 54
# The same for calling a layer at all.
FLOPS_PER_LAYER = 5e4
# Whoever asks for half the FLOPs expects about half the time. So at this share of the FLOPs, overhead counts double.
EXPECTED_OVERHEAD = 0.25
# Where the loss is negligible, passing values on counts so many times, as a share of the FLOPs, against that loss.
WRITING_WEIGHT = 12


class Overhead:
    """The overhead of plans within the `ceilings`, and what it is worth in loss.

    A loss grows about as log²(1 / share), where that share of the FLOPs is left. So a plan that takes 1% longer could
    have kept 1% more FLOPs instead, and lost 2 / log(1 / share) percent less. It has to gain more than that.
    """

    def __init__(self, cuts: Cuts, ceilings: Mapping[str, float]) -> None:
        self._cuts, self._ceilings, self._costs = cuts, ceilings, cuts.analysis.costs
        self._negligible = cuts.analysis.problem.task.negligible
        ops = find_linear_ops(cuts.analysis.graph)
        self._widths = self._costs.widths_of(ops)
        self._full_inputs, self._full_outputs = self._widths(self._costs.whole())
        self._terms = self._costs.terms_of(ops)
        self._convolves = np.array([op.weight.ndim > 2 for op in ops], bool)
        self._is_grouped = np.array([op.groups > 1 for op in ops], bool)
        self._taps = np.array([math.prod(op.weight.shape[2:]) for op in ops])
        self._positions = np.array([op.positions for op in ops]) / len(cuts.analysis.problem.example)

    def charged(self, choices: Choices) -> Choices:
        """Return the choices with a surcharge for each plan's overhead."""
        if self._loses_next_to_nothing:
            return replace(choices, surcharge=lambda plans: 2 * self._charge(plans))
        loss = Allocator(choices, self._ceilings).loss(self._reference)
        return replace(choices, surcharge=lambda plans: loss * (self.slowness(plans) - 1))

    def of(self, plan: np.ndarray) -> tuple[float, float]:
        """Return how many times a plan's measured divergence counts, and what is then added to it."""
        return (1.0, float(self._charge(plan))) if self._loses_next_to_nothing else (float(self.slowness(plan)), 0.0)

    @cached_property
    def _loses_next_to_nothing(self) -> bool:
        # The losses are twice the divergence.
        divergence = Allocator(self._whole_vectors, self._ceilings).loss(self._reference) / 2
        return "flops" in self._ceilings and bool(divergence < self._negligible)

    def _charge(self, plans: np.ndarray) -> np.ndarray:
        """Return each plan's overhead as a divergence, where the faster plan is the better. Its writing counts too."""
        shares = self.slowness(plans) - 1 + WRITING_WEIGHT * self._writing(plans) / self._flops
        charge: np.ndarray = self._negligible * shares
        return charge

    def slowness(self, plans: np.ndarray) -> np.ndarray:
        """Return the factor by which each plan's loss counts, for its overhead."""
        share = self.in_flops(plans) / self._flops
        # Under a budget of parameters, nearly all the FLOPs may stay.
        kept = min(self._flops / max(self._costs.map.full_cost.flops, 1), 0.9)
        slowness: np.ndarray = 1 + share * (1 + share / EXPECTED_OVERHEAD) * 2 / math.log(1 / kept)
        return slowness

    def in_flops(self, plans: np.ndarray) -> np.ndarray:
        """Return the FLOPs that would take as long as each plan's overhead."""
        remainder = self._cuts.remainder(plans)
        # All these are (..., layers). A layer that is gone has no FLOPs.
        inputs, outputs = (widths.clip(min=1) for widths in self._widths(remainder))
        flops = self._costs.products(remainder)[..., self._terms]
        factored = remainder.factored[..., self._terms]

        input_padding = np.where(self._is_grouped, 1, _padding(inputs, self._full_inputs))
        padding = flops * (input_padding * _padding(outputs, self._full_outputs) - 1) * self._convolves

        ranks = factored / (1 / outputs + 1 / (self._taps * inputs))
        values = ranks * self._positions * remainder.positions[..., self._terms]
        splitting = (FLOPS_PER_VALUE * values + FLOPS_PER_LAYER) * (factored < 1) * (flops > 0)

        total: np.ndarray = (padding + splitting).sum(-1)
        return total

    def _writing(self, plans: np.ndarray) -> np.ndarray:
        """Return the FLOPs that would take as long as each plan's layers take to pass on their outputs."""
        remainder = self._cuts.remainder(plans)
        is_kept = self._costs.products(remainder)[..., self._terms] > 0
        values = self._widths(remainder)[1] * self._positions * remainder.positions[..., self._terms] * is_kept
        total: np.ndarray = FLOPS_PER_VALUE * values.sum(-1)
        return total

    @cached_property
    def _whole_vectors(self) -> Choices:
        return self._cuts.choices(Widths(fast=FAST_MULTIPLE), {})

    @cached_property
    def _reference(self) -> np.ndarray:
        """The best plan in whole vectors, which says how many FLOPs stay and how much that loses."""
        return Allocator(self._whole_vectors, self._ceilings).solve()

    @cached_property
    def _flops(self) -> float:
        return max(float(self._costs.sizes(self._cuts.remainder(self._reference))["flops"]), 1.0)


def _padding(widths: np.ndarray, full: np.ndarray) -> np.ndarray:
    """Return the factor by which a runtime pads each width, where the plan had a choice about that."""
    is_chosen = (widths < full) & (full >= FAST_MULTIPLE)
    return np.where(is_chosen, np.ceil(widths / FAST_MULTIPLE) * FAST_MULTIPLE / widths, 1)
