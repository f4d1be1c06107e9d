"""Which of a model's layers are int8, and in which way."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import nn
from torch.fx import Node

from prunelab.artifact.quantization import ActivationScale, Quantization
from prunelab.quantization.calls import quantizable_ops
from prunelab.quantization.fully_integer import FullyIntegerGraph
from prunelab.quantization.integer_graph import IntegerGraph
from prunelab.quantization.rounding import weight_scales
from prunelab.structure.graph.capturing import Graph
from prunelab.structure.graph.linear_ops import Owner, rectifier_after


@dataclass(frozen=True)
class Assignment:
    """Each layer's precision: float32 (`floats`), int8 storage alone (`weights_only`), or else integer arithmetic."""

    floats: frozenset[Owner]
    weights_only: frozenset[Owner]

    def moved(self, modules: Mapping[nn.Module, nn.Module]) -> "Assignment":
        """Return the assignment for a copy of the model, given the copy of each module that it still has."""
        both = self.floats, self.weights_only
        return Assignment(*(frozenset((modules[m], key) for m, key in owners if m in modules) for owners in both))

    def split(self, layer: nn.Module, factors: nn.Module) -> "Assignment":
        """Return the assignment in which a layer's factors have its precision."""
        new, both = {(each, "weight") for each in factors.children()}, (self.floats, self.weights_only)
        return Assignment(*(owners | new if (layer, "weight") in owners else owners for owners in both))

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
