"""The order in which to remove a group's units, and the loss after each, with the rest refitted.

This is Optimal Brain Surgeon (Hassibi and Stork 1993) for whole channels. With H the inverse of a reader's input
covariance and S its outputs' sensitivity, removing the columns R costs tr(S W_R (H_RR)⁻¹ W_Rᵀ).
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunelab.repair.least_squares import precision_for
from prunelab.repair.statistics import damped
from prunelab.structure.graph.linear_ops import LinearOp
from prunelab.structure.graph.moments import Moments

# A large group loses several units in a round.
ROUNDS = 48
# What a cut loses is less smooth over positions than the output itself, so it adds up by less than that does.
COHERENCE = 0.8
SHRINKAGE = 0.5


@dataclass(frozen=True)
class LossCurve:
    """A group's units in their `order` of removal. `losses[n]` is the loss without the first n."""

    order: np.ndarray
    losses: np.ndarray


@dataclass(frozen=True)
class Reader:
    """A layer that reads a group, rescaled so that its inputs have variance 1 and its outputs' sensitivity is I."""

    # The inverse of the inputs' correlation, (inputs, inputs); and the weights, (outputs, inputs).
    inverse: Tensor
    matrix: Tensor
    # The loss if its output were a constant, and the further loss if that were zero.
    variation: float
    constant: float
    # The matrix times the inputs' correlation.
    correlated: Tensor | None = None

    @classmethod
    def of(cls, op: LinearOp, moments: Moments) -> "Reader":
        covariance = moments.covariance(centred=op.offset is not None).cpu().double()
        floor = 1e-7 * (moments.gram.diagonal().mean() / moments.weight).cpu()
        spread = (covariance.diagonal().clamp(min=0) + floor + 1e-30).sqrt()
        correlation = covariance / spread / spread[:, None]
        # With few rows, any channel seems to follow from the others. This takes that back.
        correlation.diagonal().add_(SHRINKAGE * len(correlation) / moments.rows + 1e-4)
        sensitivity = damped(moments.sensitivity.cpu().double() * moments.coherence**COHERENCE)
        matrix = torch.linalg.cholesky(sensitivity).T @ (op.matrix.cpu().double() * spread)
        correlation, matrix = (each.to(precision_for(len(correlation))) for each in (correlation, matrix))
        factor, failed = torch.linalg.cholesky_ex(correlation)
        # Rounding can spoil the covariance of a channel that hardly varies about a large mean.
        inverse = torch.eye(len(factor), dtype=factor.dtype) if failed else torch.cholesky_inverse(factor)
        correlated = matrix @ correlation
        variation = float((correlated * matrix).sum())
        state = op.graph.state()
        scale, shift = op.affine(state)
        mean = op.matrix @ moments.total / moments.weight + op.bias(state) + shift / scale
        mean = mean.nan_to_num(0, 0, 0).cpu().double()
        return cls(inverse, matrix, variation, float(mean @ sensitivity @ mean), correlated)

    def spectrum(self) -> np.ndarray:
        """Return what each rank of the outputs adds to `variation`, from the least."""
        assert self.correlated is not None
        values: np.ndarray = torch.linalg.eigvalsh(self.correlated @ self.matrix.T).clamp(min=0).double().numpy()
        return values


class _Surgeon:
    """Optimal Brain Surgeon on one reader's `columns`, (units, columns of a unit). Its other columns always stay."""

    def __init__(self, reader: Reader, columns: Tensor) -> None:
        self._unit_width, flat = columns.shape[1], columns.ravel()
        self._inverse = reader.inverse[flat][:, flat]
        self._matrix = reader.matrix[:, flat].T.contiguous()

    def losses(self) -> Tensor:
        """Return the loss of removing each unit alone."""
        units, width = len(self._inverse) // self._unit_width, self._unit_width
        # H_RR of each unit, (units, width, width).
        blocks = self._inverse.view(units, width, units, width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        weights = self._matrix.view(units, width, -1)
        losses: Tensor = torch.linalg.solve(blocks, weights @ weights.mT).diagonal(dim1=1, dim2=2).sum(1)
        return losses

    def remove(self, going: Tensor, staying: Tensor) -> Tensor:
        """Remove the units `going`, refit the rest, and return the loss that each adds to those before it."""
        width = self._unit_width
        gone, kept = ((units[:, None] * width + torch.arange(width)).ravel() for units in (going, staying))
        rows = self._inverse[gone]
        factor = torch.linalg.cholesky(rows[:, gone])
        across = torch.linalg.solve_triangular(factor, rows[:, kept], upper=False)
        moved = torch.linalg.solve_triangular(factor, self._matrix[gone], upper=False)
        self._inverse = self._inverse.index_select(0, kept).index_select(1, kept).addmm_(across.T, across, alpha=-1)
        self._matrix = self._matrix.index_select(0, kept).addmm_(across.T, moved, alpha=-1)
        losses: Tensor = moved.square().reshape(len(going), -1).sum(1)
        return losses


def curve_of(readers: list[tuple[Reader, Tensor]], plain: Tensor) -> LossCurve:
    """Remove a group's units greedily, from the least loss.

    Each reader comes with its columns for each unit. `plain` is each unit's loss in what cannot be refitted.
    """
    surgeons = [_Surgeon(reader, columns) for reader, columns in readers]
    left, order, losses = torch.arange(len(plain)), [], [plain.new_zeros(1)]
    while len(left):
        ranked = sum((surgeon.losses() for surgeon in surgeons), plain[left]).argsort(stable=True)
        count = min(math.ceil(len(plain) / ROUNDS), math.ceil(len(left) / 6))
        going, staying = ranked[:count], ranked[count:]
        losses.append(sum((surgeon.remove(going, staying) for surgeon in surgeons), plain[left[going]]))
        order.append(left[going])
        left = left[staying]
    return LossCurve(torch.cat(order).numpy(), torch.cat(losses).cumsum(0).numpy())
