"""Rules for operations that multiply: Linear, convolutions, matrix products and attention."""

import numpy as np
from torch.fx import Node

from prunelab.structure.channels.dependencies import Axes, Consumer, Ids, Ledger, rule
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


def _outputs(ledger: Ledger, node: Node, rows: Ids, bias: Node | None) -> Ids:
    ledger.producers.append((rows, module_of(node)))
    return rows if bias is None else ledger.tie(node, [rows, ledger.ids(bias, -1)])


@rule("linear")
def _linear(ledger: Ledger, node: Node) -> Axes:
    given = arguments(node)
    source, weight, last = given["input"], given["weight"], len(shape_of(node)) - 1
    inputs = ledger.tie(node, [ledger.ids(source, -1), ledger.ids(weight, 1)])
    axes = ledger.of(source) | {last: _outputs(ledger, node, ledger.ids(weight, 0), given["bias"])}
    ledger.consumers.append(Consumer(node, source, last, weight))
    ledger.multiplies(node, [*shape_of(node), len(inputs)], [*axes.values(), inputs])
    ledger.attribute(node, "in_features", len(inputs), inputs)
    ledger.attribute(node, "out_features", len(axes[last]), axes[last])
    return axes


def loses_whole_groups(groups: int, ids: Ids) -> bool:
    """A grouped operation either loses whole groups or the same places in every group: whichever is finer."""
    return groups > 1 and groups >= len(ids) // groups and bool(ids.all())


@rule(*CONVOLUTION_OPS, *TRANSPOSED_OPS)
def _convolution(ledger: Ledger, node: Node) -> Axes:
    given = arguments(node)
    source, weight, groups = given["input"], given["weight"], given["groups"]
    transposed = operation(node) in TRANSPOSED_OPS
    kernel = shape_of(weight)[2:]
    channel = len(shape_of(node)) - len(kernel) - 1
    ledger.pass_on(node, weight, range(2, 2 + len(kernel)), "they are a kernel's positions")
    axes = ledger.pass_on(node, source, range(-len(kernel), 0), AS_SPACE)
    # A kernel's first axis has all the channels of one side; its second has one group's of the other.
    whole, shared = ledger.ids(weight, 0), ledger.ids(weight, 1)
    inputs = ledger.ids(source, channel)
    if transposed:
        inputs, rows = ledger.tie(node, [inputs, whole]), ledger.fresh(len(shared) * groups)
    else:
        rows = whole
    if loses_whole_groups(groups, inputs):
        ledger.freeze(node, shared, "they are places within a group")
        ledger.tie_along(node, np.hstack([inputs.reshape(groups, -1), rows.reshape(groups, -1)]), 0)
        ledger.attribute(node, "groups", groups, rows)
    else:
        ledger.tie(node, [shared, *(rows if transposed else inputs).reshape(groups, -1)])
        ledger.tie(node, list(whole.reshape(groups, -1)))
        ledger.consumers.append(Consumer(node, source, channel, weight, weight_axis=0 if transposed else 1))
    outputs = _outputs(ledger, node, rows, given["bias"])
    counted, wide = (source, inputs) if transposed else (node, outputs)
    ledger.multiplies(node, [*shape_of(counted), len(shared), *kernel], [*(axes | {channel: wide}).values(), shared])
    ledger.attribute(node, "in_channels", len(inputs), inputs)
    ledger.attribute(node, "out_channels", len(outputs), outputs)
    return axes | {channel: outputs}


@rule("embedding")
def _embedding(ledger: Ledger, node: Node) -> Axes:
    weight = arguments(node)["weight"]
    ledger.pass_on(node, weight, [0], "they are looked up by number")
    columns = _outputs(ledger, node, ledger.ids(weight, 1), None)
    ledger.attribute(node, "embedding_dim", len(columns), columns)
    return ledger.of(arguments(node)["indices"]) | {len(shape_of(node)) - 1: columns}


@rule("matmul", "mm", "bmm")
def _matrix_product(ledger: Ledger, node: Node) -> Axes:
    left, right = node.args[:2]
    assert isinstance(left, Node)
    assert isinstance(right, Node)
    if min(len(shape_of(left)), len(shape_of(right))) < 2:
        return unknown_operation(ledger, node)
    rank = len(shape_of(node))
    axes = broadcast(ledger, node, [left, right], trailing=2)
    summed = ledger.tie(node, [ledger.ids(left, -1), ledger.ids(right, -2)])
    axes |= {rank - 2: ledger.ids(left, -2), rank - 1: ledger.ids(right, -1)}
    stored = right in ledger.graph.owners and len(shape_of(right)) == 2
    if right not in ledger.graph.fed:
        ledger.producers.append((axes[rank - 1], module_of(node)))
    ledger.consumers.append(Consumer(node, left, len(shape_of(left)) - 1, right if stored else None, weight_axis=0))
    ledger.multiplies(node, [*shape_of(node), len(summed)], [*axes.values(), summed])
    return axes


@rule("scaled_dot_product_attention")
def _attention(ledger: Ledger, node: Node) -> Axes:
    given = arguments(node)
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    if given["enable_gqa"]:
        return unknown_operation(ledger, node)
    terms = [query, key, value] if mask is None else [query, key, value, mask]
    for term in terms:
        ledger.pass_on(node, term, [-2, -1], "attention loses whole heads, and this model's code fixes their number")
    axes = broadcast(ledger, node, terms, trailing=2)
    depth = shape_of(query)[-1] + shape_of(value)[-1]
    ledger.multiplies(node, [*shape_of(node)[:-1], shape_of(key)[-2], depth], list(axes.values()))
    return axes


def unknown_operation(ledger: Ledger, node: Node) -> Axes:
    for source in node.all_input_nodes:
        ledger.of(source)
        layout = ledger.layouts.get(source, {})
        for axes in layout if isinstance(layout, list) else [layout]:
            for ids in axes.values():
                ledger.freeze(node, ids, "there is no rule for cutting through this operation")
    return {}
