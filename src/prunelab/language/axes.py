"""Which unit of a decoder each position of each of its tensors belongs to, by the channel engine's rules.

A cut decoder is built again from its configuration, so every size in its code follows the cut. A few rules therefore
tie less here than they must for a model that is narrowed in place.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch.fx import Node

from prunelab.data import Batch
from prunelab.structure.channels.dependencies import FIXED, RULES, Axes, DependencyGraph, Ids, Rule
from prunelab.structure.channels.engine import trace
from prunelab.structure.decoder import Decoder, input_axis
from prunelab.structure.graph.capturing import arguments, capture, operation, shape_of
from prunelab.structure.modules.tensors import named_tensors

Width: TypeAlias = Literal["hidden", "mlp", "heads", "groups"]
# A tensor's name and one of its dimensions.
Axis: TypeAlias = tuple[str, int]
# Attention is one operation, or two products. The first operand has the query heads, and the next ones the groups.
ATTENTION = {"scaled_dot_product_attention": 3, "matmul": 2}
# In attention's operands, (texts, heads, tokens, head size).
HEADS = 1


@dataclass(frozen=True)
class Members:
    """The `positions` along an axis that belong to one width, with the number of each one's unit."""

    positions: np.ndarray
    units: np.ndarray


def members_by_axis(model: Any, decoder: Decoder, heads: int, groups: int) -> dict[Axis, dict[Width, Members]]:
    """Follow the widths through `model`, which is the decoder with only its first layer."""
    ids = torch.zeros(2, 3, dtype=torch.long, device=decoder.weight.device)
    graph = capture(model, Batch(kwargs={"input_ids": ids, "use_cache": False}))
    deps = trace(graph, readings={}, protected=(), rules=RULES | _OWN_RULES)
    tensors = named_tensors(model)
    by_tensor = {id(tensors[name]): axes for name, axes in deps.tensors.items()}

    def read_by(writer: str) -> Ids:
        module = model.get_submodule(f"{decoder.path}.0.{writer}")
        return by_tensor[id(module.weight)][input_axis(module)]

    attention, mlp = (read_by(branch.writer) for branch in decoder.branches)
    stream = by_tensor[id(model.get_input_embeddings().weight)][1]
    shared = [each for node in graph.nodes for each in _attention_operands(node)[1:]]
    # Each is a width, ids that run through its units in order, and the number of those units.
    sources: list[tuple[Width, Ids, int]] = [("hidden", stream, len(stream)), ("mlp", mlp, len(mlp))]
    sources += [("heads", attention, heads)]
    sources += [("groups", deps.ids(each, HEADS), groups) for each in shared]

    count, tied_set = deps.tied_sets()
    unit_of_set = {width: np.full(count, -1) for width, _, _ in sources}
    for width, source, units in sources:
        unit_of_set[width][tied_set[source]] = np.arange(len(source)) * units // len(source)
        unit_of_set[width][tied_set[FIXED]] = -1

    def members(along: Ids) -> dict[Width, Members]:
        units = {width: each[tied_set[along]] for width, each in unit_of_set.items()}
        return {width: Members(np.flatnonzero(u >= 0), u[u >= 0]) for width, u in units.items() if u.max() >= 0}

    return {
        (name, axis): members(along)
        for name, tensor in tensors.items()
        for axis, along in by_tensor.get(id(tensor), {}).items()
    }


def _attention_operands(node: Node) -> list[Node]:
    return node.all_input_nodes[: ATTENTION.get(operation(node), 0)] if len(shape_of(node)) == 4 else []


def _attention(deps: DependencyGraph, node: Node) -> Axes | list[Axes]:
    """A query head may go while its key-value head stays."""
    operands = _attention_operands(node)
    return {HEADS: deps.ids(operands[0], HEADS)} if operands else RULES[operation(node)](deps, node)


def _slice(deps: DependencyGraph, node: Node) -> Axes:
    given = arguments(node)
    axes, axis = deps.of(given["self"]), given["dim"] % len(shape_of(node))
    if axis in axes:
        axes[axis] = axes[axis][given["start"] : given["end"] : given["step"]]
    return axes


def _split(deps: DependencyGraph, node: Node) -> list[Axes]:
    given = arguments(node)
    source, axis = given["self"], given["dim"] % len(shape_of(given["self"]))
    ends = np.cumsum([part.shape[axis] for part in node.meta["val"]])
    return [deps.of(source) | {axis: part} for part in np.split(deps.ids(source, axis), ends[:-1])]


def _transposed_linear(deps: DependencyGraph, node: Node) -> Axes:
    """GPT-2's `Conv1D`."""
    bias, source, weight, *_ = arguments(node).values()
    deps.tie(node, [deps.ids(source, 1), deps.ids(weight, 0)])
    return {1: deps.tie(node, [deps.ids(weight, 1), deps.ids(bias, 0)])}


_OWN_RULES: dict[str, Rule] = {
    **dict.fromkeys(ATTENTION, _attention),
    **dict.fromkeys(("chunk", "split", "split_with_sizes"), _split),
    "slice": _slice,
    "addmm": _transposed_linear,
}
