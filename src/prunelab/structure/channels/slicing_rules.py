"""Rules for operations that join, divide, pick from or pad a tensor."""

import numpy as np
from torch import nn
from torch.fx import Node

from prunelab.structure.channels.dependencies import Axes, DependencyGraph, Ids, rule
from prunelab.structure.graph.capturing import arguments, module_of, operation, shape_of

BY_NUMBER = "it picks channels by their number"


def _joined(deps: DependencyGraph, node: Node, parts: list[Node], apart: int | None) -> Axes:
    """Concatenate the parts' ids on the axis `apart`, and tie them on every other."""
    axes = sorted({axis for part in parts for axis in deps.of(part)})
    by_axis = {axis: [deps.ids(part, axis) for part in parts] for axis in axes}
    return {axis: np.concatenate(ids) if axis == apart else deps.tie(node, ids) for axis, ids in by_axis.items()}


@rule("cat", "concat", "concatenate")
def _cat(deps: DependencyGraph, node: Node) -> Axes:
    given, rank = arguments(node), len(shape_of(node))
    return _joined(deps, node, [part for part in given["tensors"] if len(shape_of(part)) == rank], given["dim"] % rank)


@rule("stack")
def _stack(deps: DependencyGraph, node: Node) -> Axes:
    given = arguments(node)
    new = given["dim"] % len(shape_of(node))
    return {axis + (axis >= new): ids for axis, ids in _joined(deps, node, given["tensors"], None).items()}


@rule("getitem")
def _one_of_several(deps: DependencyGraph, node: Node) -> Axes:
    source, index = node.args
    layout = deps.layouts.get(source)  # type: ignore[arg-type]
    return dict(layout[index]) if isinstance(layout, list) else {}  # type: ignore[index]


@rule("chunk", "split", "split_with_sizes", "tensor_split")
def _split(deps: DependencyGraph, node: Node) -> list[Axes]:
    source = node.all_input_nodes[0]
    axis = arguments(node)["dim"] % len(shape_of(source))
    sizes = [part.shape[axis] for part in node.meta["val"]]
    if axis not in deps.of(source):
        return [deps.of(source)] * len(sizes)
    ids = deps.ids(source, axis)
    # Cross-attention divides its packed weight at multiples of `embed_dim`, which follows the cut.
    if isinstance(deps.module(node), nn.MultiheadAttention):
        return [deps.of(source) | {axis: part} for part in np.split(ids, np.cumsum(sizes)[:-1])]
    if len(set(sizes)) == 1 and deps.guess(node, ids, 1 if operation(node) == "chunk" else 2) == 0:
        return [deps.of(source) | {axis: deps.tie(node, list(ids.reshape(len(sizes), -1)))}] * len(sizes)
    return [deps.freeze_axes(node, source, [axis], "it divides them into parts of fixed sizes")] * len(sizes)


@rule("slice", "narrow")
def _slice(deps: DependencyGraph, node: Node) -> Axes:
    given, source = arguments(node), node.all_input_nodes[0]
    axis = given["dim"] % len(shape_of(source))
    axes, count = deps.of(source), shape_of(node)[axis]
    if axis not in axes or count == len(axes[axis]):
        return axes
    if given.get("step", 1) != 1 or count < 1:
        return deps.freeze_axes(node, source, [axis], BY_NUMBER)
    ids, written = axes[axis], given["start"] or 0
    start = max(written + len(ids), 0) if written < 0 else written
    # Bounds such as C // 2 follow a cut, if the parts shrink alike; literal ones do not.
    even = len(ids) % count == 0 and start % count == 0 and count > 1
    if deps.guess(node, ids, 1 + even) == 0 and even:
        return axes | {axis: deps.tie(node, list(ids.reshape(-1, count)))}
    end = start + count
    counted_from_end = given.get("end") is not None and given["end"] < 0
    if written < 0:
        deps.freeze(node, ids[start:], BY_NUMBER)
    elif counted_from_end:
        deps.freeze(node, np.concatenate([ids[:start], ids[end:]]), BY_NUMBER)
    else:
        deps.freeze(node, ids[: start if end == len(ids) else end], BY_NUMBER)
    return axes | {axis: ids[start:end]}


def _replaced(deps: DependencyGraph, node: Node, axis: int, by: int) -> Axes:
    """Return the first input's ids, with `axis` replaced by `by` fixed axes."""
    source = node.all_input_nodes[0]
    axis %= len(shape_of(source))
    axes = deps.freeze_axes(node, source, [axis], BY_NUMBER)
    return {other + (by - 1) * (other > axis): ids for other, ids in axes.items()}


@rule("select", "unbind")
def _select(deps: DependencyGraph, node: Node) -> Axes | list[Axes]:
    axes = _replaced(deps, node, arguments(node)["dim"], by=0)
    return [axes] * len(node.meta["val"]) if operation(node) == "unbind" else axes


@rule("index", "index_select")
def _index(deps: DependencyGraph, node: Node) -> Axes:
    given, (source, *indices) = arguments(node), node.all_input_nodes
    for index in indices:
        deps.freeze_axes(node, index, range(len(shape_of(index))), BY_NUMBER)
    used = [given["dim"]] if "dim" in given else [i for i, index in enumerate(given["indices"]) if index is not None]
    if len(used) > 1 or -1 in shape_of(node):
        return deps.freeze_axes(node, source, range(len(shape_of(source))), BY_NUMBER)
    return _replaced(deps, node, used[0], by=len(shape_of(node)) - len(shape_of(source)) + 1)


@rule("gather")
def _gather(deps: DependencyGraph, node: Node) -> Axes:
    given = arguments(node)
    source, index, axes = given["self"], given["index"], {}
    for axis, size in enumerate(shape_of(node)):
        if axis == given["dim"] % len(shape_of(node)) or size != shape_of(source)[axis]:
            for each in (source, index):
                deps.freeze_axes(node, each, [axis], BY_NUMBER)
        else:
            axes[axis] = deps.tie(node, [deps.ids(source, axis), deps.ids(index, axis)])
    return axes


@rule("roll", "flip")
def _reorder(deps: DependencyGraph, node: Node) -> Axes:
    source = node.all_input_nodes[0]
    return deps.freeze_axes(node, source, arguments(node)["dims"] or range(len(shape_of(source))), "it reorders them")


@rule("pad", "constant_pad_nd")
def _pad(deps: DependencyGraph, node: Node) -> Axes:
    given, source = arguments(node), node.all_input_nodes[0]
    amounts, axes = given["pad"], deps.of(source)
    # A padding module's amounts are an attribute, so its zeros can be cut like any other channels.
    adjustable = isinstance(deps.module(node), nn.modules.padding._ConstantPadNd)
    scaling: list[Ids | None] = [None] * len(amounts)
    for place in range(0, len(amounts), 2):
        axis, pair = len(shape_of(node)) - 1 - place // 2, amounts[place : place + 2]
        if axis not in axes or not any(pair):
            continue
        if min(pair) < 0 or given.get("mode", "constant") != "constant":
            deps.freeze(node, axes.pop(axis), "it crops or mirrors them")
            continue
        front, back = (deps.fresh(amount) for amount in pair)
        if adjustable:
            scaling[place : place + 2] = front, back
        else:
            deps.freeze(node, np.concatenate([front, back]), "it adds a fixed number of zero channels")
        axes[axis] = np.concatenate([front, axes[axis], back])
    if adjustable:
        deps.attributes[module_of(node), "padding"] = scaling
    return axes
