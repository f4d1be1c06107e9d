"""Lowering a layer's rank by reduced-rank regression (Izenman 1975), on its own activations."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab import distributed
from prunelab.repair.statistics import damped
from prunelab.structure.graph.linear_ops import LinearOp


@dataclass(frozen=True)
class LowRank:
    """A layer's wanted `rank`. An error e in the layer's outputs costs eᵀ `sensitivity` e."""

    rank: int
    sensitivity: Tensor

    def impose(self, op: LinearOp, inputs: Sequence[Tensor], chosen: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Project the weight in place. `chosen` has, for each batch of `inputs`, the positions and their weights."""
        matrix, weights = op.matrix, torch.cat([each for _, each in chosen])
        batches = zip(inputs, chosen, strict=True)
        outputs = torch.cat([op.rows(x, positions)[0] @ matrix.T for x, (positions, _) in batches])  # (n, outputs)
        mean = distributed.all_reduce(weights @ outputs) / distributed.all_reduce(weights.sum())
        # Where there is a bias, it takes over the mean, and no rank is spent on that.
        mean = mean * (op.offset is not None)
        outputs.sub_(mean).mul_(weights.sqrt()[:, None])
        root = torch.linalg.cholesky(damped(self.sensitivity.cpu().double()))
        covariance = distributed.all_reduce(outputs.T @ outputs).cpu().double()
        basis = torch.linalg.eigh(root.T @ covariance @ root)[1][:, -self.rank :]
        projection = (torch.linalg.solve_triangular(root.T, basis, upper=True) @ (root @ basis).T).to(matrix)
        if projection.isfinite().all():
            op.assign(projection @ matrix)
            op.shift(mean - projection @ mean)
