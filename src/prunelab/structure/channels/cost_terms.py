"""FLOPs and parameters as sums of products of axis widths."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.fx import Node

from prunelab.structure.channels.dependencies import FIXED, DependencyGraph
from prunelab.structure.cost.counting import Cost
from prunelab.structure.graph.capturing import Graph, module_of, operation, shape_of


class CostTerms:
    """One term for each product and parameter. `occurrences[axis, unit]` counts a unit's positions on an axis."""

    def __init__(self, deps: DependencyGraph, unit_of: np.ndarray, unit_count: int) -> None:
        graph = deps.graph
        self._batch = shape_of(graph.input)[0]
        parameters = dict(graph.model.named_parameters(remove_duplicate=False))
        # Anything else is computed once, whatever the batch.
        per_input = _computed_per_input(graph)
        flops = [(count * (1 if n in per_input else self._batch), widths) for n, count, widths in deps.products]
        params = [(parameters[n].numel(), list(axes.values())) for n, axes in deps.tensors.items() if n in parameters]
        terms = flops + params
        self.is_flops = np.arange(len(terms)) < len(flops)
        # For each term: the module that does the product, or the parameter's name.
        self.places = [module_of(node) for node, _, _ in deps.products] + [n for n in deps.tensors if n in parameters]
        # Axis 0 has width 1, and fills up the terms that have fewer factors.
        axes = [np.array([FIXED]), *(ids for _, widths in terms for ids in widths)]
        self._widths = np.array([len(ids) for ids in axes], np.int64)
        rows, columns = np.repeat(np.arange(len(axes)), self._widths), unit_of[np.concatenate(axes)]
        self.occurrences = sparse.csc_matrix((np.ones(len(rows), np.int64), (rows, columns)), (len(axes), unit_count))
        self._factors = np.zeros((len(terms), max((len(widths) for _, widths in terms), default=1)), np.int64)
        first = 1
        for term, (_, widths) in enumerate(terms):
            self._factors[term, : len(widths)] = range(first, first + len(widths))
            first += len(widths)
        self._inputs: np.ndarray = np.where(self.is_flops, self._batch, 1)
        self._full = np.array([count for count, _ in terms], np.int64)
        self._coefficients = self._full // self._widths[self._factors].prod(1)

    def saving(self, removed: np.ndarray) -> Cost:
        """Return the cost that is saved when each axis loses `removed` positions."""
        saved = self._full - self._coefficients * (self._widths - removed)[self._factors].prod(1)
        return Cost(int(saved[self.is_flops].sum()) // self._batch, int(saved[~self.is_flops].sum()))

    def left(self, removed: np.ndarray) -> np.ndarray:
        """Return what is left of each term, for one input. `removed` may have leading axes."""
        values: np.ndarray = self._coefficients * (self._widths - removed)[..., self._factors].prod(-1) / self._inputs
        return values

    def smooth_saving(self, removed: Tensor) -> tuple[Tensor, Tensor]:
        """Return the FLOPs and the parameters of `saving`, with a gradient."""
        widths = (removed.new_tensor(self._widths) - removed)[torch.from_numpy(self._factors)]
        saved = removed.new_tensor(self._full) - removed.new_tensor(self._coefficients) * widths.prod(1)
        flops = int(self.is_flops.sum())
        return saved[:flops].sum() / self._batch, saved[flops:].sum()


def _computed_per_input(graph: Graph) -> set[Node]:
    """Return the nodes that depend on the inputs, or on a tensor that is copied for each, as learned queries are."""
    found, batch = set(graph.fed), shape_of(graph.input)[0]
    for node in graph.nodes:
        is_copied = False
        if operation(node) in ("expand", "repeat"):
            before = (1,) * len(shape_of(node)) + shape_of(node.all_input_nodes[0])
            is_copied = (1, batch) in zip(reversed(before), reversed(shape_of(node)), strict=False)
        if is_copied or found.intersection(node.all_input_nodes):
            found.add(node)
    return found
