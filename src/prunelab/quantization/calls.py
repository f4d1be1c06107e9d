"""The calls of the layers that can be int8.

A weight may serve several calls, as in a siamese tower, a head over several feature levels, or two tied modules. It is
rounded once and has one precision. Each call has its own scales for what it takes and gives.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node

from prunelab.structure.graph.capturing import Graph, arguments, operation
from prunelab.structure.graph.linear_ops import LinearOp, find_linear_ops


@dataclass(frozen=True, eq=False)
class Call(LinearOp):
    """One call of a layer.

    `label` names its scales. `family` has the nodes of all the layer's calls and norms, and `one_norm` says whether
    those calls have the same norm, or all have none.
    """

    label: str
    family: frozenset[Node]
    one_norm: bool

    @property
    def is_shared(self) -> bool:
        return len(self.given["weight"].users) > 1

    @property
    def shared_gain(self) -> Tensor:
        """The size of the factor that folding gives each output's weights in all the layer's calls."""
        if not (self.norm and self.one_norm):
            return self.weight.new_ones(self.width).float()
        gain, _ = self.affine(self.graph.state())
        return gain.abs().clamp(min=1e-12)

    @property
    def offset(self) -> tuple[Tensor, int] | None:
        """As for any layer, but the layer's other calls may use the tensor too."""
        mean = arguments(self.norm)["running_mean"] if self.norm else None
        for node, sign in ((self.given["bias"], 1), (mean, -1)):
            if node in self.graph.owners and self.family.issuperset(node.users):
                return getattr(*self.graph.owners[node]).detach(), sign
        return None


def quantizable_ops(graph: Graph, fold_every_norm: bool = False) -> list[Call]:
    """Return the calls of the layers that can be int8, in the graph's order.

    ONNX Runtime has no integer kernel for a transposed convolution. A weight that anything but such calls reads, as an
    embedding does, has to be stored in floats anyway.

    Folding a norm changes the weight's signs where its gain is negative. So where a layer's calls have different
    norms, those stay operations of their own, unless `fold_every_norm`.
    """
    ops = [op for op in find_linear_ops(graph, shared=True) if not op.transposed]
    by_weight = defaultdict(list)
    for op in ops:
        by_weight[op.given["weight"]].append(op)
    calls: dict[Node, Call] = {}
    for weight, own in by_weight.items():
        if len(own) == len(weight.users) and len({op.groups for op in own}) == 1:
            calls |= {call.node: call for call in _calls_of(own, fold_every_norm)}
    return [calls[op.node] for op in ops if op.node in calls]


def embedding_tables(graph: Graph) -> dict[Node, str]:
    """Return the calls of the embedding tables that can be int8, with each table's name. Nothing else may read one."""
    readers: dict[int, list[tuple[Node, Node]]] = defaultdict(list)
    for node, owner in graph.owners.items():
        readers[id(getattr(*owner))] += [(user, node) for user in node.users]
    found: dict[Node, str] = {}
    for uses in readers.values():
        if all(operation(user) == "embedding" and user.args[0] is node for user, node in uses):
            found |= {user: graph.names[node] for user, node in uses if node in graph.parameters}
    return found


def by_layer(calls: Iterable[Call]) -> dict[str, list[Call]]:
    """Group calls by the name of their weight."""
    layers = defaultdict(list)
    for call in calls:
        layers[call.name].append(call)
    return dict(layers)


def _calls_of(ops: list[LinearOp], fold_every_norm: bool) -> list[Call]:
    family = frozenset(node for op in ops for node in (op.node, op.norm) if node)
    one_norm = len({op.norm and op.norm.args[1:] for op in ops}) == 1
    calls = []
    for number, op in enumerate(ops):
        label = f"{op.name}@{number}" if number else op.name
        if one_norm or fold_every_norm or op.norm is None:
            calls.append(Call(op.graph, op.node, op.norm, op.skip, op.rectifier, label, family, one_norm))
        else:
            calls.append(Call(op.graph, op.node, None, None, None, f"{label}:before_norm", family, one_norm))
    return calls
