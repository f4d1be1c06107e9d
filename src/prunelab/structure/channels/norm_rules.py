"""Rules for the normalisations."""

from torch.fx import Node

from prunelab.structure.channels.dependencies import Axes, Ids, Ledger, rule
from prunelab.structure.channels.layer_rules import loses_whole_groups
from prunelab.structure.graph.capturing import arguments, module_of, operation, shape_of

OVER_POSITIONS = "it takes statistics over them as if they were positions"


def _channels(ledger: Ledger, node: Node, axis: int) -> Ids:
    """The input's ids on `axis`, tied to those of the scale, the shift and the statistics."""
    source, *stored = node.all_input_nodes
    place = axis if axis < 0 else 0
    return ledger.tie(node, [ledger.ids(source, axis), *(ledger.ids(tensor, place) for tensor in stored)])


def _per_sample(ledger: Ledger, node: Node) -> Axes:
    return ledger.pass_on(node, node.all_input_nodes[0], range(2, len(shape_of(node))), OVER_POSITIONS)


@rule("batch_norm", "instance_norm")
def _per_channel(ledger: Ledger, node: Node) -> Axes:
    source = node.all_input_nodes[0]
    if operation(node) == "instance_norm":
        axes = _per_sample(ledger, node)
    elif arguments(node)["training"]:
        axes = ledger.pass_on(node, source, [0, *range(2, len(shape_of(node)))], OVER_POSITIONS)
    else:
        axes = ledger.of(source)
    channels = _channels(ledger, node, 1)
    ledger.attribute(node, "num_features", len(channels), channels)
    return axes | {1: channels}


@rule("layer_norm", "rms_norm")
def _layer_norm(ledger: Ledger, node: Node) -> Axes:
    rank, count = len(shape_of(node)), len(arguments(node)["normalized_shape"])
    normalised = {rank + axis: _channels(ledger, node, axis) for axis in range(-count, 0)}
    if tuple(vars(ledger.module(node)).get("normalized_shape", ())) == shape_of(node)[-count:]:
        ledger.attributes[module_of(node), "normalized_shape"] = list(normalised.values())
    ledger.across.add(node)
    return ledger.of(node.all_input_nodes[0]) | normalised


@rule("group_norm")
def _group_norm(ledger: Ledger, node: Node) -> Axes:
    groups, channels = arguments(node)["num_groups"], _channels(ledger, node, 1)
    whole = loses_whole_groups(groups, channels) and "num_groups" in vars(ledger.module(node))
    ledger.tie_along(node, channels.reshape(groups, -1), 0 if whole else 1)
    if whole:
        ledger.attribute(node, "num_groups", groups, channels)
    else:
        ledger.across.add(node)
    ledger.attribute(node, "num_channels", len(channels), channels)
    return _per_sample(ledger, node) | {1: channels}
