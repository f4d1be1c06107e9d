"""What a model's classifier head receives, as it is and with each of several blocks skipped."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.fx import Node

from prunelab.methods.depth.consensus.distances import in_parallel
from prunelab.structure.blocks.finding import Block, BlockMap, Span
from prunelab.structure.graph.capturing import WEIGHT_OPS, Graph, module_of, operation, shape_of
from prunelab.structure.graph.folding import folded_steps
from prunelab.structure.graph.program import Program, Step, Values, forked
from prunelab.structure.modules.running import close, find_head, infer
from prunelab.support import distributed
from prunelab.support.console import progress


class HeadFeatures:
    """A reader of the head's inputs, which follows the weights as they change. Make it before any block is removed."""

    def __init__(self, model: nn.Module, block_map: BlockMap, example: Tensor) -> None:
        self._model = model
        self._graph = block_map.graph
        self._head = find_head(model, example)
        self._node = self._graph and self._head_input(self._graph)

    def measure(
        self, batches: Sequence[Tensor], candidates: Sequence[Block], removed: Sequence[Block]
    ) -> tuple[Tensor, dict[Block, Tensor]]:
        """Return the head's inputs, (samples, features), for the model and for the model without each candidate."""
        sweep = None
        if self._graph and self._node:
            sweep = _BranchingPass(self._graph, self._node, candidates, removed)
            # Rewriting moves reads past in-place operations, which an unusual model may depend on.
            swept = sweep.trunk(batches[0])[:2]
            plain = self._by_separate_passes(batches[0][:2], [])[None]
            if not close(swept, plain):
                sweep = None
        found: dict[Block | None, list[Tensor]] = defaultdict(list)
        own = distributed.share_of(batches)
        if sweep:
            passes = (in_parallel if batches[0].is_cpu else map)(sweep.run, own)
        else:
            passes = (self._by_separate_passes(batch, candidates) for batch in own)
        for features in progress(passes, "Scoring blocks", len(own)):
            for block, values in features.items():
                found[block].append(self._pooled(values).cpu())
        whole, *without = (torch.cat(distributed.in_order(found[block])) for block in (None, *candidates))
        return whole, dict(zip(candidates, without, strict=True))

    def _by_separate_passes(self, batch: Tensor, candidates: Sequence[Block]) -> dict[Block | None, Tensor]:
        def one_pass() -> Tensor:
            if self._head is None:
                return infer(self._model, batch)
            seen: list[Tensor] = []
            with self._head.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0])):
                infer(self._model, batch)
            return seen[-1]

        features: dict[Block | None, Tensor] = {None: one_pass()}
        for block in candidates:
            with block.skipped():
                features[block] = one_pass()
        return features

    def _head_input(self, graph: Graph) -> Node | None:
        if self._head is None:
            return graph.logits
        for node in reversed(graph.nodes):
            if operation(node) in WEIGHT_OPS and graph.model.get_submodule(module_of(node)) is self._head:
                return node.all_input_nodes[0]
        return None

    def _pooled(self, features: Tensor) -> Tensor:
        """Average over positions, for a head that is applied at each of them."""
        if features.ndim == 2:
            return features
        return (features.movedim(-1, 1) if isinstance(self._head, nn.Linear) else features).flatten(2).mean(2)


class _BranchingPass:
    """One pass through the model that branches off at each candidate, from that block's own input."""

    def __init__(self, graph: Graph, head: Node, candidates: Sequence[Block], removed: Sequence[Block]) -> None:
        self._graph, self._head, self._state = graph, head, graph.state()
        spans = {block: block.span for block in (*candidates, *removed) if block.span}
        ends = {head} | {node for span in spans.values() for node in (span.input, span.output)}
        nodes = graph.nodes[: graph.nodes.index(head) + 1]
        steps = folded_steps(nodes, self._state, needed=ends)
        for block in removed:
            steps = _without(steps, spans[block])
        self._trunk = Program(steps, [head])
        starts = {block: self._trunk.position.get(spans[block].input, -1) + 1 for block in candidates}
        self._branches = [
            (start, block, Program(_without(steps[start:], spans[block]), [head]))
            for block, start in sorted(starts.items(), key=lambda item: item[1])
        ]

    def _start(self, batch: Tensor) -> Values:
        # The graph's shapes are fixed, so a short batch is filled up with repeats.
        return {self._graph.input: batch[torch.arange(shape_of(self._graph.input)[0]) % len(batch)]}

    def trunk(self, batch: Tensor) -> Tensor:
        features: Tensor = self._trunk.run(self._start(batch), self._state)[self._head]
        return features

    def run(self, batch: Tensor) -> dict[Block | None, Tensor]:
        values, done = self._start(batch), 0
        features: dict[Block | None, Tensor] = {}
        for start, block, branch in self._branches:
            self._trunk.run(values, self._state, done, start)
            features[block], done = branch.run(forked(values), self._state)[self._head], start
        features[None] = self._trunk.run(values, self._state, done)[self._head]
        return {block: found[: len(batch)] for block, found in features.items()}


def _without(steps: list[Step], span: Span) -> list[Step]:
    """Replace a block's steps by the identity."""
    return [
        Step(span.output, torch.Tensor.detach, (span.input,)) if step.node is span.output else step
        for step in steps
        if step.node is span.output or step.node not in span.nodes
    ]
