"""Rules for layers with weights: Linear, convolutions, attention, the normalisations and the recurrent layers."""

import math

import numpy as np
from torch.fx import Node

from prunelab.structure.channels.dependencies import FIXED, Axes, Consumer, DependencyGraph, Ids, rule
from prunelab.structure.channels.elementwise_rules import broadcast
from prunelab.structure.graph.capturing import (
    CONVOLUTION_OPS,
    TRANSPOSED_OPS,
    arguments,
    module_of,
    operation,
    shape_of,
)

AS_SPACE = "it slides over them as if they were positions"

OVER_POSITIONS = "it takes statistics over them as if they were positions"

RECURRENT_OPS = ("gru", "lstm", "rnn_tanh", "rnn_relu")

# A recurrent layer in one direction: its input's weight, its hidden state's, and their biases if it has any.
Parameters = list[Node]


def _outputs(deps: DependencyGraph, node: Node, rows: Ids, bias: Node | None) -> Ids:
    deps.add_producer(node, rows)
    return rows if bias is None else deps.tie(node, [rows, deps.ids(bias, -1)])


@rule("linear")
def _linear(deps: DependencyGraph, node: Node) -> Axes:
    given = arguments(node)
    source, weight, last = given["input"], given["weight"], len(shape_of(node)) - 1
    inputs = deps.tie(node, [deps.ids(source, -1), deps.ids(weight, 1)])
    axes = deps.of(source) | {last: _outputs(deps, node, deps.ids(weight, 0), given["bias"])}
    deps.consumers.append(Consumer(node, source, last, weight))
    deps.add_product(node, [*shape_of(node), len(inputs)], [*axes.values(), inputs])
    deps.track_attribute(node, "in_features", len(inputs), inputs)
    deps.track_attribute(node, "out_features", len(axes[last]), axes[last])
    return axes


def loses_whole_groups(groups: int, ids: Ids) -> bool:
    """Tell whether a grouped operation loses whole groups, and not the same places in each: whichever is finer."""
    return groups > 1 and groups >= len(ids) // groups and bool(ids.all())


@rule(*CONVOLUTION_OPS, *TRANSPOSED_OPS)
def _convolution(deps: DependencyGraph, node: Node) -> Axes:
    given = arguments(node)
    source, weight, groups = given["input"], given["weight"], given["groups"]
    transposed = operation(node) in TRANSPOSED_OPS
    kernel = shape_of(weight)[2:]
    channel = len(shape_of(node)) - len(kernel) - 1
    deps.freeze_axes(node, weight, range(2, 2 + len(kernel)), "they are a kernel's positions")
    axes = deps.freeze_axes(node, source, range(-len(kernel), 0), AS_SPACE)
    # A kernel's first axis has all the channels of one side; its second has one group's of the other.
    whole, shared = deps.ids(weight, 0), deps.ids(weight, 1)
    inputs, rows = deps.ids(source, channel), whole
    if transposed:
        inputs, rows = deps.tie(node, [inputs, whole]), deps.fresh(len(shared) * groups)
    if loses_whole_groups(groups, inputs):
        deps.freeze(node, shared, "they are places within a group")
        deps.tie_along(node, np.hstack([inputs.reshape(groups, -1), rows.reshape(groups, -1)]), 0)
        deps.track_attribute(node, "groups", groups, rows)
    else:
        deps.tie(node, [shared, *(rows if transposed else inputs).reshape(groups, -1)])
        deps.tie(node, list(whole.reshape(groups, -1)))
        deps.consumers.append(Consumer(node, source, channel, weight, weight_axis=0 if transposed else 1))
    outputs = _outputs(deps, node, rows, given["bias"])
    counted, wide = (source, inputs) if transposed else (node, outputs)
    deps.add_product(node, [*shape_of(counted), len(shared), *kernel], [*(axes | {channel: wide}).values(), shared])
    deps.track_attribute(node, "in_channels", len(inputs), inputs)
    deps.track_attribute(node, "out_channels", len(outputs), outputs)
    return axes | {channel: outputs}


@rule("embedding")
def _embedding(deps: DependencyGraph, node: Node) -> Axes:
    weight = arguments(node)["weight"]
    deps.freeze_axes(node, weight, [0], "they are looked up by number")
    columns = _outputs(deps, node, deps.ids(weight, 1), None)
    deps.track_attribute(node, "embedding_dim", len(columns), columns)
    return deps.of(arguments(node)["indices"]) | {len(shape_of(node)) - 1: columns}


@rule("matmul", "mm", "bmm")
def _matrix_product(deps: DependencyGraph, node: Node) -> Axes:
    left, right, *_ = arguments(node).values()
    if min(len(shape_of(left)), len(shape_of(right))) < 2:
        return unknown_operation(deps, node)
    return _multiplied(deps, node, left, right)


@rule("baddbmm")
def _matrix_product_and_sum(deps: DependencyGraph, node: Node) -> Axes:
    added, left, right, *_ = arguments(node).values()
    axes = _multiplied(deps, node, left, right)
    for axis in range(-len(shape_of(added)), 0):
        if shape_of(added)[axis] > 1:
            own = axes.get(axis % 3, np.full(shape_of(node)[axis], FIXED))
            axes[axis % 3] = deps.tie(node, [own, deps.ids(added, axis)])
    return axes


def _multiplied(deps: DependencyGraph, node: Node, left: Node, right: Node) -> Axes:
    rank = len(shape_of(node))
    axes = broadcast(deps, node, [left, right], trailing=2)
    summed = deps.tie(node, [deps.ids(left, -1), deps.ids(right, -2)])
    axes |= {rank - 2: deps.ids(left, -2), rank - 1: deps.ids(right, -1)}
    stored = right in deps.graph.owners and len(shape_of(right)) == 2
    if right not in deps.graph.fed:
        deps.add_producer(node, axes[rank - 1])
    deps.consumers.append(Consumer(node, left, len(shape_of(left)) - 1, right if stored else None, weight_axis=0))
    deps.add_product(node, [*shape_of(node), len(summed)], [*axes.values(), summed])
    return axes


@rule("scaled_dot_product_attention")
def _attention(deps: DependencyGraph, node: Node) -> Axes:
    given = arguments(node)
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    if given["enable_gqa"]:
        return unknown_operation(deps, node)
    terms = [query, key, value] if mask is None else [query, key, value, mask]
    for term in terms:
        deps.freeze_axes(node, term, [-2, -1], "attention loses whole heads, and this model's code fixes their number")
    axes = broadcast(deps, node, terms, trailing=2)
    depth = shape_of(query)[-1] + shape_of(value)[-1]
    deps.add_product(node, [*shape_of(node)[:-1], shape_of(key)[-2], depth], list(axes.values()))
    return axes


def unknown_operation(deps: DependencyGraph, node: Node) -> Axes:
    for source in node.all_input_nodes:
        deps.of(source)
        layout = deps.layouts.get(source, {})
        for axes in layout if isinstance(layout, list) else [layout]:
            for ids in axes.values():
                deps.freeze(node, ids, "there is no rule for cutting through this operation")
    return {}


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


@rule(*RECURRENT_OPS)
def _recurrent(deps: DependencyGraph, node: Node) -> Axes | list[Axes]:
    """A module has one `hidden_size`, so a unit is the same place in every gate, layer and direction."""
    given = arguments(node)
    directions, parameters = 1 + given["bidirectional"], given["params"]
    each = 4 if given["has_biases"] else 2
    # A packed sequence has no `input`, and an LSTM with projections has one more weight in each layer.
    if "input" not in given or len(parameters) != each * directions * given["num_layers"]:
        return unknown_operation(deps, node)
    layers = [parameters[start : start + each] for start in range(0, len(parameters), each)]
    hidden = _hidden_units(deps, node, layers, directions)
    return [{2: np.tile(hidden, directions)}, *[{2: hidden}] * (len(node.meta["val"]) - 1)]


@rule(*(f"{kind}_cell" for kind in RECURRENT_OPS))
def _cell(deps: DependencyGraph, node: Node) -> Axes | list[Axes]:
    given = arguments(node)
    layer = [given[name] for name in ("w_ih", "w_hh", "b_ih", "b_hh") if given[name] is not None]
    axes = {1: _hidden_units(deps, node, [layer], directions=1)}
    return [axes, axes] if operation(node) == "lstm_cell" else axes


def _hidden_units(deps: DependencyGraph, node: Node, layers: list[Parameters], directions: int) -> Ids:
    given = arguments(node)
    source, size = given["input"], shape_of(layers[0][1])[1]
    steps = shape_of(source)[:-1]
    deps.freeze_axes(node, source, range(len(steps)), "it takes them as steps of a sequence")
    inputs = deps.tie(node, [deps.ids(source, -1), *(deps.ids(layer[0], 1) for layer in layers[:directions])])
    rows = [deps.ids(tensor, 0) for layer in layers for tensor in layer]
    columns = [deps.ids(layer[1], 1) for layer in layers] + [deps.ids(layer[0], 1) for layer in layers[directions:]]
    hidden = deps.tie(node, list(np.concatenate(rows + columns).reshape(-1, size)))
    for state in given["hx"] if isinstance(given["hx"], list | tuple) else [given["hx"]]:
        # A first state of zeros has the size that the code asks for, which a trial cut confirms.
        if len(shape_of(state)) - 1 in deps.of(state):
            deps.tie(node, [hidden, deps.ids(state, -1)])
    deps.add_producer(node, hidden)
    deps.consumers += [Consumer(node, source, len(steps), layer[0]) for layer in layers[:directions]]
    deps.recurrent[node] = [weight for layer in layers for weight in layer[:2]]
    for weight in deps.recurrent[node]:
        deps.add_product(node, [math.prod(steps), *shape_of(weight)], [deps.ids(weight, 0), deps.ids(weight, 1)])
    deps.track_attribute(node, "input_size", len(inputs), inputs)
    deps.track_attribute(node, "hidden_size", size, hidden)
    return hidden
