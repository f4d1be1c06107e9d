"""Closed-form repair. From input to output, each op is fitted so that what it gives in the pruned network is
what it gave in the original. Each fit so also corrects the errors before it.

Where the output is added to a residual stream, the aim is the original's sum. Where a ReLU follows, values that
should be negative only have to be negative.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunelab.console import progress
from prunelab.repair.calibration import Calibration
from prunelab.repair.statistics import gram_of, precision_for
from prunelab.structure.graph import Graph, capture
from prunelab.structure.linear_ops import LinearOp, Owner, find_linear_ops, inference_state
from prunelab.structure.program import Program, Step
from prunelab.structure.spilling import activations
from prunelab.structure.weights import pruned_zeros
from prunelab.training.journal import Journal, State

# Each pulls the weights towards those that they had. Held-out batches choose among them, and no change at all.
RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
HELD_OUT = 5
RECTIFIER_ROUNDS = 3


@dataclass(frozen=True)
class Origin:
    """What an op was in the original: its weight's owner, and the outputs that it has kept."""

    owner: Owner
    outputs: Tensor


def repair(
    model: nn.Module,
    original: Graph,
    origins: Mapping[Owner, Origin],
    sampled: Mapping[Owner, list[tuple[Tensor, Tensor]]],
    calibration: Calibration,
    journal: Journal,
) -> None:
    """`sampled` has, for each of the original's ops and each batch, the positions to fit on and their weights."""
    graph = capture(model, next(iter(calibration)))
    teacher_ops = {op.owner: op for op in find_linear_ops(original)}
    pairs = [
        (s, teacher_ops[origins[s.owner].owner])
        for s in find_linear_ops(graph)
        if s.owner in origins and origins[s.owner].owner in sampled
    ]
    student, teacher = (Program(map(Step.of, each.nodes), [each.logits]) for each in (graph, original))
    done = teacher_done = fitted = 0
    stage = journal.stage("Repairing", model)

    def so_far() -> State:
        return {"fitted": fitted, "model": model.state_dict()}

    with activations() as store:
        for number, batch in enumerate(calibration):
            store.put(number, {graph.input: batch.clone(), original.input: batch.clone()})
        if earlier := stage.resume():
            fitted = earlier["fitted"]
            model.load_state_dict(earlier["model"])
        state, teacher_state = inference_state(graph), inference_state(original)
        for op, teacher_op in progress(pairs[fitted:], "Repairing", len(pairs) - fitted):
            here, there = student.position[op.node], teacher.position[teacher_op.node]
            kept, batches = origins[op.owner].outputs.to(op.weight.device), sampled[teacher_op.owner]
            ends = torch.tensor([0, *(len(positions) for positions, _ in batches)]).cumsum(0).tolist()
            rows = op.weight.new_empty(ends[-1], op.weight[0].numel(), dtype=torch.float32)
            aims, skips = rows.new_empty(len(rows), len(kept)), rows.new_zeros(len(rows), len(kept))
            drifts = torch.zeros_like(skips)
            for number, (positions, _) in enumerate(batches):
                part, values = slice(ends[number], ends[number + 1]), store.take(number)
                student.run(values, state, done, here)
                teacher.run(values, teacher_state, teacher_done, there)
                rows[part] = op.rows(values[op.source], positions)
                if op.skip and teacher_op.skip:
                    skips[part] = op.outputs(values[op.skip])[positions]
                    drifts[part] = op.outputs(values[teacher_op.skip])[positions][:, kept] - skips[part]
                teacher.run(values, teacher_state, there, there + 1)
                aims[part] = op.outputs(values[teacher_op.node])[positions][:, kept]
                store.put(number, values)
            done, teacher_done = here, there + 1
            scale, shift = op.affine(state)
            # A channel that its normalisation has all but shut cannot make up for anything.
            inverse = scale / (scale.square() + 1e-2 * scale.square().mean() + 1e-30)
            aims += drifts * inverse
            zero = -(shift + skips) / scale.where(scale.abs() > 1e-12, 1e-12) if op.rectified else None
            held_out = ends[len(batches) - max(len(batches) // HELD_OUT, len(batches) > 1)]
            _fit(op, rows, op.bias(state), aims, zero, scale, torch.cat([w for _, w in batches]), held_out)
            state[op.given["weight"]] = (
                op.weight.to(memory_format=torch.channels_last) if op.weight.ndim == 4 else op.weight
            )
            fitted += 1
            stage.save_if_due(so_far)
    stage.save(so_far)


def _fit(
    op: LinearOp,
    rows: Tensor,
    bias: Tensor,
    aims: Tensor,
    zero: Tensor | None,
    scale: Tensor,
    weights: Tensor,
    split: int,
) -> None:
    """`zero` is the output at which the ReLU after it opens. The rows from `split` on choose the ridge."""
    outputs, roots = torch.addmm(bias, rows, op.matrix.T), weights.sqrt()[:, None]
    if not len(rows) or (aims - outputs).norm() <= 1e-4 * aims.norm():
        return
    shares = weights / weights.sum() * (op.offset is not None)
    mean, sign = shares @ rows, scale.sign()
    rows.sub_(mean).mul_(roots)
    is_open = None if zero is None else (aims - zero) * sign > 0

    def errors(found: Tensor) -> Tensor:
        if zero is None or is_open is None:
            return aims - found
        return torch.where(is_open, aims - found, ((zero - found) * sign).clamp_(max=0) * sign)

    def precise(values: Tensor) -> Tensor:
        return values.cpu().to(precision_for(rows.shape[1]))

    first, held = precise(gram_of(rows[:split])), precise(gram_of(rows[split:]))
    spread = (first + held).diagonal()
    damping = torch.diag(spread + 1e-3 * spread.mean() + 1e-30)
    residual = aims - outputs
    residual = (residual - shares @ residual) * roots
    across, held_across = (precise(rows[part].T @ residual[part]) for part in (slice(split), slice(split, None)))
    importance, best = precise(scale.square()), (0.0, 0.0)
    # From the strongest ridge down, until the held-out error rises.
    for ridge in reversed(RIDGES):
        factor, failed = torch.linalg.cholesky_ex(first + ridge * damping)
        change = torch.cholesky_solve(across, factor)
        gain = float((change * (2 * held_across - held @ change)).sum(0) @ importance)
        if failed or not gain > best[0]:
            break
        best = gain, ridge
    factor, failed = torch.linalg.cholesky_ex(first + held + best[1] * damping)
    change, constant = torch.zeros_like(across), torch.zeros_like(bias)
    if best[1] and not failed:
        # Rectified, each round is a step of majorise-minimise with the same factorisation.
        for round_number in range(1 + RECTIFIER_ROUNDS * (zero is not None)):
            found = outputs + constant + (rows @ change.to(rows)).div_(roots) if round_number else outputs
            error = errors(found) if round_number else aims - outputs
            rate = 1.6 if round_number else 1.0
            constant = constant + rate * (shares @ error)
            pull = precise(rows.T @ error.mul_(roots)) - best[1] * damping.diagonal()[:, None] * change
            change += rate * torch.cholesky_solve(pull, factor)
    else:
        constant = shares @ (aims - outputs)
    moved = change.T.to(rows)
    if (mask := pruned_zeros([op.matrix])[0]) is not None:
        moved *= mask
    if moved.isfinite().all() and constant.isfinite().all():
        op.add(moved, constant - moved @ mean)
