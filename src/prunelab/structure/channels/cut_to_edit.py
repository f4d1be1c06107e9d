"""From a cut to the edit that makes it: the tensors to narrow, and the modules' size attributes to lower."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from torch.fx import Node

from prunelab.structure.channels.axis_rules import HEAD_COUNT
from prunelab.structure.channels.dependencies import DependencyGraph, Ids
from prunelab.structure.channels.groups import ChannelMap
from prunelab.structure.edits.kinds import Attributes, KeepChannels, Selection
from prunelab.structure.graph.capturing import WEIGHT_OPS, module_calls, module_of, operation, shape_of

WIDTH = re.compile(
    r"(\w+_)?(dim|channels?|chans|chs|features|planes|width|filters|units|hidden(_size)?)|d_\w+|all_head_size"
)
# Such a name means a width only if the module divides its channels into parts of that size, as YOLO's blocks do.
TERSE_WIDTH = re.compile(r"c|c_|ch")
NOT_A_WIDTH = re.compile(r"\w*(head_dim|dim_head|d_head|d_k|d_v|group_width|base_width|(image|img|input)_width)|_\w*")


def edit_for(channel_map: ChannelMap, cut: np.ndarray) -> KeepChannels:
    alike: dict[bytes, list[tuple[str, int]]] = defaultdict(list)
    for name, axes in channel_map.deps.tensors.items():
        for axis, ids in axes.items():
            kept = channel_map.kept(ids, cut)
            if not kept.all():
                alike[kept.tobytes()].append((name, axis))
    selections = tuple(Selection.of(np.frombuffer(kept, bool), axes) for kept, axes in alike.items())
    return KeepChannels(selections=selections, attributes=_new_attributes(channel_map, cut))


def _new_attributes(channel_map: ChannelMap, cut: np.ndarray) -> Attributes:
    """Return the size attributes that the cut changes, by module and name."""
    deps = channel_map.deps

    def scaled(value: int, ids: Ids | None) -> int:
        return value if ids is None or not len(ids) else value * int(channel_map.kept(ids, cut).sum()) // len(ids)

    changes: Attributes = defaultdict(dict)
    for (name, attribute), ids in deps.attributes.items():
        old = vars(deps.graph.model.get_submodule(name))[attribute]
        new = tuple(map(scaled, old, ids)) if isinstance(ids, list) else scaled(old, ids)
        if new != (tuple(old) if isinstance(ids, list) else old):
            changes[name][attribute] = new
    for (name, attribute), (old, meanings) in _width_attributes(deps).items():
        # The likeliest meaning counts, if all axes that fit it agree.
        by_meaning = ({scaled(old, ids) for ids in axes} for axes in meanings)
        new = next((values.pop() for values in by_meaning if len(values) == 1), old)
        if new != old:
            changes[name][attribute] = new
    return dict(changes)


def _width_attributes(deps: DependencyGraph) -> dict[tuple[str, str], tuple[int, list[list[Ids]]]]:
    """Find attributes such as `hidden_dim` that no rule has claimed, with their values and the axes they may mean.

    This goes by names, so it can be wrong. An attribute that the forward pass reads is checked by the twin.
    """
    members: dict[str, list[Node]] = defaultdict(list)
    for node in deps.graph.nodes:
        for name in dict.fromkeys(module_calls(node).values()):
            members[name].append(node)
    found = {}
    for name, nodes in members.items():
        for attribute, value in vars(deps.graph.model.get_submodule(name)).items():
            if type(value) is int and (name, attribute) not in deps.attributes:
                if HEAD_COUNT.fullmatch(attribute):
                    inner = set(map(module_of, nodes))
                    heads = [
                        ids
                        for (module, key), ids in deps.attributes.items()
                        if module in inner and HEAD_COUNT.fullmatch(key) and not isinstance(ids, list)
                        if vars(deps.graph.model.get_submodule(module))[key] == value
                    ]
                    found[name, attribute] = value, [heads]
                elif TERSE_WIDTH.fullmatch(attribute):
                    chunks = (node for node in nodes if operation(node) == "chunk" and module_of(node) == name)
                    parts = (ids for node in chunks for part in node.users for ids in deps.of(part).values())
                    found[name, attribute] = value, [[ids for ids in parts if len(ids) == value]]
                elif WIDTH.fullmatch(attribute) and not NOT_A_WIDTH.fullmatch(attribute):
                    found[name, attribute] = value, _candidate_axes(deps, name, nodes, attribute, value)
    return found


def _candidate_axes(deps: DependencyGraph, name: str, nodes: list[Node], attribute: str, value: int) -> list[list[Ids]]:
    """Return the sets of axes of length `value` that a module's attribute may mean, the likeliest first."""

    def axes(among: Iterable[Node]) -> list[Ids]:
        return [ids for node in among for ids in deps.of(node).values() if len(ids) == value]

    own = set(nodes)
    inputs = axes(n for node in nodes for n in node.all_input_nodes if n not in own and n in deps.graph.fed)
    outputs = axes(node for node in nodes if not own.issuperset(node.users))
    layers = [node for node in nodes if operation(node) in WEIGHT_OPS]
    if re.match(r"in(put)?_|num_input_", attribute):
        return [inputs]
    if re.match(r"out(put)?_", attribute):
        return [outputs]
    if attribute in ("num_features", "head_hidden_size"):
        return [outputs, axes(node.all_input_nodes[0] for node in layers[-1:]), axes(nodes)]
    ambiguous = (guess.node for guess in deps.guesses if module_of(guess.node) == name)
    written = axes(result for node in ambiguous for result in ([node] if shape_of(node) else node.users))
    return [axes(nodes), written, inputs, axes(layers[:1])]
