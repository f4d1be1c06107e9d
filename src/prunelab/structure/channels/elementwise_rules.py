"""Rules for operations that treat each channel by itself: arithmetic, activations, pooling, reductions."""

import re
from collections.abc import Sequence

import torch
from torch.fx import Node

from prunelab.structure.channels.dependencies import Axes, DependencyGraph, rule
from prunelab.structure.graph.capturing import arguments, operation, shape_of

# Element-wise, though not every overload carries PyTorch's tag for it.
ELEMENTWISE = {
    *("add", "sub", "rsub", "mul", "div", "pow", "square", "where", "masked_fill", "clamp", "clip", "expand_as"),
    *("relu", "relu6", "leaky_relu", "rrelu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "threshold"),
    *("sigmoid", "log_sigmoid", "tanh", "hardtanh", "hardsigmoid", "hardswish", "hardshrink", "softshrink"),
    *("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "multiply", "divide", "true_divide"),
}
POOLING = re.compile(r"(?:(?:adaptive_)?(?:max|avg)_pool|upsample_[a-z]+(?:_exact)?)([123])d(?:_with_indices|_aa)?")


def is_elementwise(node: Node) -> bool:
    name = operation(node)
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return name in ELEMENTWISE or (tagged and name not in ("max", "min", "equal"))


def broadcast(deps: DependencyGraph, node: Node, terms: Sequence[Node], trailing: int = 0) -> Axes:
    """Tie the terms along each axis of the result, but for the last `trailing`."""
    shape, axes = shape_of(node), {}
    for axis in range(-len(shape), -trailing):
        spanning = [term for term in terms if len(shape_of(term)) >= -axis and shape_of(term)[axis] > 1]
        if any(len(shape_of(term)) + axis in deps.of(term) for term in spanning):
            axes[len(shape) + axis] = deps.tie(node, [deps.ids(term, axis) for term in spanning])
    return axes


def elementwise(deps: DependencyGraph, node: Node) -> Axes:
    return broadcast(deps, node, node.all_input_nodes)


@rule("contiguous", "clone", "detach", "alias", "to", "to_copy", "type_as", "zeros_like", "ones_like", "full_like")
def _same(deps: DependencyGraph, node: Node) -> Axes:
    return deps.of(node.all_input_nodes[0])


@rule("assert_tensor_metadata")
def _no_result(deps: DependencyGraph, node: Node) -> Axes:
    return {}


@rule("prelu")
def _prelu(deps: DependencyGraph, node: Node) -> Axes:
    source, slopes = node.all_input_nodes
    if shape_of(slopes) in ((), (1,)):
        return deps.of(source)
    channels = deps.tie(node, [deps.ids(source, 1), deps.ids(slopes, 0)])
    deps.track_attribute(node, "num_parameters", len(channels), channels)
    return deps.of(source) | {1: channels}


@rule("glu")
def _gated(deps: DependencyGraph, node: Node) -> Axes:
    source, axis = node.all_input_nodes[0], arguments(node)["dim"] % len(shape_of(node))
    return deps.of(source) | {axis: deps.tie(node, list(deps.ids(source, axis).reshape(2, -1)))}


@rule("softmax", "log_softmax", "cumsum")
def _along_axis(deps: DependencyGraph, node: Node) -> Axes:
    return deps.freeze_axes(node, node.all_input_nodes[0], [arguments(node)["dim"]], "each result depends on them all")


def pooling(deps: DependencyGraph, node: Node, spatial: int) -> Axes | list[Axes]:
    axes = deps.freeze_axes(node, node.all_input_nodes[0], range(-spatial, 0), "it pools or resizes across them")
    return axes if shape_of(node) else [axes, axes]


@rule("mean", "sum", "amax", "amin", "max", "min", "var", "std", "var_mean", "std_mean", "linalg_vector_norm", "norm")
def _reduction(deps: DependencyGraph, node: Node) -> Axes | list[Axes]:
    given = arguments(node)
    if "other" in given:
        return elementwise(deps, node)
    # nn.MultiheadAttention averages its heads' weights, which most callers drop.
    if not node.users:
        return {}
    source, dims = node.all_input_nodes[0], given.get("dim")
    rank = len(shape_of(source))
    reduced = {dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}
    axes = deps.of(source)
    if reduced & axes.keys() and given.get("keepdim") and _normalises(node, shape_of(source), reduced & axes.keys()):
        deps.normalising.add(node)
        return {axis: ids for axis, ids in axes.items() if axis not in reduced}
    axes = deps.freeze_axes(node, source, reduced, "it reduces across them")
    if not given.get("keepdim"):
        axes = {axis - sum(dim < axis for dim in reduced): ids for axis, ids in axes.items()}
    return [axes, axes] if isinstance(node.meta.get("val"), tuple | list) else axes


def _normalises(statistic: Node, shape: tuple[int, ...], axes: set[int]) -> bool:
    """Tell whether a statistic of the channels is only ever applied back to them, as in a hand-written LayerNorm."""

    def applied(node: Node) -> bool:
        if len(shape_of(node)) != len(shape) or not is_elementwise(node):
            return operation(node) == "assert_tensor_metadata"
        return all(shape_of(node)[axis] == shape[axis] for axis in axes) or all(map(applied, node.users))

    return bool(shape_of(statistic)) and all(map(applied, statistic.users))
