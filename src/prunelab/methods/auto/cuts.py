"""All of a model's possible cuts, as one problem for the allocation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.fx import Node

from prunelab.methods.auto.allocation import Choices, Plan
from prunelab.methods.auto.analysis import Analysis
from prunelab.methods.auto.curves import Curve, Reader
from prunelab.methods.auto.decisions import DECISIONS, Decision, Evidence
from prunelab.repair.calibration import Calibration
from prunelab.repair.statistics import collect_statistics
from prunelab.structure.cost_model import Remainder
from prunelab.structure.edits import Edit
from prunelab.structure.graph import capture
from prunelab.structure.linear_ops import find_linear_ops
from prunelab.structure.running import inside
from prunelab.training.journal import State

Estimators: TypeAlias = Mapping[str, Callable[[Remainder], np.ndarray]]


class Cuts:
    """The places of every kind of cut, in one list. Their losses are measured when they are first needed."""

    def __init__(self, analysis: Analysis, calibration: Calibration) -> None:
        self.analysis, self.calibration = analysis, calibration
        self._decisions = [kind(analysis) for kind in DECISIONS]
        by_kind = [decision.layers() for decision in self._decisions]
        self._parts = [slice(*ends) for ends in pairwise(accumulate(map(len, by_kind), initial=0))]
        self._layers = [layers for places in by_kind for layers in places]
        self._removable = np.array([levels[-1] == 0 for levels in self._levels(1)], bool)
        # [p, q] says that place q goes when place p does.
        self._within = np.array(
            [
                [
                    p != q and bool(inner) and self._removable[p] and all(_among(each, outer) for each in inner)
                    for q, inner in enumerate(self._layers)
                ]
                for p, outer in enumerate(self._layers)
            ],
            bool,
        ).reshape(len(self._layers), len(self._layers))
        self._curves: list[Curve] = []

    def choices(self, channel_multiple: int, estimators: Estimators, depth_discount: float = 0.0) -> Choices:
        """The problem to solve. Before `measure`, all losses are zero.

        Each layer after a cut is taken to make up for the share `depth_discount` of its loss.
        """
        levels, analysis = self._levels(channel_multiple), self.analysis
        losses = [curve.losses[::-1] for curve in self._curves] or [np.zeros(each[0] + 1) for each in levels]
        for place, cut in enumerate(self._layers):
            later = analysis.layers_after(_among(layer, cut) for layer in analysis.layers)
            losses[place] = losses[place] * (1 - depth_discount) ** later
        count = int((~self._removable).sum())

        def sizes(counts: np.ndarray, gone: np.ndarray) -> dict[str, np.ndarray]:
            shape = np.broadcast_shapes(counts.shape[:-1], gone.shape[:-1])
            both = [np.broadcast_to(each, (*shape, each.shape[-1])) for each in (counts, ~gone)]
            remainder = self.remainder(np.concatenate(both, -1))
            return analysis.costs.sizes(remainder) | {kind: each(remainder) for kind, each in estimators.items()}

        limits = [(places + part.start - count, most) for each, part in self._each() for places, most in each.limits()]
        blocks = np.array([each[0] for each in losses[count:]], float)
        return Choices(losses[:count], levels[:count], blocks, self._within[count:, :count], limits, sizes)

    def remainder(self, levels: np.ndarray) -> Remainder:
        remainder = self.analysis.costs.whole()
        for decision, part in self._each():
            remainder = decision.leaves(remainder, levels[..., part])
        return remainder

    def measure(self) -> None:
        if hasattr(self, "graph"):
            return
        model = self.analysis.model
        self.graph = capture(model, next(iter(self.calibration)))
        found = self.analysis.job.trainer.journal.once("Pricing", self._measured)
        self._curves = [Curve(order.cpu().numpy(), losses.cpu().numpy()) for order, losses in found["curves"]]
        self.sampled = {(model.get_submodule(name), key): each for (name, key), each in found["sampled"].items()}

    def edits(self, plan: Plan) -> list[Edit] | None:
        """The edits that make the plan, or None if a place failed its check and the plan must be made again."""
        edits: list[Edit] = []
        for decision, part in self._each():
            if (own := decision.edits(self._alive(plan)[part], self._curves[part])) is None:
                return None
            edits += own
        return edits

    def record(self, plan: Plan) -> dict[str, Any]:
        """Entries for the result's details, in the form that the other methods have."""
        return {k: v for decision, part in self._each() for k, v in decision.record(self._alive(plan)[part]).items()}

    def _each(self) -> Iterator[tuple[Decision, slice]]:
        return zip(self._decisions, self._parts, strict=True)

    def _levels(self, channel_multiple: int) -> list[np.ndarray]:
        return [levels for decision in self._decisions for levels in decision.levels(channel_multiple)]

    def _alive(self, plan: Plan) -> np.ndarray:
        """The plan's levels, with 0 for each place that goes with another."""
        levels = np.concatenate([plan.counts, ~plan.gone])
        alive: np.ndarray = levels * (self._removable | ~self._within[levels == 0].any(0))
        return alive

    def _measured(self) -> State:
        analysis, graph, ledger = self.analysis, self.graph, self.analysis.map.ledger
        batched = dict(zip([analysis.graph.input, *analysis.graph.nodes], [graph.input, *graph.nodes], strict=False))
        by_owner = {op.owner: op for op in find_linear_ops(graph)}
        ops = {node: by_owner[op.owner] for node, op in analysis.ops.items() if op.owner in by_owner}
        others = [each for each in ledger.consumers if each.node not in ops and each.source in analysis.graph.fed]
        unfitted = {(batched[each.source], each.axis) for each in others}
        found = collect_statistics(graph, list(ops.values()), unfitted, self.calibration)
        sampled = {(analysis.names[op.owner[0]], op.owner[1]): each.sampled for op, each in found.moments.items()}

        @cache
        def reader(node: Node) -> Reader | None:
            return Reader.of(ops[node], found.moments.pop(ops[node])) if ops.get(node) in found.moments else None

        unit_losses = np.zeros(analysis.map.unit_count)
        for each in others:
            if (losses := found.plain.get((batched[each.source], each.axis))) is not None:
                np.add.at(unit_losses, analysis.map.unit_of[ledger.ids(each.source, each.axis)], losses.cpu().numpy())
        curves = [curve for decision in self._decisions for curve in decision.curves(Evidence(reader, unit_losses))]
        tensors = [(torch.from_numpy(curve.order), torch.from_numpy(curve.losses)) for curve in curves]
        return {"curves": tensors, "sampled": sampled}


def _among(name: str, modules: Sequence[str]) -> bool:
    return any(inside(name, module) for module in modules)
