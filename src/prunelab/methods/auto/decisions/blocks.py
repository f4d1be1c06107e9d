"""Removing residual blocks. A place is a block, which has one unit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.fx import Node

from prunelab.data.batch import Batch
from prunelab.methods.auto.analysis import Analysis, Widths
from prunelab.methods.auto.curves import LossCurve
from prunelab.methods.auto.decisions.decision import Decision, Evidence
from prunelab.structure.blocks.finding import Block
from prunelab.structure.channels.cost_model import Remainder
from prunelab.structure.edits.kinds import Edit
from prunelab.structure.graph.capturing import operation
from prunelab.structure.graph.gradients import Watcher
from prunelab.structure.graph.linear_ops import LinearOp
from prunelab.structure.modules.running import inside
from prunelab.support import distributed
from prunelab.tasks.task import real_entries

# The repair makes up for about half of the constant that a removed block added.
CONSTANT_LEFT = 0.5


class RemoveBlocks(Decision):
    keeps_stock = True

    def __init__(self, analysis: Analysis) -> None:
        super().__init__(analysis)
        self._blocks = [
            block
            for block in analysis.block_map.blocks
            if analysis.options.depth
            and not any(analysis.protected.intersection(module.modules()) for module in block.modules)
            and self._last_ops(block)
            and (analysis.stock is None or analysis.stock.admits([block.removal(analysis.model)]))
        ]
        places = analysis.map.terms.places
        held = [[any(inside(place, name) for name in names) for place in places] for names in self.layers()]
        self._terms = np.array(held, float).reshape(-1, len(places))
        # For a block that ends in a normalisation: each batch's loss if its output were its input.
        self._skipping: dict[Block, list[float]] = {}

    def layers(self) -> list[Sequence[str]]:
        return [[self.analysis.names[module] for module in block.modules] for block in self._blocks]

    def levels(self, widths: Widths) -> list[np.ndarray]:
        return [np.array([1, 0]) for _ in self._blocks]

    def curves(self, evidence: Evidence) -> list[LossCurve]:
        def loss(block: Block) -> float:
            readers = filter(None, (evidence.reader(op.node) for op in self._last_ops(block)))
            branches = sum(reader.variation + CONSTANT_LEFT * reader.constant for reader in readers)
            return max(branches, float(np.mean(distributed.in_order(self._skipping.get(block, [])) or 0.0)))

        return [LossCurve(np.zeros(1, int), np.array([0.0, loss(block)])) for block in self._blocks]

    def watchers(self, twin_of: Mapping[Node, Node]) -> list[Watcher]:
        """Watch each block that ends in a normalisation, which goes with it and is not in the branch's loss."""
        found = []
        for block in self._blocks:
            span = block.span
            if span and operation(span.output) in ("layer_norm", "rms_norm"):
                # The backward pass reaches a block's output before its input.
                held: list[tuple[Tensor, Tensor]] = []
                found.append(Watcher(twin_of[span.output], lambda _, y, g, __, held=held: held.append((y, g))))  # type: ignore[misc]
                losses = self._skipping.setdefault(block, [])
                found.append(Watcher(twin_of[span.input], partial(_record_skip_loss, held, losses)))
        return found

    def leaves(self, remainder: Remainder, levels: np.ndarray) -> Remainder:
        return replace(remainder, shares=remainder.shares * ((levels == 0) @ self._terms == 0))

    def edits(self, levels: np.ndarray, curves: Sequence[LossCurve]) -> list[Edit] | None:
        # From the last block, since deleting one renumbers those after it.
        return [block.removal(self.analysis.model) for block in reversed(self._gone(levels))]

    def limits(self) -> list[tuple[np.ndarray, int]]:
        """Let each stage keep one block."""
        found = []
        for stage in self.analysis.block_map.stages:
            places = [self._blocks.index(block) for block in stage.blocks if block in self._blocks]
            found.append((np.array(places, int), len(stage.blocks) + stage.fixed - 1))
        return found

    def record(self, levels: np.ndarray) -> dict[str, Any]:
        return {"rounds": [{"removed": block.name} for block in self._gone(levels)]}

    def _gone(self, levels: np.ndarray) -> list[Block]:
        return [block for block, level in zip(self._blocks, levels, strict=True) if not level]

    def _last_ops(self, block: Block) -> list[LinearOp]:
        """Find the operations whose outputs the block adds to its input: the last before each sum."""
        nodes = block.span.nodes if block.span else frozenset()
        by_node = {node: op for node, op in self.analysis.ops.items() if node in nodes}
        ends = []
        for op in by_node.values():
            node = op.node
            while (
                node in nodes and operation(node) != "add" and node.users and (node is op.node or node not in by_node)
            ):
                node = list(node.users)[-1]
            if operation(node) == "add":
                ends.append(op)
        return ends


def _record_skip_loss(
    held: list[tuple[Tensor, Tensor]], losses: list[float], _: Tensor, x: Tensor, __: Tensor, batch: Batch
) -> None:
    y, gradient = held.pop()
    change, real = (y - x).float(), real_entries(y, batch)
    constant = (change * real).flatten(0, -2).sum(0) / real.flatten(0, -2).sum(0)
    effects = gradient * (change - (1 - CONSTANT_LEFT**0.5) * constant)
    losses.append(float(effects.reshape(len(batch), -1).sum(1).square().mean()))
