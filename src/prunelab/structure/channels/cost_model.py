"""The FLOPs and parameters of a planned cut, without making it. All arrays may have leading axes, for many plans."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch.fx import Node

from prunelab.structure.channels.groups import ChannelMap
from prunelab.structure.graph.capturing import shape_of
from prunelab.structure.graph.linear_ops import LinearOp


@dataclass(frozen=True)
class Remainder:
    """What a plan leaves: the `units` of each channel group, and a further `shares` of each cost term's inputs.

    A term may also keep only a share of its `positions`, at a smaller input, or be `factored` to a share of its cost.
    """

    units: np.ndarray
    shares: np.ndarray
    positions: np.ndarray
    factored: np.ndarray


class CostModel:
    def __init__(self, channel_map: ChannelMap) -> None:
        self.map, self._terms = channel_map, channel_map.terms
        self._per_unit = channel_map.per_unit.toarray().T.astype(float)
        self._first_units = np.array([group.units[0] for group in channel_map.groups], int)
        self._full = self._left(self.whole())

    def whole(self) -> Remainder:
        return Remainder(self.map.sizes, *np.ones((3, len(self._terms.places))))

    def sizes(self, remainder: Remainder) -> dict[str, np.ndarray]:
        saved = self._full - self._left(remainder)
        is_flops = self._terms.is_flops
        full = self.map.full_cost
        flops, params = saved[..., is_flops].sum(-1), saved[..., ~is_flops].sum(-1)
        return {"flops": full.flops - flops, "params": full.params - params}

    def products(self, remainder: Remainder) -> np.ndarray:
        """Return the FLOPs of each operation that multiplies."""
        return self._left(remainder)[..., self._terms.is_flops]

    def splits(self, remainder: Remainder) -> np.ndarray:
        """Count the layers that are split, and so have become two."""
        is_split = (remainder.factored < 1) & (remainder.shares > 0)
        count: np.ndarray = is_split[..., self._terms.is_flops].sum(-1)
        return count

    def terms_of(self, ops: Sequence[LinearOp]) -> list[int]:
        """Return the numbers of the cost terms that are the operations' FLOPs."""
        term_of = {node: number for number, (node, _, _) in enumerate(self.map.deps.products)}
        return [term_of[op.node] for op in ops]

    def widths_of(self, ops: Sequence[LinearOp]) -> Callable[[Remainder], tuple[np.ndarray, np.ndarray]]:
        """Return a function for the operations' input and output widths, each (..., ops). One removed has 0 inputs."""
        deps, groups, terms = self.map.deps, self.map.groups, self.terms_of(ops)
        # The channels of all inputs, then those of all outputs.
        axes = [deps.ids(getattr(op, end), 1 if op.weight.ndim > 2 else -1) for end in ("source", "node") for op in ops]
        full = np.array([len(ids) for ids in axes])
        per_unit = np.array([(self.map.unit_of[ids][:, None] == self._first_units).sum(0) for ids in axes], float)

        def widths(remainder: Remainder) -> tuple[np.ndarray, np.ndarray]:
            left = full - (self.map.sizes - remainder.units) @ per_unit.reshape(len(axes), len(groups)).T
            inputs, outputs = left[..., : len(ops)], left[..., len(ops) :]
            inputs, outputs = np.broadcast_arrays(inputs * remainder.shares[..., terms], outputs)
            return inputs.round().astype(int), outputs.astype(int)

        return widths

    def values_of(self, nodes: Sequence[Node]) -> Callable[[Remainder], np.ndarray]:
        """Return a function for how many values each tensor holds for one input, of shape (..., nodes)."""
        deps = self.map.deps
        full = np.array([math.prod(shape_of(node)) / shape_of(deps.graph.input)[0] for node in nodes])
        # The share of a tensor that each unit of a group takes.
        per_unit = np.zeros((len(self.map.groups), len(nodes)))
        for place, node in enumerate(nodes):
            for ids in deps.of(node).values():
                per_unit[:, place] += (self.map.unit_of[ids][:, None] == self._first_units).mean(0)
        first_product = int(self._terms.is_flops.argmax())

        def values(remainder: Remainder) -> np.ndarray:
            shares = (1 - (self.map.sizes - remainder.units) @ per_unit).clip(min=0)
            found: np.ndarray = full * shares * remainder.positions[..., first_product, None]
            return found

        return values

    def _left(self, remainder: Remainder) -> np.ndarray:
        left = self._terms.left((self.map.sizes - remainder.units) @ self._per_unit)
        found: np.ndarray = left * (remainder.shares * remainder.positions * remainder.factored)
        return found
