"""Which tensors of a graph are held in bytes, once some of its layers compute in integers."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node

from prunelab.quantization.calls import quantizable_ops
from prunelab.structure.graph.capturing import Graph, arguments, module_of, operation, shape_of
from prunelab.structure.graph.linear_ops import LinearOp, rectifier_after
from prunelab.structure.graph.program import Step

# Their output holds only values of their input, so it shares that tensor's scale.
SELECTING = {"max_pool1d", "max_pool2d", "max_pool3d"}
NO_EFFECT = {"dropout", "feature_dropout", "clone", "contiguous", "detach"}

# From a tensor and the name of its scale, to the tensor after rounding.
Rounding: TypeAlias = Callable[[Tensor, str], Tensor]


class IntegerGraph:
    """The tensors that are rounded when the layers whose weights are named in `integer` compute in integers.

    A convolution takes bytes and gives bytes, as do the sums, joins and poolings between such convolutions. A Linear
    layer takes bytes and gives floats. Each rounded tensor has a name for its scale, which is the same for any choice
    of layers that rounds it.

    `outputs` are the nodes that give bytes. `inputs` has, for a node that takes bytes, those of its arguments that
    come as floats and are rounded for it alone. `producers` has the node that computes each of `outputs`, and
    `links` has (maker, tensor, taker) wherever bytes pass directly.
    """

    def __init__(self, graph: Graph, integer: Collection[str], fold_every_norm: bool = False) -> None:
        self.graph, self.ops = graph, {op.node: op for op in quantizable_ops(graph, fold_every_norm)}
        self.outputs: dict[Node, str] = {}
        self.inputs: dict[Node, dict[Node, str]] = {}
        self.links: list[tuple[Node, Node, Node]] = []
        self.producers: dict[Node, Node] = {}
        self._unchanged: set[Node] = set()
        # Outputs of convolutions that stay in float. A sum with one stays in float too, but stored artifacts have
        # scales for the sums with a shared one.
        floats: set[Node] = set()
        seen: Counter[str] = Counter()
        for node in graph.nodes:
            kind, sources = operation(node), [each for each in node.all_input_nodes if each in graph.fed]
            in_bytes = [each for each in sources if each in self.outputs]
            if op := self.ops.get(node):
                last = rectifier_after(op.normalised) or op.normalised
                if op.name in integer:
                    self._round_inputs(node, [op.source], op.label)
                if op.weight.ndim > 2 and op.name in integer:
                    self._round_output(node, last, f"{op.label}:output")
                elif op.weight.ndim > 2 and not op.is_shared:
                    floats.add(last)
            elif kind in SELECTING | NO_EFFECT and in_bytes:
                self.outputs[node], self.producers[node] = self.outputs[in_bytes[0]], self.producers[in_bytes[0]]
                if kind in NO_EFFECT:
                    self._unchanged.add(node)
            elif kind in SELECTING | NO_EFFECT and floats.intersection(sources):
                floats.add(node)
            elif _joins(node, sources):
                seen[place := f"{module_of(node)}/{kind}"] += 1
                name, last = f"{place}.{seen[place]}", rectifier_after(node) or node
                if in_bytes and not floats.intersection(sources) and (kind == "add" or in_bytes == sources):
                    self._round_inputs(node, sources, name)
                    self._round_output(node, last, f"{name}:output")
                else:
                    floats.add(last)

    def scale_of_input(self, op: LinearOp) -> str:
        return self.outputs.get(op.source) or self.inputs[op.node][op.source]

    def tensors(self) -> dict[str, Node]:
        """Return each rounded tensor, by the name of its scale."""
        rounded = [(name, node) for each in self.inputs.values() for node, name in each.items()]
        return dict(reversed([*((name, node) for node, name in self.outputs.items()), *rounded]))

    def with_rounding(self, step: Step, rounding: Rounding) -> Step:
        """Return the step with its arguments and its result rounded where they should be."""
        inputs = self.inputs.get(step.node, {})
        output = None if step.node in self._unchanged else self.outputs.get(step.node)
        if not inputs and output is None:
            return step
        nodes = list(dict.fromkeys(step.inputs()))

        def run(*values: Any) -> Any:
            given = {n: rounding(v, inputs[n]) if n in inputs else v for n, v in zip(nodes, values, strict=True)}
            args, kwargs = torch.fx.node.map_arg((step.args, dict(step.kwargs)), given.__getitem__)
            result = step.function(*args, **kwargs)
            return result if output is None else rounding(result, output)

        return Step(step.node, run, tuple(nodes))

    def _round_inputs(self, node: Node, sources: list[Node], name: str) -> None:
        self.inputs[node] = {
            source: f"{name}:input{number or ''}" for number, source in enumerate(sources) if source not in self.outputs
        }
        self.links += [(self.producers[source], source, node) for source in sources if source in self.outputs]

    def _round_output(self, node: Node, last: Node, name: str) -> None:
        self.outputs[last], self.producers[last] = name, node


def _joins(node: Node, sources: list[Node]) -> bool:
    """Tell whether this is a sum of two feature maps of one shape, or a concatenation of feature maps."""
    if len(shape_of(node)) < 3 or len(sources) < 2 or sources != node.all_input_nodes:
        return False
    if operation(node) == "add":
        return arguments(node).get("alpha", 1) == 1 and shape_of(sources[0]) == shape_of(sources[1])
    return operation(node) == "cat"
