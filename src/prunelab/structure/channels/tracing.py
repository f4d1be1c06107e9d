"""The walk over a graph that fills a dependency graph."""

from collections.abc import Collection, Mapping

from torch import nn
from torch.fx import Node

from prunelab.structure.channels import norm_rules, recurrent_rules, reshape_rules, slicing_rules  # noqa: F401 (rules)
from prunelab.structure.channels.dependencies import RULES, Axes, DependencyGraph, FrozenReason
from prunelab.structure.channels.elementwise_rules import POOLING, elementwise, is_elementwise, pooling
from prunelab.structure.channels.layer_rules import unknown_operation
from prunelab.structure.graph.capturing import Graph, module_of, operation, shape_of

OUTPUT = FrozenReason("output", "", "they are the model's outputs")


def trace(graph: Graph, readings: Mapping[Node, int], protected: Collection[nn.Module]) -> DependencyGraph:
    """Apply each operation's rule in order. `readings` says how to read each ambiguous size."""
    deps = DependencyGraph(graph, readings)
    for node in graph.nodes:
        layout = _apply_rule(deps, node)
        deps.layouts[node] = list(map(_without_fixed, layout)) if isinstance(layout, list) else _without_fixed(layout)
    deps.frozen[:0] = [(ids, OUTPUT) for node in graph.outputs for ids in deps.of(node).values()]
    for node, (owner, _) in graph.owners.items():
        if owner in protected and node.users:
            cause = FrozenReason("protect", graph.names[node].rpartition(".")[0], "it is protected")
            deps.frozen += [(ids, cause) for ids in deps.of(node).values()]
    _tie_attention_modules(deps)
    return deps


def _apply_rule(deps: DependencyGraph, node: Node) -> Axes | list[Axes]:
    name = operation(node)
    sized_by_data = any(-1 in shape_of(each) for each in (node, *node.all_input_nodes))
    if sized_by_data or (name != "getitem" and not str(node.target).startswith("aten.")):
        return unknown_operation(deps, node)
    if name in RULES:
        return RULES[name](deps, node)
    if match := POOLING.fullmatch(name):
        return pooling(deps, node, int(match[1]))
    return (elementwise if is_elementwise(node) else unknown_operation)(deps, node)


def _without_fixed(axes: Axes) -> Axes:
    return {axis: ids for axis, ids in axes.items() if ids.any()}


def _tie_attention_modules(deps: DependencyGraph) -> None:
    """Tie the input, the heads and the output of each nn.MultiheadAttention, which has one `embed_dim` for all."""
    for node in deps.graph.nodes:
        if operation(node) == "linear" and isinstance(module := deps.module(node), nn.MultiheadAttention):
            if not module._qkv_same_embed_dim:
                unknown_operation(deps, node)
                continue
            weight = node.all_input_nodes[1]
            rows = deps.ids(weight, 0).reshape(-1, module.embed_dim)
            width = deps.tie(node, [deps.ids(weight, 1), *rows])
            name = module_of(node)
            deps.attributes |= {(name, key): width for key in ("embed_dim", "kdim", "vdim", "num_heads")}
            deps.attributes |= {(f"{name}.out_proj", key): width for key in ("in_features", "out_features")}
