"""Passes forward and back that show how much each activation matters, without labels.

The backward pass starts from a random vector whose covariance is the Fisher information of the softened class
probabilities. A change δ in an activation then costs about (g · δ)² in KL divergence, where g is its gradient.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from prunelab.errors import PrunelabError, explained
from prunelab.structure.backends import backward_in_eval_mode
from prunelab.structure.graph import Graph, operation
from prunelab.structure.linear_ops import inference_state
from prunelab.structure.program import Program, Step


@dataclass(frozen=True)
class Watcher:
    """`see` gets the node's first argument, its value and the gradient at that value.

    The first is sure to be intact only if the watcher names it as `source`.
    """

    node: Node
    see: Callable[[Tensor, Tensor, Tensor], None]
    source: Node | None = None


def fisher_passes(graph: Graph, watchers: Iterable[Watcher], batches: Iterable[Tensor], temperature: float) -> None:
    by_node = defaultdict(list)
    for watcher in watchers:
        by_node[watcher.node].append(watcher)
    steps = [Step(graph.input, torch.clone, (graph.input,)), *map(Step.of, graph.nodes)]
    program, state = (
        Program((_watched(step, by_node[step.node]) for step in steps), [graph.logits]),
        inference_state(graph),
    )
    for batch in batches:
        with (
            torch.enable_grad(),
            backward_in_eval_mode(graph.model),
            explained("prunelab cannot take gradients through this model", "Try --method thinet."),
        ):
            logits = program.run({graph.input: batch}, state, grad=True)[graph.logits]
            if not logits.isfinite().all():
                raise PrunelabError("The model's scores are NaN or infinite. Check its weights and normalisation.")
            logits.backward(_fisher_vector(logits.detach().float() / temperature).to(logits))


def _watched(step: Step, watchers: list[Watcher]) -> Step:
    overwritten = any(each.source and _is_overwritten(each.source) for each in watchers)

    def run(*args: Any, **kwargs: Any) -> Any:
        # A frozen backbone may be cut off from the gradient, and whole numbers have none.
        y = args[0].clone() if operation(step.node) == "detach" else step.function(*args, **kwargs)
        if not watchers or not y.is_floating_point():
            return y
        y = y if y.requires_grad else y + y.new_zeros((), requires_grad=True)
        x = args[0].detach() if any(each.source for each in watchers) else y.detach()
        for watcher in watchers:
            y.register_hook(_once(partial(watcher.see, x.clone() if overwritten else x, y.detach())))
        return y.clone() if _is_overwritten(step.node) else y

    return Step(step.node, run, step.args, step.kwargs)


def _fisher_vector(logits: Tensor) -> Tensor:
    """Its covariance is diag(p) − p pᵀ."""
    p = logits.softmax(1)
    vector = p.sqrt() * (2 * torch.randint_like(p, 2) - 1)
    return vector - p * vector.sum(1, keepdim=True)


def _once(function: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """Lets go of the activations that it holds as soon as it has run."""
    held = [function]
    return lambda gradient: held.pop()(gradient)


def _is_overwritten(value: Node) -> bool:
    schemas = ((user, getattr(user.target, "_schema", None)) for user in value.users)
    return any(schema is not None and schema.is_mutable and user.args[0] is value for user, schema in schemas)
