"""One pass forward and back over the calibration inputs: what each op sees, and how much its outputs matter.

The backward pass starts from a random vector whose covariance is the Fisher information of the softened class
probabilities. A change δ in an op's output then costs about (g · δ)² in KL divergence, where g is its gradient.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from prunelab.console import progress
from prunelab.errors import PrunelabError, explained
from prunelab.repair.calibration import Calibration
from prunelab.structure.graph import Graph, operation
from prunelab.structure.linear_ops import LinearOp, inference_state
from prunelab.structure.program import Program, Step

TEMPERATURE = 8.0
# Positions count in proportion to this power of their squared gradient.
EMPHASIS = 0.5
ROWS_PER_COLUMN, FEWEST_ROWS, MOST_ROW_VALUES = 100, 2**15, 2**27
# A fit holds about this many tensors with a value for each row and output.
OUTPUT_COPIES = 8
GRAM_BLOCK = 192
# Wider ops get a larger ridge, with which single precision is enough, and twice as fast.
MOST_COLUMNS_IN_DOUBLE = 1024


@dataclass
class Moments:
    """An op's weighted sums over its sampled rows. `sampled` has each batch's positions and their weights."""

    gram: Any = 0.0
    total: Any = 0.0
    weight: float = 0.0
    squared_weight: float = 0.0
    # Σ g gᵀ over all positions, for one input.
    sensitivity: Any = 0.0
    # Σ (Σ g·y)² and Σ Σ (g·y)², over inputs and their positions.
    together: float = 0.0
    apart: float = 0.0
    sampled: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def rows(self) -> float:
        """As many rows of equal weight would say as much."""
        return self.weight**2 / self.squared_weight

    @property
    def coherence(self) -> float:
        """Errors at nearby positions add up before they are squared, by about this factor."""
        return self.together / self.apart if self.apart else 1.0

    def covariance(self, centred: bool) -> Tensor:
        mean = self.total / self.weight
        second: Tensor = self.gram / self.weight
        return second - torch.outer(mean, mean) if centred else second


@dataclass(frozen=True)
class Statistics:
    """`plain` has, for each (node, axis) that was asked for, the loss of setting each of its channels to zero."""

    moments: dict[LinearOp, Moments]
    plain: dict[tuple[Node, int], Tensor]


def precision_for(columns: int) -> torch.dtype:
    return torch.float64 if columns <= MOST_COLUMNS_IN_DOUBLE else torch.float32


def gram_of(rows: Tensor) -> Tensor:
    """rowsᵀ rows, with each block below the diagonal copied from above it."""
    width = rows.shape[1]
    gram, step = rows.new_empty(width, width), max(GRAM_BLOCK, math.ceil(width / 6))
    for start in range(0, width, step):
        gram[start : start + step, start:] = part = rows[:, start : start + step].T @ rows[:, start:]
        gram[start:, start : start + step] = part.T
    return gram


def collect_statistics(
    graph: Graph, ops: list[LinearOp], others: Collection[tuple[Node, int]], calibration: Calibration
) -> Statistics:
    found = Statistics({op: Moments() for op in ops}, {})
    count, by_node = len(calibration) * calibration.size, {op.node: op for op in ops}
    waiting: dict[LinearOp, list[Tensor]] = {op: [] for op in ops}

    def flush(op: LinearOp) -> None:
        if waiting[op]:
            found.moments[op].gram += gram_of(torch.cat(waiting[op]))
            waiting[op].clear()

    def observe(op: LinearOp, x: Tensor, y: Tensor, gradient: Tensor) -> None:
        moments, g = found.moments[op], op.outputs(gradient).float()
        squares = torch.linalg.vector_norm(g, dim=1).square()
        columns = op.weight[0].numel()
        wanted = min(
            max(ROWS_PER_COLUMN * columns, FEWEST_ROWS),
            MOST_ROW_VALUES // max(columns, OUTPUT_COPIES * len(op.weight)),
        ) / len(calibration)
        importance = (squares + 1e-30) ** EMPHASIS
        importance = importance / importance.mean() + 0.05
        chance = (importance * wanted / importance.sum()).clamp(max=1) if wanted < len(g) else torch.ones_like(squares)
        positions = (torch.rand_like(chance) < chance).nonzero()[:, 0]
        weights = importance[positions] / chance[positions]
        rows = op.rows(x, positions)
        moments.total += weights @ rows
        waiting[op].append(rows.mul_(weights.sqrt()[:, None]))
        # A product over few rows is bound by memory, and not by arithmetic.
        if sum(map(len, waiting[op])) >= 512:
            flush(op)
        moments.weight += float(weights.sum())
        moments.squared_weight += float(weights.square().sum())
        moments.sensitivity += gram_of(g[positions] * chance[positions, None].rsqrt()) / count
        moments.sampled.append((positions, weights))
        if op.weight.ndim > 2 or (y.ndim > 2 and len(y) == calibration.size):
            values = op.outputs(y).float()
            effects = (torch.einsum("pc,pc->p", g, values) - g @ values.mean(0)).view(calibration.size, -1)
            moments.together += float(effects.sum(1).square().sum())
            moments.apart += float(effects.square().sum())

    def observe_plainly(key: tuple[Node, int], x: Tensor, gradient: Tensor) -> None:
        effects = (x * gradient).movedim(key[1], -1).float()
        per_input = effects.reshape(len(effects) if effects.ndim > 1 else 1, -1, effects.shape[-1]).sum(1)
        found.plain[key] = found.plain.get(key, 0.0) + per_input.square().sum(0) / count

    def watched(step: Step) -> Step:
        op, keys = by_node.get(step.node), [key for key in others if key[0] is step.node]
        overwritten = op is not None and any(_changes(user, op.source) for user in op.source.users)

        def run(*args: Any, **kwargs: Any) -> Any:
            # A frozen backbone may be cut off from the gradient, and whole numbers have none.
            y = args[0].clone() if operation(step.node) == "detach" else step.function(*args, **kwargs)
            if not (op or keys) or not y.is_floating_point():
                return y
            y = y if y.requires_grad else y + y.new_zeros((), requires_grad=True)
            kept = y.detach()
            if op:
                x = args[0].detach().clone() if overwritten else args[0].detach()
                y.register_hook(_once(lambda gradient: observe(op, x, kept, gradient)))
            for key in keys:
                y.register_hook(_once(lambda gradient, key=key: observe_plainly(key, kept, gradient)))  # type: ignore[misc]
            return y.clone() if any(_changes(user, step.node) for user in step.node.users) else y

        return Step(step.node, run, step.args, step.kwargs)

    program, state = Program((watched(Step.of(node)) for node in graph.nodes), [graph.logits]), inference_state(graph)
    for batch in progress(calibration, "Surveying", len(calibration)):
        with torch.enable_grad(), explained("auto cannot take gradients through this model", "Try --method thinet."):
            logits = program.run({graph.input: batch.clone()}, state, grad=True)[graph.logits]
            if not logits.isfinite().all():
                raise PrunelabError("The model's scores are NaN or infinite. Check its weights and normalisation.")
            logits.backward(_fisher_vector(logits.detach().float()).to(logits))
    for op in ops:
        flush(op)
    return Statistics(
        {op: each for op, each in found.moments.items() if len(each.sampled) == len(calibration) and each.weight},
        found.plain,
    )


def _fisher_vector(logits: Tensor) -> Tensor:
    """Its covariance is diag(p) − p pᵀ."""
    p = (logits / TEMPERATURE).softmax(1)
    vector = p.sqrt() * (2 * torch.randint_like(p, 2) - 1)
    return vector - p * vector.sum(1, keepdim=True)


def _once(function: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """Lets go of the activations that it holds as soon as it has run."""
    held = [function]
    return lambda gradient: held.pop()(gradient)


def _changes(user: Node, value: Node) -> bool:
    schema = getattr(user.target, "_schema", None)
    return schema is not None and schema.is_mutable and user.args[0] is value
