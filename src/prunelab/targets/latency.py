"""Time as a resource: a plan's is the sum of its layers' measured times."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch.fx import Node

from prunelab.structure.channels.cost_model import Remainder
from prunelab.structure.channels.layer_rules import loses_whole_groups
from prunelab.structure.cost import LayerShape
from prunelab.structure.graph.capturing import operation, shape_of
from prunelab.structure.graph.linear_ops import LinearOp, find_linear_ops
from prunelab.targets.deployed import Deployed
from prunelab.targets.target import PlanSpace, Resource, Target, TimedTarget
from prunelab.targets.timing import Timed, interleaved

# A plan's time, as the sum of its layers' measured times.
#
# Each layer has a table over the widths that its input and its output can have. Where an input joins several channel
# groups, the table has a selection of its widths, and the others are interpolated. A smaller input and a split scale
# that time, by factors that are measured at the layer's full widths.

# Two factors take at least this share of the layer's time more than their FLOPs say.
LEAST_SPLIT_OVERHEAD = 0.03
BY_TOKEN = {"linear", "layer_norm", "dropout"}


class LatencyTable:
    def __init__(self, space: PlanSpace, target: TimedTarget) -> None:
        self._costs, deps = space.costs, space.costs.map.deps
        self._ops = find_linear_ops(deps.graph)
        self._widths, self._terms = space.costs.widths_of(self._ops), space.costs.terms_of(self._ops)
        space = with_unread_tokens(space, target)
        reach, most = space.reach(), min(space.most_widths, target.most_widths)
        axes, grids = layer_grids(replace(space, reach=lambda: reach, most_widths=most))
        in_int8 = [op.name in space.integer for op in self._ops]
        shapes = [_shape_as_run(op, space) for op in self._ops]
        # A layer that a plan may shrink or split is also timed on a quarter of its positions, or as two factors.
        shrinks, splits = (np.atleast_2d(each)[:, self._terms].min(0) < 1 for each in (reach.positions, reach.factored))
        quarters = [shape.quartered() if may else shape for shape, may in zip(shapes, shrinks, strict=True)]
        pairs = [_half_flops_factors(shape) if may else () for shape, may in zip(shapes, splits, strict=True)]
        wanted: dict[bool, list[LayerShape]] = {False: [], True: []}
        for integer, grid, shape, quarter, pair in zip(in_int8, grids, shapes, quarters, pairs, strict=True):
            wanted[integer] += [*chain(*grid), shape, quarter, *pair]
        seconds = {integer: target.layer_seconds(dict.fromkeys(each), integer) for integer, each in wanted.items()}
        # For each layer, as shares of its time: what does not fall with its positions, and what a split adds.
        self._fixed, self._overhead = np.zeros((2, len(self._ops)))
        for number, (integer, shape, quarter, pair) in enumerate(zip(in_int8, shapes, quarters, pairs, strict=True)):
            left = quarter.flops / shape.flops
            if left < 1:
                self._fixed[number] = np.clip(_excess_time([quarter], shape, seconds[integer]) / (1 - left), 0, 1)
            self._overhead[number] = max(_excess_time(pair, shape, seconds[integer]), LEAST_SPLIT_OVERHEAD)
        # (layers, input widths, output widths), with a last row and column to spare for the interpolation.
        self._tables = np.zeros((len(grids), most + 1, most + 1))
        for table, grid, integer in zip(self._tables, grids, in_int8, strict=True):
            table[: len(grid), : len(grid[0])] = [[seconds[integer][shape] for shape in row] for row in grid]
        # For inputs and for outputs, (layers, any width): where a width lies among the table's, as a fractional index.
        every = np.arange(max(each.max(initial=0) for each in self._widths(reach)) + 1)
        self._places = [
            np.array([np.interp(every, each[side], range(len(each[side]))) for each in axes]).reshape(-1, len(every))
            for side in (0, 1)
        ]
        # Products without a weight of their own, as in attention, are priced at the layers' mean speed.
        nodes, whole_model = {op.node for op in self._ops}, space.costs.whole()
        self._others = np.array([node not in nodes for node, _, _ in deps.products], bool)
        flops = space.costs.products(whole_model)[~self._others].sum()
        self._per_flop = float(self._layer_seconds(whole_model) / flops) if flops else 1e-10

    def seconds(self, remainder: Remainder) -> np.ndarray:
        others = self._costs.products(remainder)[..., self._others].sum(-1)
        total: np.ndarray = self._layer_seconds(remainder) + self._per_flop * others
        return total

    def _layer_seconds(self, remainder: Remainder) -> np.ndarray:
        """Sum the layers' times, each interpolated bilinearly in its table."""
        inputs, outputs = self._widths(remainder)
        layer = np.arange(len(self._ops))
        down, row = np.modf(self._places[0][layer, inputs])
        across, column = np.modf(self._places[1][layer, outputs])
        seconds = sum(
            self._tables[layer, row.astype(int) + i, column.astype(int) + j] * abs(1 - i - down) * abs(1 - j - across)
            for i in (0, 1)
            for j in (0, 1)
        )
        positions, factored = remainder.positions[..., self._terms], remainder.factored[..., self._terms]
        scale = (positions + self._fixed * (1 - positions)) * (factored + self._overhead * (factored < 1))
        total: np.ndarray = (seconds * scale * (inputs > 0)).sum(-1)
        return total


def layer_grids(space: PlanSpace) -> tuple[list[tuple[list[int], list[int]]], list[list[list[LayerShape]]]]:
    """Return each layer's input and output widths that are to be timed, and its shape at each pair of them."""
    deps = space.costs.map.deps
    ops, most = find_linear_ops(deps.graph), space.most_widths
    inputs, outputs = space.costs.widths_of(ops)(space.reach())
    axes, grids = [], []
    for number, op in enumerate(ops):
        shape, seen = _shape_as_run(op, space), inputs[:, number] > 0
        whole = op.groups > 1 and loses_whole_groups(op.groups, deps.ids(op.source, 1))
        # The two widths of a depthwise layer, or of one that reads what it adds to, move together.
        tied = np.array_equal(inputs[seen, number] * shape.outputs, outputs[seen, number] * shape.inputs)
        rows = _sampled_widths(inputs[seen, number], most)
        columns = _sampled_widths(outputs[seen, number], most)[-1 if tied else 0 :]
        axes.append((rows, columns))
        grids.append(
            [[shape.with_widths(i, i * o // shape.inputs if tied else o, whole) for o in columns] for i in rows]
        )
    return axes, grids


def with_unread_tokens(space: PlanSpace, target: Target) -> PlanSpace:
    """Add the operations that the target's export runs on the first token alone, as a head reads no other."""
    found: set[Node] = set()
    for node in reversed(space.costs.map.deps.graph.nodes) if target.drops_unread_tokens else ():
        is_by_token = operation(node) in BY_TOKEN or torch.Tag.pointwise in getattr(node.target, "tags", ())
        readers = [each for each in node.users if operation(each) != "select" or each.args[1:] != (1, 0)]
        if is_by_token and len(shape_of(node)) == 3 and found.issuperset(readers):
            found.add(node)
    return replace(space, on_one_token=found)


def _shape_as_run(op: LinearOp, space: PlanSpace) -> LayerShape:
    return replace(LayerShape.of(op), size=(1,)) if op.node in space.on_one_token else LayerShape.of(op)


def _half_flops_factors(shape: LayerShape) -> tuple[LayerShape, ...]:
    """Return a layer's two low-rank factors, with about half of its FLOPs, at a rank that runtimes are fast at."""
    columns = math.prod(shape.weight_shape[1:])
    return shape.factors(16 * max(1, round(shape.outputs * columns / (shape.outputs + columns) / 32)))


def _excess_time(parts: Sequence[LayerShape], whole: LayerShape, seconds: Mapping[LayerShape, float]) -> float:
    """Return how much longer the parts take than their FLOPs say, as a share of the whole's time."""
    return sum(seconds[part] / max(seconds[whole], 1e-9) - part.flops / whole.flops for part in parts)


def _sampled_widths(widths: np.ndarray, most: int) -> list[int]:
    """Return the distinct widths in rising order, or an evenly spaced selection of at most `most`."""
    distinct = np.unique(widths)
    if len(distinct) > most:
        wanted = np.linspace(distinct[0], distinct[-1], most)
        distinct = np.unique(distinct[np.abs(distinct - wanted[:, None]).argmin(1)])
    return [int(width) for width in distinct]


class Latency(Resource):
    """Time, as a share of the original's. The two are timed in turns, so that drift in the machine cancels."""

    start, near, noisy = 1.0, 0.965, True
    target: TimedTarget

    def size_of(self, count: float) -> float:
        return count / self._original_ms

    def estimator(self, space: PlanSpace) -> Callable[[Remainder], np.ndarray]:
        return LatencyTable(space, self.target).seconds

    def measure(self, deployed: Deployed) -> float:
        before, after = interleaved([self._original, self.target.draft(deployed)], self.target.timing.seconds)
        return after.median / before.median

    def confirm(self, deployed: Deployed) -> float:
        before, after = interleaved(list(map(self.target.timed, (self.original, deployed))), self.target.timing.seconds)
        self._original_ms = before.median
        return after.median / before.median

    def as_budget(self, size: float) -> str:
        return f"latency={math.ceil(100 * size)}%, or {size * self._original_ms:.3g} ms, as measured"

    @cached_property
    def _original(self) -> Timed:
        return self.target.draft(self.original)

    @cached_property
    def _original_ms(self) -> float:
        return interleaved([self.target.timed(self.original)], self.target.timing.seconds)[0].median
