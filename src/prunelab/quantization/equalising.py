"""Range equalisation (Nagel et al. 2019, arXiv:1906.04721; Xiao et al. 2023, arXiv:2211.10438).

A tensor has one scale for all its channels, so a few large channels leave the others no levels. Where only operations
with f(s x) = s f(x) lie between the layers that make a tensor and those that read it, the former can divide each
channel by any s > 0 and the latter multiply by it. The model computes what it did.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from prunelab.data.batch import Batch, Inputs
from prunelab.quantization.calls import quantizable_ops
from prunelab.quantization.integer_graph import NO_EFFECT
from prunelab.structure.graph.capturing import Graph, arguments, operation, shape_of
from prunelab.structure.graph.linear_ops import LinearOp, inference_state, is_relu6
from prunelab.structure.graph.program import Program, Step
from prunelab.tasks.task import real_entries

Layers = Mapping[Node, LinearOp]

# No channel is taken to be smaller than this share of the largest, since new inputs may wake a quiet one.
LEAST_SHARE = 1 / 32
# A channel that is scaled up stays this far below a ReLU6's bound.
HEADROOM = 1.25


@dataclass
class Region:
    """Tensors whose channels, along `axis`, are scaled together. `parameters` set their size; `readers` use them."""

    axis: int
    nodes: set[Node] = field(default_factory=set)
    parameters: list[Node] = field(default_factory=list)
    readers: list[LinearOp] = field(default_factory=list)


def equalise(graph: Graph, batches: Iterable[Inputs]) -> None:
    """Rescale the weights of the graph's model in place."""
    regions = list(_regions(graph))
    read = {op.source: region.axis for region in regions for op in region.readers}
    read |= {node: region.axis for region in regions for node in region.nodes if is_relu6(node)}
    ranges = _channel_ranges(graph, read, batches) if regions else {}
    state = graph.state()
    for region in regions:
        divisor = _divisor(region, ranges)
        for parameter in dict.fromkeys(region.parameters):
            state[parameter].div_(divisor.view(-1, *[1] * (state[parameter].ndim - 1)).to(state[parameter]))
        for op in {op.name: op for op in region.readers}.values():
            op.assign(op.matrix * _by_column(op, divisor))


def _divisor(region: Region, ranges: dict[Node, Tensor]) -> Tensor:
    """Return what each channel is divided by."""
    sizes = torch.stack([_relative(ranges[op.source]) for op in region.readers]).amax(0)
    # A depthwise reader has a scale for each channel. Any other rounds large weights beside small ones, so the
    # unevenness is shared between its inputs and its weights.
    dense = [op for op in region.readers if op.groups == 1]
    if dense:
        sizes = (sizes / torch.stack([_relative(_column_sizes(op, len(sizes))) for op in dense]).amax(0)).sqrt()
    divisor = sizes / sizes.max()
    for node in filter(is_relu6, region.nodes):
        divisor = divisor.maximum((HEADROOM * ranges[node] / 6).clamp(max=1))
    return divisor


def _relative(sizes: Tensor) -> Tensor:
    return (sizes / sizes.max().clamp(min=1e-30)).clamp(min=LEAST_SHARE)


def _column_sizes(op: LinearOp, channels: int) -> Tensor:
    """Return the size of each input channel's weights, with each output's weights scaled to a largest of 1."""
    matrix = op.matrix / op.matrix.abs().amax(1, keepdim=True).clamp(min=1e-30)
    return matrix.reshape(-1, channels).square().mean(0).sqrt()


def _by_column(op: LinearOp, by_channel: Tensor) -> Tensor:
    """Spread a value for each input channel over the layer's (width, columns) matrix."""
    by_group = by_channel.view(op.groups, -1)
    return by_group.repeat(1, op.columns // by_group.shape[1]).repeat_interleave(op.width // op.groups, 0)


def _channel_ranges(graph: Graph, axes: dict[Node, int], batches: Iterable[Inputs]) -> dict[Node, Tensor]:
    ranges: dict[Node, Tensor] = {}

    def watched(step: Step, batch: Batch) -> Step:
        def run(*args: object, **kwargs: object) -> Tensor:
            y: Tensor = step.function(*args, **kwargs)
            real = y * real_entries(y, batch) if batch.padding else y
            largest = real.movedim(axes[step.node], -1).flatten(0, -2).abs().amax(0).float()
            ranges[step.node] = largest.maximum(ranges.get(step.node, largest))
            return y

        return Step(step.node, run, step.args, step.kwargs)

    state = inference_state(graph)
    for batch in map(Batch.of, batches):
        program = Program((watched(Step.of(n), batch) if n in axes else Step.of(n) for n in graph.nodes), [])
        program.run(graph.bound(batch), state)
    return ranges


def _regions(graph: Graph) -> Iterator[Region]:
    ops = quantizable_ops(graph)
    readers, producers = {op.node: op for op in ops}, {op.normalised: op for op in ops}
    seen: set[Node] = set()
    for op in ops:
        if op.source not in seen:
            region = Region(_channel_axis(op, op.source))
            closed = _grow(region, op.source, graph, readers, producers)
            seen |= region.nodes
            if closed:
                yield region


def _grow(region: Region, start: Node, graph: Graph, readers: Layers, producers: Layers) -> bool:
    """Add all that is tied to `start`, and say whether the region can be scaled.

    A parameter is scaled for all its calls, so their tensors are tied too.
    """
    waiting = [start]
    while waiting:
        node = waiting.pop()
        if node in region.nodes:
            continue
        region.nodes.add(node)
        sources = _scaled_with(node, region.axis)
        if sources:
            waiting += sources
        elif parameters := _parameters_of(node, region.axis, graph, producers):
            region.parameters += parameters
            waiting += [user for parameter in parameters for user in parameter.users]
        else:
            return False
        for user in node.users:
            op = readers.get(user)
            if op and _channel_axis(op, node) == region.axis:
                region.readers.append(op)
                waiting += [readers[call].source for call in op.given["weight"].users]
            elif node in _scaled_with(user, region.axis):
                waiting.append(user)
            else:
                return False
    return True


def _channel_axis(op: LinearOp, node: Node) -> int:
    return 1 if op.weight.ndim > 2 else len(shape_of(node)) - 1


def _scaled_with(node: Node, axis: int) -> list[Node]:
    """Return the arguments, if any, that scale the node's channels when theirs are scaled."""
    if node.op != "call_function" or not node.args or not isinstance(node.args[0], Node):
        return []
    first = node.args[0]
    kind, before, after = operation(node), shape_of(first), shape_of(node)
    if len(after) <= axis or before[: axis + 1] != after[: axis + 1]:
        return []
    if kind in {"relu", "leaky_relu", *NO_EFFECT} or is_relu6(node):
        return [first]
    terms = node.all_input_nodes
    if kind == "add" and len(terms) == 2 and all(shape_of(term) == after for term in terms):
        return terms
    if kind == "mul" and before == after and node.args[1] is not first:
        return [first]
    pools = ("max_pool" in kind or "avg_pool" in kind) and len(after) == int(kind[-2]) + 2
    averages = kind == "mean" and all(dim % len(before) > 1 for dim in arguments(node).get("dim") or [0])
    return [first] if axis == 1 and (pools or averages or kind in ("flatten", "view", "reshape")) else []


def _parameters_of(node: Node, axis: int, graph: Graph, producers: Layers) -> list[Node]:
    """Return the weight and bias that set the size of the node's channels, if it has any of its own."""
    if node.op != "call_function":
        return []
    if operation(node) == "layer_norm":
        fits = axis == len(shape_of(node)) - 1 and len(arguments(node)["normalized_shape"]) == 1
    elif operation(node) == "batch_norm":
        fits = axis == 1
    else:
        fits = node in producers and _channel_axis(producers[node], node) == axis
    if not fits or arguments(node)["weight"] is None:
        return []
    roles = [role for role in ("weight", "bias") if arguments(node)[role] is not None]
    parameters = [arguments(node)[role] for role in roles]
    is_scalable = all(each in graph.owners for each in parameters) and all(_has_one_use(node, role) for role in roles)
    return parameters if is_scalable else []


def _has_one_use(node: Node, role: str) -> bool:
    """Tell whether the node's parameter serves only operations of this kind, and only in this role."""
    parameter = arguments(node)[role]
    return all(user.target is node.target and arguments(user)[role] is parameter for user in parameter.users)
