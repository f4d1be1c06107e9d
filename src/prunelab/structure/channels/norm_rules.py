"""Rules for the normalisations."""

from torch.fx import Node

from prunelab.structure.channels.dependencies import Axes, DependencyGraph, Ids, rule
from prunelab.structure.channels.layer_rules import loses_whole_groups
from prunelab.structure.graph.capturing import arguments, module_of, operation, shape_of

OVER_POSITIONS = "it takes statistics over them as if they were positions"


def _channels(deps: DependencyGraph, node: Node, axis: int) -> Ids:
    """Tie the input's ids on `axis` to those of the scale, the shift and the statistics."""
    source, *stored = node.all_input_nodes
    place = axis if axis < 0 else 0
    return deps.tie(node, [deps.ids(source, axis), *(deps.ids(tensor, place) for tensor in stored)])


def _per_sample(deps: DependencyGraph, node: Node) -> Axes:
    return deps.freeze_axes(node, node.all_input_nodes[0], range(2, len(shape_of(node))), OVER_POSITIONS)


@rule("batch_norm", "instance_norm")
def _per_channel(deps: DependencyGraph, node: Node) -> Axes:
    source = node.all_input_nodes[0]
    if operation(node) == "instance_norm":
        axes = _per_sample(deps, node)
    elif arguments(node)["training"]:
        axes = deps.freeze_axes(node, source, [0, *range(2, len(shape_of(node)))], OVER_POSITIONS)
    else:
        axes = deps.of(source)
    channels = _channels(deps, node, 1)
    deps.track_attribute(node, "num_features", len(channels), channels)
    return axes | {1: channels}


@rule("layer_norm", "rms_norm")
def _layer_norm(deps: DependencyGraph, node: Node) -> Axes:
    rank, count = len(shape_of(node)), len(arguments(node)["normalized_shape"])
    normalised = {rank + axis: _channels(deps, node, axis) for axis in range(-count, 0)}
    if tuple(vars(deps.module(node)).get("normalized_shape", ())) == shape_of(node)[-count:]:
        deps.attributes[module_of(node), "normalized_shape"] = list(normalised.values())
    deps.normalising.add(node)
    return deps.of(node.all_input_nodes[0]) | normalised


@rule("group_norm")
def _group_norm(deps: DependencyGraph, node: Node) -> Axes:
    groups, channels = arguments(node)["num_groups"], _channels(deps, node, 1)
    whole = loses_whole_groups(groups, channels) and "num_groups" in vars(deps.module(node))
    deps.tie_along(node, channels.reshape(groups, -1), 0 if whole else 1)
    if whole:
        deps.track_attribute(node, "num_groups", groups, channels)
    else:
        deps.normalising.add(node)
    deps.track_attribute(node, "num_channels", len(channels), channels)
    return _per_sample(deps, node) | {1: channels}
