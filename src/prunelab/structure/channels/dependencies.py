"""The dependency graph: which channels of a model can only be cut together, and which not at all.

Each position along each axis of each weight gets an id. Ids flow through the graph with the tensors; the rule
for an operation ties ids that can only go together and freezes those that cannot go at all.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import nn
from torch.fx import Node

from prunelab.structure.graph.capturing import Graph, module_of, operation, shape_of

Ids: TypeAlias = np.ndarray
# A tensor's ids by axis. An axis that is left out has a fixed size, as if all its ids were FIXED.
Axes: TypeAlias = dict[int, Ids]
Rule: TypeAlias = Callable[["DependencyGraph", Node], Axes | list[Axes]]

FIXED = 0
RULES: dict[str, Rule] = {}


def rule(*operations: str) -> Callable[[Rule], Rule]:
    """Register how ids flow through the named operations. A rule returns the ids of its node's result."""

    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return add


@dataclass(frozen=True)
class FrozenReason:
    """Why some channels stay."""

    operation: str
    module: str
    reason: str

    @classmethod
    def at(cls, node: Node, reason: str) -> "FrozenReason":
        return cls(operation(node), module_of(node), reason)


@dataclass(frozen=True)
class Consumer:
    """An operation `node` that sums over `axis` of `source`. If it is a layer, `weight_axis` is its input axis."""

    node: Node
    source: Node
    axis: int
    weight: Node | None = None
    weight_axis: int = 1


@dataclass(frozen=True)
class Guess:
    """A size that may be literal or computed, which the graph does not tell. It has so many `readings` to try."""

    node: Node
    ids: Ids
    readings: int


class DependencyGraph:
    """The ties between ids, the frozen ids, and what depends on their number. The rules fill it in, node by node."""

    def __init__(self, graph: Graph, readings: Mapping[Node, int]) -> None:
        self.graph = graph
        self.size = FIXED + 1
        # By node: its Axes, or a list of them if it gives several tensors.
        self.layouts: dict[Node, Any] = {}
        self.ties: list[tuple[Ids, Ids]] = []
        self.frozen: list[tuple[Ids, FrozenReason]] = []
        self.producers: list[tuple[Ids, str]] = []
        self.consumers: list[Consumer] = []
        self.guesses: list[Guess] = []
        # Operations that normalise across channels, and so see only the kept ones after a cut.
        self.normalising: set[Node] = set()
        # Recurrent operations, with their weights. Each of those sums over its second axis.
        self.recurrent: dict[Node, list[Node]] = {}
        # Multiply-accumulates, in proportion to the kept share of each of the id arrays.
        self.products: list[tuple[Node, int, list[Ids]]] = []
        # By the tensor's name: its ids. By module and attribute: the ids whose kept share scales it.
        self.tensors: dict[str, Axes] = {}
        self.attributes: dict[tuple[str, str], Ids | list[Ids | None]] = {}
        self._readings = readings
        self._by_identity: dict[int, Axes] = {}

    def fresh(self, count: int) -> Ids:
        self.size += count
        return np.arange(self.size - count, self.size)

    def of(self, node: Node) -> Axes:
        """Return a node's ids by axis. A weight gets its own when first seen, and tied weights share them."""
        if node not in self.layouts and node in self.graph.owners:
            identity = id(getattr(*self.graph.owners[node]))
            if identity not in self._by_identity:
                axes = {axis: self.fresh(size) for axis, size in enumerate(shape_of(node)) if size > 1}
                self._by_identity[identity] = self.tensors[self.graph.names[node]] = axes
            self.layouts[node] = self._by_identity[identity]
        layout = self.layouts.get(node, {})
        return dict(layout) if isinstance(layout, dict) else {}

    def ids(self, node: Node, axis: int) -> Ids:
        shape = shape_of(node)
        return self.of(node).get(axis % len(shape), np.full(shape[axis], FIXED))

    def module(self, node: Node) -> nn.Module:
        return self.graph.model.get_submodule(module_of(node))

    def tie(self, node: Node, arrays: Sequence[Ids]) -> Ids:
        """Tie the arrays position by position, and return the ids that stand for them all."""
        stacked = np.stack(list(arrays))
        fixed = (stacked == FIXED).any(0)
        if fixed.any():
            self.freeze(node, stacked[:, fixed].ravel(), "it joins them to values of a fixed size, such as the input")
        if len(stacked) > 1:
            free = stacked[:, ~fixed]
            self.ties.append((np.tile(free[0], len(free) - 1), free[1:].ravel()))
        return np.where(fixed, FIXED, stacked[0])

    def tie_along(self, node: Node, ids: Ids, axis: int) -> Ids:
        """Make a many-axis array of ids vary along `axis` alone."""
        return self.tie(node, list(np.moveaxis(ids, axis, -1).reshape(-1, ids.shape[axis])))

    def tied_sets(self) -> tuple[int, np.ndarray]:
        """Return how many sets of tied ids there are, and the number of each id's set."""
        pairs = np.hstack([np.full((2, 1), FIXED), *(np.stack(pair) for pair in self.ties)])
        links = sparse.coo_matrix((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(self.size, self.size))
        count, numbers = connected_components(links, directed=False)
        return count, numbers

    def freeze(self, node: Node, ids: Ids, reason: str) -> None:
        if ids.any():
            self.frozen.append((ids, FrozenReason.at(node, reason)))

    def freeze_axes(self, node: Node, source: Node, frozen: Collection[int], reason: str) -> Axes:
        """Freeze the ids on these axes of `source`, and return those on its other axes."""
        axes = self.of(source)
        for axis in frozen:
            ids = axes.pop(axis % max(len(shape_of(source)), 1), None)
            if ids is not None:
                self.freeze(node, ids, reason)
        return axes

    def guess(self, node: Node, ids: Ids, readings: int = 1) -> int:
        """Record an ambiguous size and return which reading to use. A failed trial cut moves on to the next."""
        self.guesses.append(Guess(node, ids, readings))
        return min(self._readings.get(node, 0), readings - 1)

    def add_producer(self, node: Node, ids: Ids) -> None:
        self.producers.append((ids, module_of(node)))

    def add_product(self, node: Node, sizes: Sequence[int], widths: Sequence[Ids]) -> None:
        self.products.append((node, math.prod(sizes), list(widths)))

    def track_attribute(self, node: Node, name: str, value: int, ids: Ids) -> None:
        """Have an attribute of the node's module shrink in step with `ids`, if it has this value."""
        if vars(self.module(node)).get(name) == value:
            self.attributes[module_of(node), name] = ids
