"""Optimal Brain Surgeon (Hassibi and Stork 1992) for a projection's inputs: which to drop, and the fit of the rest."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from prunelab.structure.graph.program import gram_of

# The pull towards the old weights is this share of each input's energy, times the inputs for each token.
RIDGE, LEAST_RIDGE = 0.4, 0.003
# Single inputs go a block at a time. Each block is chosen one by one, among twice as many of the cheapest.
BLOCKS, LARGEST_BLOCK = 24, 128


class Regression:
    """The weighted ridge regression of a projection, pulled towards its old `matrix`, (outputs, inputs).

    Each of `batches` has inputs and wanted outputs, as (tokens, features), and the tokens' weights. Without wanted
    outputs, they are the matrix's own. The inputs are scaled to one energy, which single precision needs.
    """

    def __init__(self, matrix: Tensor, batches: Iterable[tuple[Tensor, Tensor | None, Tensor]]) -> None:
        old = matrix.float()
        gram, cross, tokens = old.new_zeros(old.shape[1], old.shape[1]), torch.zeros_like(old), 0
        for inputs, wanted, weights in batches:
            roots = weights.sqrt()[:, None]
            rows = inputs.float() * roots
            gram += gram_of(rows)
            if wanted is not None:
                cross.addmm_((wanted.float() * roots).T, rows)
            tokens, has_wanted = tokens + len(rows), wanted is not None
        energy = gram.diagonal().clone()
        self._scales = (energy + 1e-4 * energy.median() + 1e-30).sqrt()
        self._gram = gram.div_(self._scales).div_(self._scales[:, None])
        old = old * self._scales
        ridge = max(LEAST_RIDGE, RIDGE * old.shape[1] / tokens)
        # XᵀY + λW, transposed, as the right side of the normal equations.
        self._pull = (cross / self._scales if has_wanted else old @ self._gram) + ridge * old
        self._gram.diagonal().add_(ridge)

    def fit(self, columns: Tensor | None = None) -> Tensor:
        """Return the best matrix that reads only these inputs. Its other columns are zero."""
        columns = torch.arange(len(self._gram)) if columns is None else columns
        factor = torch.linalg.cholesky(self._gram[columns][:, columns])
        matrix = torch.zeros_like(self._pull)
        matrix[:, columns] = torch.cholesky_solve(self._pull[:, columns].T, factor).T
        return matrix / self._scales

    def surgeon(self, root: Tensor) -> "Surgeon":
        """Start from the fit of all inputs. An error e in the outputs costs ‖root e‖²."""
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(self._gram))
        return Surgeon(inverse, root @ self._pull @ inverse)


class Surgeon:
    """The inputs that are left, as `columns`, with their inverse Hessian and their best weights."""

    def __init__(self, inverse: Tensor, weights: Tensor) -> None:
        self._inverse, self._weights = inverse, weights
        self.columns = torch.arange(len(inverse))

    def drop_units(self, count: int) -> list[float]:
        """Drop so many single inputs, the cheapest first, and return what each cost."""
        block, costs = min(max(len(self.columns) // BLOCKS, 8), LARGEST_BLOCK), list[float]()
        while len(costs) < count:
            taken = min(block, count - len(costs))
            alone = self._weights.square().sum(0) / self._inverse.diagonal()
            pool = alone.topk(min(2 * block, len(alone)), largest=False).indices
            weights = self._weights[:, pool]
            order, paid = _one_by_one(self._inverse[pool][:, pool], weights.T @ weights, taken)
            self._drop(pool[order].cpu())
            costs += paid
        return costs

    def drop_sets(self, sets: list[Tensor], count: int) -> Iterator[tuple[int, float]]:
        """Drop so many of these sets of inputs, such as heads, and yield the number and the cost of each."""
        left = dict(enumerate(sets))
        for _ in range(count):
            places = {number: torch.searchsorted(self.columns, columns) for number, columns in left.items()}
            costs = {number: self._cost(each) for number, each in places.items()}
            cheapest = min(costs, key=costs.__getitem__)
            self._drop(places[cheapest])
            del left[cheapest]
            yield cheapest, costs[cheapest]

    def _cost(self, places: Tensor) -> float:
        weights = self._weights[:, places]
        return float((torch.linalg.solve(self._inverse[places][:, places], weights.T) * weights.T).sum())

    def _drop(self, places: Tensor) -> None:
        stays = torch.ones(len(self.columns), dtype=torch.bool).index_fill_(0, places, False).nonzero()[:, 0]
        self.columns = self.columns[stays]
        places, stays = places.to(self._inverse.device), stays.to(self._inverse.device)
        rows = self._inverse.index_select(0, places)
        across = rows.index_select(1, stays)
        shares = torch.linalg.solve(rows.index_select(1, places), across)
        self._weights = self._weights.index_select(1, stays).addmm_(self._weights[:, places], shares, alpha=-1)
        self._inverse = self._inverse.index_select(0, stays).index_select(1, stays).addmm_(across.T, shares, alpha=-1)


def _one_by_one(inverse: Tensor, products: Tensor, count: int) -> tuple[list[int], list[float]]:
    """Choose inputs in turn, from their inverse Hessian and their weights' inner products. Also return their costs."""
    hessian, inner = (each.cpu().double().numpy().copy() for each in (inverse, products))
    order, costs = [], []
    is_left = np.ones(len(hessian), bool)
    for _ in range(count):
        prices = np.where(is_left, inner.diagonal() / np.maximum(hessian.diagonal(), 1e-12), np.inf)
        place = int(prices.argmin())
        # The other weights take these shares of the dropped one's.
        shares = hessian[place] / max(hessian[place, place], 1e-12)
        moved = np.outer(shares, inner[place] - inner[place, place] / 2 * shares)
        inner -= moved + moved.T
        hessian -= np.outer(shares, hessian[place])
        is_left[place] = False
        order.append(place)
        costs.append(max(float(prices[place]), 0.0))
    return order, costs
