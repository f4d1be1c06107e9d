"""The moments of a layer's inputs, which the repair and the quantiser both collect in `probing_passes`."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from prunelab.structure.graph.program import gram_of
from prunelab.support import distributed

# A product over fewer rows is bound by memory, and not by arithmetic.
ROWS_PER_PRODUCT = 1024


@dataclass
class Moments:
    """Weighted sums over the sampled rows of a layer's inputs, and how much its outputs matter.

    Rows are (positions, columns), or (groups, positions, columns) if they have no weights. A layer with too many
    columns for their Gram matrix does without `keeps_gram`.
    """

    keeps_gram: bool = True
    # Σ w x xᵀ, Σ w x and Σ w x², then Σ w and Σ w².
    gram: Any = 0.0
    total: Any = 0.0
    squares: Any = 0.0
    weight: float = 0.0
    squared_weight: float = 0.0
    batches: int = 0
    # Σ g gᵀ of the gradients at the outputs, or only its diagonal.
    sensitivity: Any = 0.0
    # Σ (Σ g·y)² and Σ Σ (g·y)², over inputs and their positions.
    squared_sums: float = 0.0
    summed_squares: float = 0.0
    _waiting: list[Tensor] = field(default_factory=list)

    def add(self, rows: Tensor) -> None:
        """Add one batch's rows, which all count alike."""
        count = rows.shape[-2]
        self._count(rows, rows.sum(-2), count, count)
        if self.keeps_gram:
            self.gram += gram_of(rows)

    def add_weighted(self, rows: Tensor, weights: Tensor) -> None:
        """Add one batch's rows, which this overwrites. `gram` has them all only after `flush`."""
        total = weights @ rows
        rows.mul_(weights.sqrt()[:, None])
        self._count(rows, total, float(weights.sum()), float(weights.square().sum()))
        self._waiting.append(rows)
        if sum(map(len, self._waiting)) >= ROWS_PER_PRODUCT:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self.gram += gram_of(torch.cat(self._waiting))
            self._waiting.clear()

    def _count(self, rows: Tensor, total: Tensor, weight: float, squared_weight: float) -> None:
        self.total += total
        self.squares += rows.square().sum(-2)
        self.weight += weight
        self.squared_weight += squared_weight
        self.batches += 1

    def add_other_ranks(self) -> None:
        for name in ("gram", "total", "squares", "sensitivity"):
            setattr(self, name, distributed.all_reduce(getattr(self, name)))
        own = self.weight, self.squared_weight, self.squared_sums, self.summed_squares
        sums = zip(*distributed.all_gather(own), strict=True)
        self.weight, self.squared_weight, self.squared_sums, self.summed_squares = map(sum, sums)

    @property
    def rows(self) -> float:
        """The effective sample size: so many rows of equal weight would say as much."""
        return self.weight**2 / self.squared_weight

    @property
    def coherence(self) -> float:
        """The factor by which errors at nearby positions add up before they are squared."""
        return self.squared_sums / self.summed_squares if self.summed_squares else 1.0

    @property
    def mean(self) -> Tensor:
        mean: Tensor = self.total / self.weight
        return mean

    @property
    def variances(self) -> Tensor:
        second: Tensor = self.squares / self.weight
        return (second - self.mean.square()).clamp(min=0)

    def covariance(self, centred: bool) -> Tensor:
        second: Tensor = self.gram / self.weight
        return second.sub_(self.mean[..., :, None] * self.mean[..., None, :]) if centred else second
