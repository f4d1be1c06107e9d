"""The FLOPs and parameters of a planned cut, without making it. All arrays may have leading axes, for many plans."""

from dataclasses import dataclass

import numpy as np

from prunelab.structure.channels.groups import ChannelMap


@dataclass(frozen=True)
class Remainder:
    """What a plan leaves: the `units` of each channel group, and a further `shares` of each cost term."""

    units: np.ndarray
    shares: np.ndarray


class CostModel:
    def __init__(self, channel_map: ChannelMap) -> None:
        self.map, self._terms = channel_map, channel_map.terms
        self._per_unit = channel_map.per_unit.toarray().T
        self._full = self._left(self.whole())

    def whole(self) -> Remainder:
        return Remainder(self.map.sizes, np.ones(len(self._terms.places)))

    def sizes(self, remainder: Remainder) -> dict[str, np.ndarray]:
        saved, is_flops, full = self._full - self._left(remainder), self._terms.is_flops, self.map.full_cost
        return {
            "flops": full.flops - saved[..., is_flops].sum(-1),
            "params": full.params - saved[..., ~is_flops].sum(-1),
        }

    def products(self, remainder: Remainder) -> np.ndarray:
        """The FLOPs of each operation that multiplies."""
        return self._left(remainder)[..., self._terms.is_flops]

    def _left(self, remainder: Remainder) -> np.ndarray:
        left: np.ndarray = self._terms.left((self.map.sizes - remainder.units) @ self._per_unit) * remainder.shares
        return left
