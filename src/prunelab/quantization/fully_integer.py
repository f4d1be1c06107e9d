"""Which scale each tensor has in a model that never leaves the integers, as on a microcontroller."""

from collections import Counter

from torch.fx import Node

from prunelab.quantization.integer_graph import NO_EFFECT, SELECTING, IntegerGraph
from prunelab.structure.graph.capturing import Graph, arguments, module_of, operation
from prunelab.structure.graph.linear_ops import rectifier_after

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
            kind, source = operation(node), next((each for each in node.all_input_nodes if each in self.outputs), None)
            if op := self.ops.get(node):
                self.inputs[node] = {}
                self._round_output(node, last := rectifier_after(op.normalised) or op.normalised, f"{op.label}:output")
                fused |= {op.norm, last}
            elif source and (kind in MOVING | NO_EFFECT or _pads_with_zeros(node)):
                self.outputs[node] = self.outputs[source]
                self._unchanged |= {node} if kind in NO_EFFECT else set()
            else:
                seen[place := f"{module_of(node)}/{kind}"] += 1
                last = (rectifier_after(node) if kind in ("add", "mul") else None) or node
                self._round_output(node, last, f"{place}.{seen[place]}:bytes")
                fused.add(last)


def _is_float(node: Node) -> bool:
    return bool(getattr(getattr(node.meta.get("val"), "dtype", None), "is_floating_point", False))


def _pads_with_zeros(node: Node) -> bool:
    return operation(node) in ("pad", "constant_pad_nd") and not arguments(node)["value"]
