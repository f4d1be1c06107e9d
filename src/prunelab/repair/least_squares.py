"""The regressions that refit one operation: ridge, and reduced-rank. Tensors have a first axis for a convolution's
groups.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from prunelab.repair.statistics import damped
from prunelab.structure.graph.linear_ops import LinearOp
from prunelab.structure.graph.program import gram_of, product
from prunelab.support import distributed

# The ridge regression that refits one operation. Tensors have a first axis for the groups of a convolution.

# Each pulls the weights towards those that they had. Held-out rows choose among them, and no change at all.
RIDGES = (10.0, 1.0, 1e-1, 1e-2, 1e-3, 1e-4)
FIRST_RIDGE = 2
# Gains this near, as a ratio, are a tie. Rounding would decide it, and so the processor or the number of ranks.
TIE = 1.0001
# Long rows get this ridge, times the columns for each row.
LONG_RIDGE = 0.3
FEW_ROWS_PER_COLUMN, MANY_ROWS_PER_COLUMN = 2, 30
RECTIFIER_ROUNDS, OVER_RELAXATION = 3, 1.6
# Longer rows are fitted a block of columns at a time, each block on what those before it left.
MOST_COLUMNS = 8192
BLOCK_COLUMNS = 2048
# Longer rows get a larger ridge, with which single precision is enough, and twice as fast.
MOST_COLUMNS_IN_DOUBLE = 1024


@dataclass(frozen=True)
class Regression:
    """What one operation sees and should give. The rows from `split` on are held out while the ridge is chosen."""

    rows: Tensor  # (groups, n, columns)
    weights: Tensor  # (n,)
    split: int
    # (groups, n, outputs): the target, less what the operation gives now.
    errors: Tensor
    # (groups, 1, outputs): the factor by which a normalisation scales each output.
    scale: Tensor
    has_offset: bool
    # (groups, n, outputs): how far the target is below the point at which a ReLU opens. 0 where it is open.
    slack: Tensor | None = None
    # The rows of all ranks together, if these are one's share.
    count: int | None = None
    # Whether to save time at some cost in the fit.
    is_rough: bool = False


def precision_for(columns: int) -> torch.dtype:
    return torch.float64 if columns <= MOST_COLUMNS_IN_DOUBLE else torch.float32


def solve(problem: Regression, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the change to the matrix, (groups, outputs, columns), and to each output's constant.

    It overwrites `problem`. `mask`, of shape (all outputs, columns), is False where a weight must stay as it is.
    """
    rows, roots = problem.rows, problem.weights.sqrt()[:, None]
    shares = problem.weights / distributed.all_reduce(problem.weights.sum()) * problem.has_offset
    mean = distributed.all_reduce(shares @ rows)[:, None]
    rows.sub_(mean).mul_(roots)
    constant = distributed.all_reduce(shares @ problem.errors)[:, None]
    problem.errors.sub_(constant)
    changes = []
    most = BLOCK_COLUMNS if problem.is_rough else MOST_COLUMNS
    # Blocks of equal size, so that none is so short that it is fitted in another way.
    blocks = rows.chunk(math.ceil(rows.shape[2] / BLOCK_COLUMNS), 2) if rows.shape[2] > most else [rows]
    for block in blocks:
        change, further = _solve_block(replace(problem, rows=block), roots, shares, last=block is blocks[-1])
        changes.append(change)
        constant = constant + further
    change = torch.cat(changes, 1)
    if mask is not None:
        change *= mask.view(change.mT.shape).mT
    return change.mT, (constant - mean @ change).ravel()


def _solve_block(problem: Regression, roots: Tensor, shares: Tensor, last: bool) -> tuple[Tensor, Tensor]:
    """Return the change, (groups, columns, outputs), for centred, weighted rows, and take it off `problem.errors`."""
    rows, errors = problem.rows, problem.errors
    count, columns = problem.count or rows.shape[1], rows.shape[2]
    # With long rows the search for a ridge, and the rounds for a ReLU, take most of the time. They gain nothing
    # there unless the rows are very few, or very many.
    is_long = columns > MOST_COLUMNS_IN_DOUBLE and (problem.is_rough or count > FEW_ROWS_PER_COLUMN * columns)
    parts = [slice(None)] if is_long else [slice(problem.split), slice(problem.split, None)]

    def precise(values: Tensor) -> Tensor:
        return values.cpu().to(precision_for(columns))

    def summed(values: Tensor) -> Tensor:
        return precise(distributed.all_reduce(values))

    # XᵀX, (groups, columns, columns), and XᵀY, (groups, columns, outputs), for each part of the rows.
    grams = [summed(gram_of(rows[:, part])) for part in parts]
    crosses = [summed(product(rows[:, part].mT, errors[:, part] * roots[part])) for part in parts]
    spread = torch.stack([gram.diagonal(dim1=1, dim2=2) for gram in grams]).sum(0)
    damping = spread + 1e-3 * spread.mean(1, keepdim=True) + 1e-30
    if is_long:
        damping *= LONG_RIDGE * columns / count
    else:
        importance = precise(problem.scale.square())
        damping *= distributed.on_rank_zero(lambda: _best_ridge(grams, crosses, damping, importance))
        grams[0] += grams[1]
        crosses[0] += crosses[1]
    constant = errors.new_zeros(len(errors), 1, errors.shape[2])
    factor = _factorised(grams[0], damping) if damping.any() else None
    if factor is None:
        return torch.zeros_like(crosses[0]).to(rows), constant
    change = step = torch.cholesky_solve(crosses[0], factor)
    if problem.slack is not None and last:
        # Each round is a step of majorise-minimise, with the same factorisation.
        for _ in range(0 if is_long else RECTIFIER_ROUNDS if count > MANY_ROWS_PER_COLUMN * columns else 1):
            errors.addcdiv_(product(rows, step.to(rows)), roots, value=-1)
            counted = _rectified(errors, problem.slack, problem.scale.sign())
            shift = OVER_RELAXATION * distributed.all_reduce(shares @ counted)[:, None]
            constant += shift
            errors.sub_(shift)
            pull = summed(product(rows.mT, counted.mul_(roots))) - damping[..., None] * change
            step = OVER_RELAXATION * torch.cholesky_solve(pull, factor)
            change = change + step
    elif not last:
        errors.addcdiv_(product(rows, step.to(rows)), roots, value=-1)
    return change.to(rows), constant


def _rectified(errors: Tensor, slack: Tensor, sign: Tensor) -> Tensor:
    """Return the errors that count: where the ReLU should be shut, only what would open it."""
    return torch.where(slack > 0, torch.addcmul(slack, errors, sign).clamp_(max=0).mul_(sign), errors)


def _factorised(gram: Tensor, damping: Tensor) -> Tensor | None:
    damped = gram.clone()
    damped.diagonal(dim1=1, dim2=2).add_(damping)
    factor, failed = torch.linalg.cholesky_ex(damped)
    return None if failed.any() else factor


def _best_ridge(grams: list[Tensor], crosses: list[Tensor], damping: Tensor, importance: Tensor) -> float:
    """Return the ridge whose fit on the first rows gains most on the others, or 0 if none gains."""

    def gain(place: int) -> float:
        factor = _factorised(grams[0], RIDGES[place] * damping)
        if factor is None:
            return -math.inf
        change = torch.cholesky_solve(crosses[0], factor)
        return float((change * (2 * crosses[1] - product(grams[1], change)) * importance).sum().nan_to_num(-math.inf))

    best, most = FIRST_RIDGE, gain(FIRST_RIDGE)
    for direction in (1, -1):
        while 0 <= best + direction < len(RIDGES):
            found = gain(best + direction)
            if not found > max(most, TIE * most):
                break
            # A weaker ridge still would gain too little to pay for its factorisation.
            settled = direction == 1 and found < 1.01 * most
            best, most = best + direction, found
            if settled:
                break
        if best != FIRST_RIDGE:
            break
    return RIDGES[best] if most > 0 else 0.0


# Lowering a layer's rank by reduced-rank regression (Izenman 1975), on its own activations.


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
