"""Passes forward and back that show how much each activation matters, without labels.

The backward pass starts from a task's probe: a random vector whose covariance is the Hessian of its divergence.
A change δ in an activation then costs about (g · δ)² in that divergence, where g is its gradient.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from prunelab.data.batch import Batch, Inputs
from prunelab.structure.graph.capturing import Graph, operation
from prunelab.structure.graph.linear_ops import inference_state
from prunelab.structure.graph.program import Program, Step
from prunelab.structure.modules.outputs import Outputs, is_sound
from prunelab.structure.modules.running import backward_in_eval_mode
from prunelab.support.errors import PrunelabError, explained


@dataclass(frozen=True)
class Watcher:
    """A callback on a node: `observe(first argument, value, gradient at the value, batch)`.

    The first argument is sure to be intact only if the watcher names it as `source`.
    """

    node: Node
    observe: Callable[[Tensor, Tensor, Tensor, Batch], None]
    source: Node | None = None


def probing_passes(
    graph: Graph, watchers: Iterable[Watcher], batches: Iterable[Inputs], probe: Callable[[Outputs, Batch], Outputs]
) -> None:
    """Run each batch forward, propagate the probe back, and call the watchers on the way."""
    by_node = defaultdict(list)
    for watcher in watchers:
        by_node[watcher.node].append(watcher)
    steps = [*(Step(node, torch.clone, (node,)) for node in graph.inputs), *map(Step.of, graph.nodes)]
    state = inference_state(graph)
    for batch in map(Batch.of, batches):
        program = Program((_watched(step, by_node[step.node], batch) for step in steps), graph.outputs)
        with (
            torch.enable_grad(),
            backward_in_eval_mode(graph.model),
            explained("prunelab cannot take gradients through this model", "Try `--method thinet`."),
        ):
            outputs = graph.outputs_in(program.run(graph.bound(batch), state, grad=True))
            vectors = probe({name: each.detach() for name, each in outputs.items()}, batch)
            if not all(is_sound(outputs[name]) for name in vectors):
                raise PrunelabError("The model's outputs are NaN or infinite. Check its weights and normalisation.")
            reached = [name for name in vectors if outputs[name].requires_grad]
            torch.autograd.backward([outputs[n] for n in reached], [vectors[n].to(outputs[n]) for n in reached])


def _watched(step: Step, watchers: list[Watcher], batch: Batch) -> Step:
    overwritten = any(each.source and _is_overwritten(each.source) for each in watchers)

    def run(*args: Any, **kwargs: Any) -> Any:
        # A frozen backbone may be cut off from the gradient, and whole numbers have none.
        y = args[0].clone() if operation(step.node) == "detach" else step.function(*args, **kwargs)
        if not watchers or not y.is_floating_point():
            return y
        y = y if y.requires_grad else y + y.new_zeros((), requires_grad=True)
        x = args[0].detach() if any(each.source for each in watchers) else y.detach()
        for watcher in watchers:
            y.register_hook(_once(partial(watcher.observe, x.clone() if overwritten else x, y.detach()), batch))
        return y.clone() if _is_overwritten(step.node) else y

    return Step(step.node, run, step.args, step.kwargs)


def _once(function: Callable[[Tensor, Batch], None], batch: Batch) -> Callable[[Tensor], None]:
    """Return a hook that lets go of the function, and so of the activations that it holds, as soon as it has run."""
    held = [function]
    return lambda gradient: held.pop()(gradient, batch)


def _is_overwritten(value: Node) -> bool:
    schemas = ((user, getattr(user.target, "_schema", None)) for user in value.users)
    return any(schema is not None and schema.is_mutable and user.args[0] is value for user, schema in schemas)
