"""Rules for operations that rearrange a tensor's axes."""

import re
from collections.abc import Iterator

import numpy as np
from torch import nn
from torch.fx import Node

from prunelab.structure.channels.dependencies import Axes, DependencyGraph, Ids, rule
from prunelab.structure.channels.layer_rules import unknown_operation
from prunelab.structure.graph.capturing import arguments, module_of, operation, shape_of

HEAD_COUNT = re.compile(r"(num?_|n_?)?(attention_|attn_)?heads?|h")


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
        while difference := np.prod([before[a] for a in left]) - np.prod([after[a] for a in right]):
            (left if difference < 0 else right).append((old if difference < 0 else new).pop(0))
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
