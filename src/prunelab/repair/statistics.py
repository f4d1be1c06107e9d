"""One pass forward and back over the calibration inputs: what each operation sees, and how much its outputs matter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from prunelab.data.batch import Batch
from prunelab.repair.calibration import Calibration
from prunelab.structure.graph.capturing import Graph
from prunelab.structure.graph.gradients import Watcher, probing_passes
from prunelab.structure.graph.linear_ops import LinearOp, Owner, find_linear_ops
from prunelab.structure.graph.moments import Moments
from prunelab.structure.graph.program import gram_of
from prunelab.structure.modules.outputs import without_fixed
from prunelab.support import distributed
from prunelab.support.console import progress
from prunelab.tasks import Task

TEMPERATURE = 8.0
# Positions count in proportion to this power of their squared gradient.
EMPHASIS = 0.5
# An operation's importance is kept for the batches that hold this many positions.
MOST_POSITIONS = 2**20
ROWS_PER_COLUMN, FEWEST_ROWS = 12, 2**15
# A fit holds about this many tensors with a value for each row and output.
OUTPUT_COPIES = 6
MOST_ROW_VALUES = 3 * 2**25


def rows_wanted(op: LinearOp, per_column: int) -> int:
    held = max(op.columns * op.groups, OUTPUT_COPIES * op.width)
    # A group of a depthwise convolution has few columns, and needs few rows.
    return min(max(per_column * op.columns, FEWEST_ROWS // min(op.groups, 8)), MOST_ROW_VALUES // held)


def sampled(importance: Tensor, count: float, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    """Draw about `count` positions, the more important ones more often. Also return the chance that each had."""
    chance = (importance * count / importance.sum()).clamp(max=1) if count < len(importance) else importance.sign()
    positions = (torch.rand(len(chance), generator=generator).to(chance) < chance).nonzero()[:, 0]
    return positions, chance[positions]


@dataclass(frozen=True)
class Statistics:
    """What one pass found.

    `importance` has, for each operation and batch, how much each position counts, with a mean of about 1.
    `plain` has, for each (node, axis) that was asked for, the loss of setting each of its channels to zero.
    """

    moments: dict[LinearOp, Moments]
    importance: dict[LinearOp, list[Tensor]]
    plain: dict[tuple[Node, int], Tensor]


def damped(sensitivity: Tensor) -> Tensor:
    """Raise the diagonal in place, so that no direction of the outputs seems free because few probes reached it."""
    sensitivity.diagonal().mul_(1.05).add_(1e-4 * float(sensitivity.diagonal().mean()) + 1e-60)
    return sensitivity


def collect_statistics(
    graph: Graph,
    priced: Collection[Owner],
    others: Collection[tuple[Node, int]],
    calibration: Calibration,
    task: Task,
    further: Sequence[Watcher] = (),
) -> Statistics:
    """Measure the importance of every linear operation's positions, and the moments of those that are `priced`.

    The `further` watchers see the same passes: of several ranks, those on this one's share of the batches.
    """
    ops = find_linear_ops(graph)
    found = Statistics({op: Moments() for op in ops if op.owner in priced}, {op: [] for op in ops}, {})
    count = len(calibration) * calibration.size
    too_few = len(calibration) < distributed.world_size()
    with distributed.alone(too_few):
        own = distributed.share_of(range(len(calibration)))

    def observe(op: LinearOp, x: Tensor, y: Tensor, gradient: Tensor, batch: Batch) -> None:
        g, real = op.outputs(gradient).float(), op.unpadded(batch)
        importance = (torch.linalg.vector_norm(g, dim=1).square() + 1e-30) ** EMPHASIS
        counted = slice(None) if real is None else real
        importance = (importance / importance[counted].mean() + 0.05) * (1 if real is None else real)
        if own[len(found.importance[op])] * len(importance) < MOST_POSITIONS:
            found.importance[op].append(importance.half())
        if op not in found.moments:
            return
        moments = found.moments[op]
        positions, chance = sampled(importance, rows_wanted(op, ROWS_PER_COLUMN) / len(calibration))
        moments.add_weighted(op.rows(x, positions)[0], importance[positions] / chance)
        moments.sensitivity += gram_of(g[positions] * chance[:, None].rsqrt()) / count
        if op.weight.ndim > 2 or (y.ndim > 2 and len(y) == calibration.size):
            values = op.outputs(y).float()
            effects = (torch.einsum("pc,pc->p", g, values) - g @ values[counted].mean(0)).view(calibration.size, -1)
            moments.squared_sums += float(effects.sum(1).square().sum())
            moments.summed_squares += float(effects.square().sum())

    def observe_plainly(key: tuple[Node, int], x: Tensor, gradient: Tensor) -> None:
        effects = (without_fixed(x) * gradient).movedim(key[1], -1).float()
        per_input = effects.reshape(len(effects) if effects.ndim > 1 else 1, -1, effects.shape[-1]).sum(1)
        found.plain[key] = found.plain.get(key, 0.0) + per_input.square().sum(0) / count

    watchers = [Watcher(op.node, partial(observe, op), op.source) for op in ops]
    watchers += [Watcher(key[0], lambda _, y, g, __, key=key: observe_plainly(key, y, g)) for key in others]  # type: ignore[misc]
    watchers += further
    with distributed.alone(too_few):
        with distributed.seeded_share(len(calibration)) as numbers:
            batches = (batch for _, batch in zip(numbers, calibration.batches(own), strict=True))
            shown = progress(batches, "Measuring sensitivity", len(own))
            probing_passes(graph, watchers, shown, task.softened(TEMPERATURE).probe)
        for moments in found.moments.values():
            moments.flush()
        return _merged(found, len(calibration))


def _merged(own: Statistics, batches: int) -> Statistics:
    """Add up all ranks' statistics. Only an operation that every batch reached has moments."""
    whole = {op: each for op, each in own.moments.items() if sum(distributed.all_gather(each.batches)) == batches}
    for moments in whole.values():
        moments.add_other_ranks()
    return Statistics(
        {op: each for op, each in whole.items() if each.weight},
        {op: distributed.in_order(each) for op, each in own.importance.items()},
        {key: distributed.all_reduce(each) for key, each in own.plain.items()},
    )
