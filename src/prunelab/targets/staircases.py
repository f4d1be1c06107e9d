"""A plan's time, as the sum of its layers' measured times.

Each layer has a table over the widths that its input and its output can have. Where an input joins several channel
groups, the table has a selection of its widths, and the others are interpolated.
"""

import numpy as np

from prunelab.structure.channels.layer_rules import loses_whole_groups
from prunelab.structure.cost_model import Remainder
from prunelab.structure.layer_shapes import LayerShape
from prunelab.structure.linear_ops import find_linear_ops
from prunelab.targets.target import PlanSpace, TimedTarget

MOST_WIDTHS = 12


class Staircases:
    def __init__(self, space: PlanSpace, target: TimedTarget) -> None:
        self._costs, ledger = space.costs, space.costs.map.ledger
        self._ops = find_linear_ops(ledger.graph)
        self._widths = space.costs.widths_of(self._ops)
        inputs, outputs = self._widths(space.reach())
        # For each layer: its two axes' widths, and its shape at each pair of them.
        axes, grids = [], []
        for number, op in enumerate(self._ops):
            shape, seen = LayerShape.of(op), inputs[:, number] > 0
            whole = op.groups > 1 and loses_whole_groups(op.groups, ledger.ids(op.source, 1))
            # The two widths of a depthwise layer, or of one that reads what it adds to, move together.
            tied = np.array_equal(inputs[seen, number] * shape.outputs, outputs[seen, number] * shape.inputs)
            rows, columns = _selection(inputs[seen, number]), _selection(outputs[seen, number])[-1 if tied else 0 :]
            axes.append((rows, columns))
            grids.append(
                [[shape.with_widths(i, i * o // shape.inputs if tied else o, whole) for o in columns] for i in rows]
            )
        kinds = [op.name in space.integer for op in self._ops]
        seconds = {
            integer: target.layer_seconds(
                dict.fromkeys(
                    s for grid, kind in zip(grids, kinds, strict=True) if kind == integer for row in grid for s in row
                ),
                integer,
            )
            for integer in (False, True)
        }
        # (layers, input widths, output widths), with a last row and column to spare for the interpolation.
        self._tables = np.zeros((len(grids), MOST_WIDTHS + 1, MOST_WIDTHS + 1))
        for table, grid, integer in zip(self._tables, grids, kinds, strict=True):
            table[: len(grid), : len(grid[0])] = [[seconds[integer][shape] for shape in row] for row in grid]
        # (layers, any width): where a width lies among the table's, as a fractional index.
        every = np.arange(max(inputs.max(initial=0), outputs.max(initial=0)) + 1)
        self._places = [
            np.array([np.interp(every, each[side], range(len(each[side]))) for each in axes]).reshape(-1, len(every))
            for side in (0, 1)
        ]
        # Products without a weight of their own, as in attention, are priced at the layers' mean speed.
        nodes, whole_model = {op.node for op in self._ops}, space.costs.whole()
        self._others = np.array([node not in nodes for node, _, _ in ledger.products], bool)
        flops = space.costs.products(whole_model)[~self._others].sum()
        self._per_flop = float(self._of_layers(whole_model) / flops) if flops else 1e-10

    def seconds(self, remainder: Remainder) -> np.ndarray:
        others = self._costs.products(remainder)[..., self._others].sum(-1)
        total: np.ndarray = self._of_layers(remainder) + self._per_flop * others
        return total

    def _of_layers(self, remainder: Remainder) -> np.ndarray:
        inputs, outputs = self._widths(remainder)
        layer = np.arange(len(self._ops))
        down, row = np.modf(self._places[0][layer, inputs])
        across, column = np.modf(self._places[1][layer, outputs])
        seconds = sum(
            self._tables[layer, row.astype(int) + i, column.astype(int) + j] * abs(1 - i - down) * abs(1 - j - across)
            for i in (0, 1)
            for j in (0, 1)
        )
        total: np.ndarray = (seconds * (inputs > 0)).sum(-1)
        return total


def _selection(widths: np.ndarray) -> list[int]:
    """The distinct widths in rising order, or an even selection of them."""
    distinct = np.unique(widths)
    if len(distinct) > MOST_WIDTHS:
        wanted = np.linspace(distinct[0], distinct[-1], MOST_WIDTHS)
        distinct = np.unique(distinct[np.abs(distinct - wanted[:, None]).argmin(1)])
    return [int(width) for width in distinct]
