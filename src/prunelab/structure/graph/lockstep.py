"""Many batches, taken through a graph together, so that a layer can be changed once all have reached it."""

import math
from collections.abc import Callable

from torch.fx import Node

from prunelab.data.batch import Inputs
from prunelab.structure.graph.capturing import Graph, shape_of
from prunelab.structure.graph.folding import folded_steps
from prunelab.structure.graph.program import Program, Step, Values


class Lockstep:
    """Batches that advance through a graph together. `batches` has each one's live activations.

    A layer's weights are read as the batches pass it. `rewritten` may give the steps, which by default are fused.
    """

    def __init__(self, graph: Graph, rewritten: Callable[[list[Node]], list[Step]] | None = None) -> None:
        self._graph, self._rewritten = graph, rewritten
        self._position = {node: number for number, node in enumerate(graph.nodes)}
        self._last_use = {
            node: max((self._position.get(user, len(graph.nodes)) for user in node.users), default=-1)
            for node in (*graph.inputs, *graph.nodes)
        }
        self._state = graph.state()
        self._done, self._passed = 0, list[Program]()
        self.batches: list[Values] = []

    def add(self, batch: Inputs) -> None:
        """Bring another batch to where the others are."""
        values = self._graph.bound(batch)
        for stretch in self._passed:
            stretch.run(values, self._state)
        self.batches.append(values)

    def advance(self, *, before: Node | None = None, through: Node | None = None) -> None:
        """Run all batches up to one node, or through it."""
        stop = self._position[before] if before else self._position[through or self._graph.nodes[-1]] + 1
        if stop <= self._done:
            return
        nodes, self._done = self._graph.nodes[self._done : stop], stop
        steps = self._rewritten(nodes) if self._rewritten else folded_steps(nodes, self._state, self._live(stop))
        self._passed.append(stretch := Program(steps, self._live(stop)))
        for values in self.batches:
            stretch.run(values, self._state)

    def bytes_at(self, node: Node) -> int:
        """Estimate the size of one batch's live activations just before this node or just after, whichever is more."""
        stops = self._position[node], self._position[node] + 1
        return max(4 * sum(math.prod(shape_of(each)) for each in self._live(stop)) for stop in stops)

    def _live(self, stop: int) -> list[Node]:
        return [n for n, last in self._last_use.items() if self._position.get(n, -1) < stop <= last]
