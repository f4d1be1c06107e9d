"""Chains of Linear layers: each feeds the next alone, through element-wise operations."""

import math
from collections import Counter
from dataclasses import dataclass

from torch import Tensor, nn
from torch.fx import Node

from prunelab.structure.channels.elementwise_rules import is_elementwise
from prunelab.structure.graph.capturing import Graph, module_calls, module_of, operation, replayed, shape_of


@dataclass(frozen=True)
class Link:
    """A Linear layer, and what lies between it and the next.

    `modules` names the layer and the modules after it, which can all become identities. `fixed` are the operations
    that the model's own code applies, which have to stay. `positions` counts the layer's rows for one input.
    """

    layer: nn.Linear
    modules: tuple[str, ...]
    fixed: tuple[Node, ...]
    positions: int

    def through_fixed(self, x: Tensor) -> Tensor:
        for node in self.fixed:
            x = replayed(node, x)
        return x


def find_chains(graph: Graph) -> list[list[Link]]:
    calls = Counter({key: name for node in graph.nodes for key, name in module_calls(node).items()}.values())
    uses = Counter(id(p) for _, p in graph.model.named_parameters(remove_duplicate=False))

    def own_module(node: Node) -> nn.Module | None:
        module = graph.model.get_submodule(module_of(node))
        alone = calls[module_of(node)] == 1 and not list(module.children())
        return module if alone and all(uses[id(p)] == 1 for p in module.parameters()) else None

    chains: list[list[Link]] = []
    continues: dict[Node, list[Link]] = {}
    for node in graph.nodes:
        layer = own_module(node) if operation(node) == "linear" else None
        if type(layer) is not nn.Linear:
            continue
        modules, fixed, last = [module_of(node)], [], node
        while len(last.users) == 1:
            (following,) = last.users
            if not _keeps_channels(following, last, graph):
                break
            if own_module(following) is not None:
                modules.append(module_of(following))
            elif len(following.all_input_nodes) == 1:
                fixed.append(following)
            else:
                break
            last = following
        chain = continues.get(node.all_input_nodes[0], [])
        if not chain:
            chains.append(chain)
        positions = math.prod(shape_of(node)[:-1]) // shape_of(graph.input)[0]
        chain.append(Link(layer, tuple(dict.fromkeys(modules)), tuple(fixed), positions))
        if len(last.users) == 1:
            continues[last] = chain
    return chains


def _keeps_channels(node: Node, source: Node, graph: Graph) -> bool:
    fed_by_source = [each for each in node.all_input_nodes if each in graph.fed] == [source]
    simple = is_elementwise(node) or operation(node) in ("batch_norm", "layer_norm", "prelu")
    return fed_by_source and simple and shape_of(node) == shape_of(source)
