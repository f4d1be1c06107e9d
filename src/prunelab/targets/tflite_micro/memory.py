"""Flash and RAM on a microcontroller, and estimates of them for a plan."""

import math
from collections.abc import Callable

import numpy as np
from torch.fx import Node

from prunelab.quantization.fully_integer import FullyIntegerGraph
from prunelab.quantization.integer_graph import NO_EFFECT
from prunelab.structure.channels.cost_model import Remainder
from prunelab.structure.cost.layer_shapes import LayerShape
from prunelab.structure.graph.capturing import operation, shape_of
from prunelab.structure.graph.linear_ops import find_linear_ops
from prunelab.targets.converting import FileTarget
from prunelab.targets.deployed import Deployed
from prunelab.targets.target import Bytes, PlanSpace

# A layer's output has a bias, and a scale and a zero point for that and for its weights. In RAM it has two numbers.
# A Linear layer is per-tensor, so its output has only the bias.
FLASH_PER_OUTPUT, FLASH_PER_LAYER, RAM_PER_OUTPUT, RAM_PER_LAYER = 28, 450, 8, 300
BIAS_BYTES = 4
# Where several operations share the peak, no one cut lowers it. So a smooth maximum, this norm, has a share in it.
NORM, SMOOTH_SHARE = 16, 0.3


def _per_layer(space: PlanSpace, for_channel: int, for_unit: int, for_layer: int) -> Callable[[Remainder], np.ndarray]:
    """Return the sum of so many bytes for each convolution's channel, each Linear layer's unit, and each layer."""
    ops = find_linear_ops(space.costs.map.deps.graph)
    widths = space.costs.widths_of(ops)
    for_output = np.array([for_unit if op.weight.ndim == 2 else for_channel for op in ops])

    def total(left: Remainder) -> np.ndarray:
        inputs, outputs = widths(left)
        found: np.ndarray = ((for_output * outputs + for_layer) * (inputs > 0)).sum(-1)
        return found

    return total


class Flash(Bytes):
    """The size of the .tflite file. The interpreter's own code comes on top."""

    kind = "flash"
    target: FileTarget

    def estimator(self, space: PlanSpace) -> Callable[[Remainder], np.ndarray]:
        records = _per_layer(space, FLASH_PER_OUTPUT, BIAS_BYTES, FLASH_PER_LAYER)
        return lambda left: space.costs.sizes(left)["params"] + records(left)

    def measure(self, deployed: Deployed) -> float:
        return len(self.target.files(deployed)[self.target.endings[0]])


class Ram(Bytes):
    """The arena that the interpreter reports: the tensors that live at once at the worst moment, and its records."""

    kind = "ram"
    target: FileTarget

    def estimator(self, space: PlanSpace) -> Callable[[Remainder], np.ndarray]:
        tensors, alive = _lifetimes(FullyIntegerGraph(space.costs.map.deps.graph))
        values, records = space.costs.values_of(tensors), _per_layer(space, RAM_PER_OUTPUT, 0, RAM_PER_LAYER)

        def arena(left: Remainder) -> np.ndarray:
            at_once = values(left) @ alive.T
            smooth = np.linalg.norm(at_once, NORM, axis=-1)
            found: np.ndarray = (1 - SMOOTH_SHARE) * at_once.max(-1) + SMOOTH_SHARE * smooth + records(left)
            return found

        return arena

    def measure(self, deployed: Deployed) -> float:
        return float(self.target.facts(self.target.files(deployed))["ram_bytes"])


def _lifetimes(integer: FullyIntegerGraph) -> tuple[list[Node], np.ndarray]:
    """Return the arena's tensors, and as (operations, tensors) how many copies of each live during each operation."""
    graph = integer.graph
    tensors = [node for node in integer.outputs if operation(node) not in NO_EFFECT and math.prod(shape_of(node)) > 0]
    places = {node: place for place, node in enumerate(tensors)}

    def sources(node: Node) -> set[Node]:
        """Return the tensors that a node is computed from, through the operations that are fused into it."""
        fed = [each for each in node.all_input_nodes if each in graph.fed]
        return {found for each in fed for found in ({each} if each in places else sources(each))}

    alive = np.eye(len(tensors))
    for node, place in places.items():
        for source in sources(node):
            alive[places[source] : place + 1, places[source]] = 1
    for node, place in places.items():
        # The runtime's own padding of a strided convolution is not PyTorch's, so its input is padded by a copy.
        shape = LayerShape.of(op) if (op := integer.ops.get(integer.producers.get(node, node))) else None
        if shape and any(shape.padding) and max(shape.stride) > 1:
            alive[place, [places[source] for source in sources(node)]] += 1
    return tensors, alive
