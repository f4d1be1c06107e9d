"""Rules for operations that rearrange a tensor's axes, or join, divide, pick from or pad it."""

import re
from collections.abc import Iterator

import numpy as np
from torch import nn
from torch.fx import Node

from prunelab.structure.channels.dependencies import Axes, DependencyGraph, Ids, rule
from prunelab.structure.channels.layer_rules import unknown_operation
from prunelab.structure.graph.capturing import arguments, module_of, operation, shape_of

HEAD_COUNT = re.compile(r"(num?_|n_?)?(attention_|attn_)?heads?|h")

BY_NUMBER = "it picks channels by their number"


@rule("view", "reshape", "unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
def _reshape(deps: DependencyGraph, node: Node) -> Axes:
    source, *like = node.all_input_nodes
    before, after, given = shape_of(source), shape_of(node), deps.of(source)
    axes = {}
    for old, new in _matching_runs(before, after):
        carrying = [axis for axis in old if axis in given]
        if not carrying:
            continue
        # In nn.MultiheadAttention the heads come after the positions, which have ids if they are learned.
        if isinstance(deps.module(node), nn.MultiheadAttention):
            carrying.reverse()
        deps.freeze_axes(node, source, carrying[1:], "it merges them with another axis of channels")
        column = given[carrying[0]].reshape([-1 if axis == carrying[0] else 1 for axis in old])
        ids = np.broadcast_to(column, [before[axis] for axis in old]).reshape([after[axis] for axis in new])
        varying = [axis for place, axis in enumerate(new) if np.diff(ids, axis=place).any()] or new[:1]
        likely = _likeliest_first(deps, node, varying)
        sized = operation(node) in ("view", "reshape", "unsafe_view", "unflatten")
        free = likely[deps.guess(node, ids.ravel(), len(likely)) if sized else 0]
        axes[free] = deps.tie_along(node, ids, new.index(free))
        if free != new[-1]:
            for name, count in _head_counts(deps.module(node)).items():
                if after[free] == count:
                    deps.track_attribute(node, name, count, axes[free])
    if like:
        axes = {axis: deps.tie(node, [ids, deps.ids(like[0], axis)]) for axis, ids in axes.items()}
    # A module such as nn.Unflatten keeps the sizes in an attribute, which has to follow the cut.
    written = _written_sizes(node)
    for name, value in vars(deps.module(node)).items():
        is_shape = re.search("shape|unflattened", name) and isinstance(value, tuple | list)
        if is_shape and list(value) == list(written.values()):
            scaling = [None if size == -1 else axes.get(axis) for axis, size in written.items()]
            deps.attributes[module_of(node), name] = scaling
    return axes


def _written_sizes(node: Node) -> dict[int, int]:
    """Return the sizes that the call spells out, by the axis of the result."""
    given = arguments(node)
    first = given["dim"] % len(shape_of(node.all_input_nodes[0])) if "sizes" in given else 0
    return dict(enumerate(given.get("size") or given.get("shape") or given.get("sizes") or [], first))


def _matching_runs(before: tuple[int, ...], after: tuple[int, ...]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest runs of axes that hold the same elements on both sides. Axes of size 1 belong to none."""
    old, new = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (before, after))
    while old and new:
        left, right = [old.pop(0)], [new.pop(0)]
        while True:
            difference = np.prod([before[a] for a in left]) - np.prod([after[a] for a in right])
            if difference < 0:
                left.append(old.pop(0))
            elif difference > 0:
                right.append(new.pop(0))
            else:
                break
        yield left, right


def _head_counts(module: nn.Module) -> dict[str, int]:
    return {name: value for name, value in vars(module).items() if type(value) is int and HEAD_COUNT.fullmatch(name)}


def _likeliest_first(deps: DependencyGraph, node: Node, axes: list[int]) -> list[int]:
    """Rank the axes that channels are split over by how likely each is the one that the model's code lets shrink."""
    if len(axes) == 1:
        return axes
    module, shape = deps.module(node), shape_of(node)
    if isinstance(module, nn.MultiheadAttention):
        # The first axis has inputs or positions, never heads.
        return [axes[-1] if operation(node) == "unflatten" else axes[0] or axes[1]]
    inferred = [axis for axis, size in _written_sizes(node).items() if size == -1]
    heads = [axis for axis in axes[:-1] if shape[axis] in _head_counts(module).values()]
    return sorted(axes, key=lambda axis: (axis in heads[-1:], axis in inferred, shape[axis], axis), reverse=True)[:2]


@rule("permute", "transpose", "swapaxes", "swapdims", "t", "numpy_T", "mT", "movedim", "moveaxis")
def _permute(deps: DependencyGraph, node: Node) -> Axes:
    source, name = node.all_input_nodes[0], operation(node)
    rank = len(shape_of(node))
    # An array whose every axis has its own number for a size shows where each one goes.
    marked = np.empty(range(rank))
    if name in ("permute", "t", "numpy_T"):
        moved = marked.transpose(*node.args[1:])  # type: ignore[arg-type]
    elif name in ("movedim", "moveaxis"):
        moved = np.moveaxis(marked, *node.args[1:])  # type: ignore[arg-type]
    else:
        moved = marked.swapaxes(*(node.args[1:] or (-1, -2)))  # type: ignore[arg-type]
    return {moved.shape.index(axis): ids for axis, ids in deps.of(source).items()}


@rule("expand", "broadcast_to")
def _expand(deps: DependencyGraph, node: Node) -> Axes:
    return _copies_for_heads(deps, node) | _aligned_at_end(deps, node)


@rule("repeat")
def _repeat(deps: DependencyGraph, node: Node) -> Axes:
    repeats = arguments(node)["repeats"]
    tiled = {axis: np.tile(ids, repeats[axis]) for axis, ids in _aligned_at_end(deps, node).items()}
    return _copies_for_heads(deps, node) | tiled


@rule("repeat_interleave")
def _repeat_interleave(deps: DependencyGraph, node: Node) -> Axes:
    given = arguments(node)
    if not isinstance(given["repeats"], int) or given["dim"] is None:
        return unknown_operation(deps, node)
    axes = deps.freeze_axes(node, node.all_input_nodes[0], [given["dim"]], "it repeats them")
    return _copies_for_heads(deps, node) | axes


def _aligned_at_end(deps: DependencyGraph, node: Node) -> Axes:
    """Return the ids of the first input, for a result that may have more axes in front."""
    source = node.all_input_nodes[0]
    added = len(shape_of(node)) - len(shape_of(source))
    return {axis + added: ids for axis, ids in deps.of(source).items()}


def _copies_for_heads(deps: DependencyGraph, node: Node) -> Axes:
    """Give ids to the copies of a mask that is repeated for each head, so that a head can go with its copy.

    Attention's masks are (inputs, heads, queries, keys) or (inputs * heads, queries, keys).
    """
    source, shape = node.all_input_nodes[0], shape_of(node)
    if len(shape) < 3 or source in deps.graph.learned:
        return {}
    before = (1, 1, 1, *shape_of(source))[-3]
    if shape[-3] == before:
        return {}
    copies = deps.fresh(shape[-3])
    # The number of copies may be a literal.
    deps.guess(node, copies)
    return {len(shape) - 3: copies}


@rule("pixel_shuffle", "pixel_unshuffle")
def _pixel_shuffle(deps: DependencyGraph, node: Node) -> Axes:
    source, channel = node.all_input_nodes[0], len(shape_of(node)) - 3
    axes = deps.freeze_axes(node, source, [-2, -1], "it treats them as positions")
    ids, count = deps.ids(source, channel), shape_of(node)[channel]
    moved: Ids = deps.tie_along(node, ids.reshape(count, -1), 0) if count < len(ids) else ids.repeat(count // len(ids))
    return axes | {channel: moved}


@rule("channel_shuffle")
def _channel_shuffle(deps: DependencyGraph, node: Node) -> Axes:
    source, groups = node.all_input_nodes[0], arguments(node)["groups"]
    places = deps.tie(node, list(deps.ids(source, 1).reshape(groups, -1)))
    return deps.of(source) | {1: places.repeat(groups)}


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
