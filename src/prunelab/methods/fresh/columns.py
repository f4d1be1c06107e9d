"""Choosing a table's columns for a fresh network, by backward elimination.

Trees rank a column by what it tells them, and a small network can use other columns than they. So a network trains on
more of the trees' best than fit, and loses one at a time the column that it misses least.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from prunelab.data import Feed
from prunelab.methods import Problem
from prunelab.methods.fresh.network import MlpShape, input_size
from prunelab.methods.fresh.rows import balanced_feed, settings_for_rows, with_swapped_values
from prunelab.methods.meters import Meters
from prunelab.support import distributed
from prunelab.training import Hook, Turn

# The share of the steps that choose, if they are so many at least.
CHOOSING, FEWEST_STEPS = 0.3, 300
# So many further columns compete, in a network of at most this width.
FURTHER, WIDEST = 16, 32
# The share of those steps before the first column goes.
FIRST_CUT = 0.25
JUDGED_ROWS = 8192


class Elimination(Hook):
    """A hook that closes `count` of a network's inputs, evenly over the steps. `closed` has them in that order."""

    remembered = ("closed", "open")

    def __init__(self, network: nn.Module, feed: Feed, count: int, steps: int) -> None:
        self._network, self._feed = network, feed
        self._due = set(np.linspace(FIRST_CUT * steps, steps - 1, count).astype(int).tolist())
        self.closed: list[int] = []
        self.open = torch.ones_like(feed.example()[0])

    def after_step(self, step: int) -> None:
        if step in self._due:
            self.closed.append(self._open_by_use()[-1])
            self.open[self.closed[-1]] = 0

    def ranking(self) -> list[int]:
        """Return all inputs, with the most useful first."""
        return [*self._open_by_use(), *reversed(self.closed)]

    @torch.no_grad()
    def _open_by_use(self) -> list[int]:
        inputs, labels = self._feed.take(torch.randint(len(self._feed), (JUDGED_ROWS,)))

        def loss_without(column: int) -> float:
            # Each row gets another's value, so the column keeps its distribution and loses its meaning.
            shuffled = inputs * self.open
            shuffled[:, column] = shuffled[:, column].roll(1)
            return float(cross_entropy(self._network(shuffled).float(), labels))

        remaining = [column for column in range(len(self.open)) if column not in self.closed]
        return distributed.from_rank_zero(sorted(remaining, key=loss_without, reverse=True))


def with_chosen_columns(problem: Problem, shape: MlpShape, steps: int) -> tuple[MlpShape, int]:
    """Return the shape with a better ranking of its inputs, and how many of the steps are left."""
    choosing, count = int(CHOOSING * steps), min(shape.inputs + FURTHER, input_size(problem))
    if not shape.ranking or count == shape.inputs or choosing < FEWEST_STEPS:
        return shape, steps
    columns, width = shape.ranking[:count], min(shape.widths[0], WIDEST)
    network = nn.Sequential(
        nn.Linear(count, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, shape.widths[-1])
    ).to(problem.train.device)
    feed = balanced_feed(problem, torch.cat([x[:, list(columns)] for x, _ in problem.train.batches()]))
    elimination = Elimination(network, feed, count - shape.inputs, choosing)

    def loss(_: object, x: Tensor, classes: Tensor) -> Tensor:
        return cross_entropy(network(with_swapped_values(x) * elimination.open).float(), classes)

    # The rate stays up, so that the network goes on adapting to each loss of a column.
    turn = Turn(feed, replace(settings_for_rows(problem), schedule="constant"), hooks=[elimination])
    problem.trainer.take_turns(network, choosing, loss, [turn], keep_zeros=False, label="Choosing columns")
    ranking = (*(columns[number] for number in elimination.ranking()), *shape.ranking[count:])
    return replace(shape, ranking=ranking), steps - choosing


def within_flash(problem: Problem, meters: Meters, shape: MlpShape) -> MlpShape | None:
    """Return the shape with as many of its inputs as fit, since some columns take more flash than others."""
    if "flash" not in meters.resources:
        return shape
    for inputs in range(shape.inputs, 0, -1):
        network = replace(shape, inputs=inputs).untrained(problem)
        if meters.admits(network):
            return replace(shape, inputs=inputs, measured=network.measured)
    return None
