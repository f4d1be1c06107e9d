"""Closed-form repair: each linear operation of the pruned network is fitted to give what it gave in the original.

The fits go from input to output, so each also corrects the errors before it. Where the output is added to a residual
stream, the target is the original's sum. Where a ReLU follows, values that should be negative only have to be negative.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice

import torch
from torch import Tensor, nn

from prunelab.data import Feed
from prunelab.data.batch import Batch
from prunelab.repair.calibration import Calibration
from prunelab.repair.least_squares import LowRank, Regression, solve
from prunelab.repair.origins import Origin
from prunelab.repair.statistics import collect_statistics, rows_wanted, sampled
from prunelab.structure.graph.capturing import Graph, capture
from prunelab.structure.graph.folding import Lockstep
from prunelab.structure.graph.linear_ops import LinearOp, Owner, find_linear_ops
from prunelab.structure.graph.program import product
from prunelab.structure.modules.tensors import named_tensors, pruned_zeros
from prunelab.support import distributed
from prunelab.support.console import progress
from prunelab.support.memory import return_freed_memory
from prunelab.tasks import Task
from prunelab.training.journal import Journal, State

# One batch in so many is held out of each fit, to choose its ridge.
HELD_OUT = 5
ROWS_PER_COLUMN = 32
# A rough repair fits on this share of the usual rows.
ROUGH_ROWS = 0.2
# Early layers have large activations and many positions in each, so they are fitted on as many batches as fit in this.
MOST_BYTES = 3 * 2**29
FEWEST_BATCHES = 4


@dataclass(frozen=True)
class Pair:
    """An operation in the pruned model, the original's, and the outputs of that which are `kept`."""

    student: LinearOp
    teacher: LinearOp
    kept: Tensor


def repair(
    model: nn.Module,
    original: Graph,
    origins: Mapping[Owner, Origin],
    importance: Mapping[Owner, Sequence[Tensor]],
    calibration: Calibration,
    journal: Journal,
    low_ranks: Mapping[Owner, LowRank] | None = None,
    is_rough: bool = False,
) -> None:
    """Refit `model` in place.

    `importance` has, by operation of the original, how much each position of each early batch counts. The weights in
    `low_ranks` end with that rank, and the later layers make up for it. A rough repair saves time at some cost in the
    fit.
    """
    with distributed.alone(len(calibration) < distributed.world_size()):
        graph = capture(model, next(iter(calibration)))
        teacher_ops = {op.owner: op for op in find_linear_ops(original)}
        pairs = [
            Pair(op, teacher_ops[origin.owner], origin.outputs.to(op.weight.device))
            for op in find_linear_ops(graph)
            if (origin := origins.get(op.owner)) and origin.owner in teacher_ops
        ]
        student, teacher = Lockstep(graph), Lockstep(original)
        stage = journal.stage("Repairing", model)
        batches = iter(calibration)
        fitted = 0
        earlier = stage.resume()
        if earlier:
            fitted = earlier["fitted"]
            model.load_state_dict(earlier["model"])

        def so_far() -> State:
            return {"fitted": fitted, "model": model.state_dict()}

        masks: list[Batch | None] = []
        counts = _batch_counts(pairs, student, teacher, len(calibration))
        for number in progress(range(len(pairs) if fitted < len(pairs) else 0), "Repairing", len(pairs)):
            pair, generator = pairs[number], torch.Generator().manual_seed(number)
            student.advance(before=pair.student.node)
            teacher.advance(before=pair.teacher.node)
            for batch in islice(batches, counts[number] - len(masks)):
                if len(masks) in distributed.share_of(range(len(calibration))):
                    student.add(batch)
                    teacher.add(batch)
                masks.append(Batch.of(batch) if Batch.of(batch).padding else None)
            # After an interruption, the batches still take the same way through the layers that are fitted already.
            if number == fitted:
                wanted = rows_wanted(pair.teacher, ROWS_PER_COLUMN) * (ROUGH_ROWS if is_rough else 1)
                known = importance.get(pair.teacher.owner, ())
                every = list(_sample_positions(pair.teacher, wanted, known, masks, generator))
                held_out = max(len(every) // HELD_OUT, len(every) > 1)
                chosen = distributed.share_of(every)
                split = len(distributed.share_of(range(len(every) - held_out)))
                return_freed_memory()
                count = sum(len(positions) for positions, _ in every)
                if count:
                    _fit(pair, student, teacher, chosen, split, count, is_rough)
                low_rank = low_ranks.get(pair.student.owner) if low_ranks else None
                if low_rank:
                    low_rank.impose(pair.student, [values[pair.student.source] for values in student.batches], chosen)
                fitted += 1
                stage.save_if_due(so_far)
            teacher.advance(through=pair.teacher.normalised)
        stage.save(so_far)
    distributed.broadcast(named_tensors(model).values())


def _batch_counts(pairs: list[Pair], student: Lockstep, teacher: Lockstep, most: int) -> list[int]:
    """Return how many batches each fit has. A batch that has joined stays, so the counts never fall."""
    sizes = [student.bytes_at(pair.student.node) + teacher.bytes_at(pair.teacher.node) for pair in pairs]
    largest_ahead = reversed(list(accumulate(reversed(sizes), max)))
    return [min(most, max(FEWEST_BATCHES, distributed.world_size(), MOST_BYTES // size)) for size in largest_ahead]


def _sample_positions(
    op: LinearOp, wanted: float, importance: Sequence[Tensor], masks: Sequence[Batch | None], generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, for each batch, its share of the `wanted` positions and their weights. `masks` has those with padding."""
    even = op.weight.new_ones(op.positions, dtype=torch.float32)
    for number, mask in enumerate(masks):
        known = importance[number].to(even) if number < len(importance) else even
        real = None if mask is None else op.unpadded(mask)
        if real is not None:
            known = known * real
        positions, chance = sampled(known, wanted / len(masks), generator)
        yield positions, known[positions] / chance


def _fit(
    pair: Pair,
    student: Lockstep,
    teacher: Lockstep,
    chosen: Sequence[tuple[Tensor, Tensor]],
    held_out: int,
    count: int,
    is_rough: bool,
) -> None:
    """Refit one operation by ridge regression.

    `chosen` is for this rank's batches, which are held out from number `held_out` on. All ranks have `count` rows.
    """
    op, state = pair.student, pair.student.graph.state()
    ends = [0, *accumulate(len(positions) for positions, _ in chosen)]
    parts = [(slice(*ends[number : number + 2]), positions) for number, (positions, _) in enumerate(chosen)]

    def gathered(run: Lockstep, node: torch.fx.Node, kept: Tensor | None) -> Tensor:
        """Return the node's values at the chosen positions, as (n, outputs)."""
        pieces = zip(run.batches, chosen, strict=True)
        found = torch.cat([op.outputs(values[node])[positions] for values, (positions, _) in pieces])
        return (found if kept is None or len(kept) == found.shape[1] else found[:, kept]).float()

    def by_group(values: Tensor) -> Tensor:
        """Reshape (n, outputs) to (groups, n, a group's outputs)."""
        return torch.unflatten(values, 1, (op.groups, -1)).movedim(1, 0).contiguous()

    rows = op.weight.new_empty(op.groups, ends[-1], op.columns, dtype=torch.float32)
    for values, (part, positions) in zip(student.batches, parts, strict=True):
        rows[:, part] = op.rows(values[op.source], positions)
    # (n, outputs): the residual stream that the output is added to, and how far the teacher's is from it.
    skips: Tensor | float = 0.0
    drifts: Tensor | float = 0.0
    if op.skip and pair.teacher.skip:
        skips = gathered(student, op.skip, None)
        drifts = gathered(teacher, pair.teacher.skip, pair.kept) - skips
    teacher.advance(through=pair.teacher.normalised)
    (scale, shift), bias = op.affine(state), op.bias(state)
    # Targets and errors are taken after the normalisation, where the teacher's outputs are, and scaled back at the end.
    targets = gathered(teacher, pair.teacher.normalised, pair.kept)
    errors = by_group(targets - (shift + scale * bias))
    errors.sub_(product(rows, (op.matrix * scale[:, None]).view(op.groups, -1, op.columns).mT))
    squares = [float(torch.as_tensor(each).norm()) ** 2 for each in (errors, drifts, targets)]
    totals = distributed.all_reduce(torch.tensor(squares, dtype=torch.float64))
    if totals[:2].sum() <= 1e-8 * totals[2]:
        return
    # A channel that its normalisation has all but shut cannot make up for anything.
    typical = scale.square().mean() + 1e-30
    drifts = drifts * scale.square() / (scale.square() + 1e-2 * typical)
    inverse = by_group((scale / (scale.square() + 1e-6 * typical))[None])
    if op.skip and pair.teacher.skip:
        errors += by_group(drifts)
    slack = by_group((targets + drifts + skips).neg_().clamp_(min=0)).mul_(inverse.abs()) if op.rectifier else None
    split, has_offset = ends[held_out], op.offset is not None
    weights = torch.cat([weights for _, weights in chosen])
    del targets, drifts, skips
    problem = Regression(rows, weights, split, errors.mul_(inverse), by_group(scale[None]), has_offset, slack, count)
    change, constant = solve(replace(problem, is_rough=is_rough), pruned_zeros([op.matrix])[0])
    if change.isfinite().all() and constant.isfinite().all():
        op.add(change)
        op.shift(constant)


@dataclass
class Repairer:
    """Refits cut versions of one original. The first refit measures how much each of its outputs matters."""

    original: nn.Module
    train: Feed
    flops: int
    task: Task
    seed: int
    _measured: tuple[Calibration, Graph, dict[Owner, list[Tensor]]] | None = None

    def refit(self, model: nn.Module, origins: dict[Owner, Origin], journal: Journal) -> None:
        """Refit a cut model in place, starting from its own weights."""
        calibration, graph, importance = self._measured = self._measured or self._measure(journal)
        with torch.no_grad():
            repair(model, graph, origins, importance, calibration, journal)

    def _measure(self, journal: Journal) -> tuple[Calibration, Graph, dict[Owner, list[Tensor]]]:
        calibration = Calibration.of(self.original, self.train, self.flops, self.task, self.seed, None)
        graph = capture(self.original, next(iter(calibration)))
        names = {module: name for name, module in self.original.named_modules()}

        def by_name() -> dict[tuple[str, str], list[Tensor]]:
            found = collect_statistics(graph, (), (), calibration.for_gradients(), self.task)
            return {(names[op.owner[0]], op.owner[1]): each for op, each in found.importance.items()}

        found = journal.once("Measuring sensitivity", by_name, shared=True)
        return calibration, graph, {(self.original.get_submodule(name), key): x for (name, key), x in found.items()}
