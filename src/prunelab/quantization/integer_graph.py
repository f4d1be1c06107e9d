"""Which of a model's layers are int8, and which tensors of its graph are then held in bytes."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.fx import Node

from prunelab.artifact.quantization import ActivationScale, Quantization
from prunelab.quantization.calls import quantizable_ops
from prunelab.quantization.rounding import weight_scales
from prunelab.structure.graph.capturing import Graph, arguments, module_of, operation, shape_of
from prunelab.structure.graph.linear_ops import LinearOp, Owner, rectifier_after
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
        self.graph = graph
        self.ops = {op.node: op for op in quantizable_ops(graph, fold_every_norm)}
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
            kind = operation(node)
            sources = [each for each in node.all_input_nodes if each in graph.fed]
            in_bytes = [each for each in sources if each in self.outputs]
            op = self.ops.get(node)
            if op:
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
                place = f"{module_of(node)}/{kind}"
                seen[place] += 1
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

    def scales_by_place(self) -> dict[str, str]:
        """Return the name of the scale at each of the places of `AnyChoice` at which this choice rounds."""
        edges = {_place(source, node): name for node, each in self.inputs.items() for source, name in each.items()}
        return edges | {node.name: name for node, name in self.outputs.items()}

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


class AnyChoice(IntegerGraph):
    """A graph that rounds wherever some choice of integer layers does. It names places, and not scales."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, [op.name for op in quantizable_ops(graph)])
        self.outputs = {node: node.name for node in self.outputs}
        for _, source, node in self.links:
            self.inputs[node][source] = ""
        self.inputs = {node: {each: _place(each, node) for each in sources} for node, sources in self.inputs.items()}


def _place(source: Node, reader: Node) -> str:
    return f"{source.name}>{reader.name}"


def _joins(node: Node, sources: list[Node]) -> bool:
    """Tell whether this is a sum of two feature maps of one shape, or a concatenation of feature maps."""
    if len(shape_of(node)) < 3 or len(sources) < 2 or sources != node.all_input_nodes:
        return False
    if operation(node) == "add":
        return arguments(node).get("alpha", 1) == 1 and shape_of(sources[0]) == shape_of(sources[1])
    return operation(node) == "cat"


INPUT = ":input"
# Their output holds only values of their input.
MOVING = SELECTING | {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "slice", "select", "index_select"),
}


class FullyIntegerGraph(IntegerGraph):
    """A graph in which every layer computes in integers, and every tensor of floats is held in bytes, inputs too."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, (), fold_every_norm=True)
        self.outputs = {node: f"{INPUT}{number or ''}" for number, node in enumerate(graph.inputs) if _is_float(node)}
        fused, seen = set[Node | None](), Counter[str]()
        for node in graph.nodes:
            if node in fused or node not in graph.fed or not _is_float(node):
                continue
            kind = operation(node)
            source = next((each for each in node.all_input_nodes if each in self.outputs), None)
            op = self.ops.get(node)
            if op:
                self.inputs[node] = {}
                last = rectifier_after(op.normalised) or op.normalised
                self._round_output(node, last, f"{op.label}:output")
                fused |= {op.norm, last}
            elif source and (kind in MOVING | NO_EFFECT or _pads_with_zeros(node)):
                self.outputs[node] = self.outputs[source]
                self._unchanged |= {node} if kind in NO_EFFECT else set()
            else:
                place = f"{module_of(node)}/{kind}"
                seen[place] += 1
                last = (rectifier_after(node) if kind in ("add", "mul") else None) or node
                self._round_output(node, last, f"{place}.{seen[place]}:bytes")
                fused.add(last)


def _is_float(node: Node) -> bool:
    return bool(getattr(getattr(node.meta.get("val"), "dtype", None), "is_floating_point", False))


def _pads_with_zeros(node: Node) -> bool:
    return operation(node) in ("pad", "constant_pad_nd") and not arguments(node)["value"]


@dataclass(frozen=True)
class Assignment:
    """Each layer's precision: float32 (`floats`), int8 storage alone (`weights_only`), or else integer arithmetic."""

    floats: frozenset[Owner]
    weights_only: frozenset[Owner]
    # An estimate of what the rounding adds to the task's divergence, where one was made.
    loss: float = 0.0

    def moved(self, modules: Mapping[nn.Module, nn.Module]) -> "Assignment":
        """Return the assignment for a copy of the model, given the copy of each module that it still has."""
        both = self.floats, self.weights_only
        floats, weights_only = (frozenset((modules[m], key) for m, key in owners if m in modules) for owners in both)
        return Assignment(floats, weights_only, self.loss)

    def split(self, layer: nn.Module, factors: nn.Module) -> "Assignment":
        """Return the assignment in which a layer's factors have its precision."""
        new = {(each, "weight") for each in factors.children()}
        both = (self.floats, self.weights_only)
        floats, weights_only = (owners | new if (layer, "weight") in owners else owners for owners in both)
        return Assignment(floats, weights_only, self.loss)

    def integer_names(self, graph: Graph) -> list[str]:
        return [op.name for op in quantizable_ops(graph) if op.owner not in self.floats | self.weights_only]


def dummy_scales(graph: Graph, integer: Collection[str], target: str, fully_integer: bool = False) -> Quantization:
    """Return scales for timing and sizing only, with which the runtime fuses the same operations as with real ones."""
    found = IntegerGraph(graph, integer)
    weights = {op.name: weight_scales(op, True, fully_integer) for op in found.ops.values() if op.name in integer}
    tensors = found.tensors() | (FullyIntegerGraph(graph).tensors() if fully_integer else {})
    # Real scales all differ, and a converter saves operations and bytes between equal ones.
    activations = {
        name: ActivationScale(scale=0.02 + 1e-5 * number * fully_integer, zero_point=0 if _is_rectifier(node) else 128)
        for number, (name, node) in enumerate(tensors.items())
    }
    return Quantization(target=target, weights=weights, activations=activations)


def _is_rectifier(node: Node) -> bool:
    return any(rectifier_after(source) is node for source in node.all_input_nodes)
