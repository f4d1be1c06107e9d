"""TensorFlow Lite for Microcontrollers as a target. Its files run here in its real interpreter."""

import math
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from prunelab.artifact.quantization import NumberFormat
from prunelab.quantization.calls import quantizable_ops
from prunelab.quantization.integer_graph import INPUT, NO_EFFECT, FullyIntegerGraph, dummy_scales
from prunelab.structure.channels.cost_model import Remainder
from prunelab.structure.cost import LayerShape
from prunelab.structure.graph.capturing import capture, operation, shape_of
from prunelab.structure.graph.linear_ops import find_linear_ops
from prunelab.support.console import native_output
from prunelab.support.errors import PrunelabError, from_extra
from prunelab.targets.converting import Files, FileTarget
from prunelab.targets.deployed import Deployed, Runner
from prunelab.targets.litert import flatbuffer
from prunelab.targets.shipped import FixedSize
from prunelab.targets.target import Bytes, PlanSpace
from prunelab.targets.tflite_micro.integer_file import HEADER, SOURCE, c_sources, channels_last, integer_file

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
        whole = ((for_output * outputs + for_layer) * (inputs > 0)).sum(-1)
        found: np.ndarray = whole + for_layer * space.costs.splits(left)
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
    # The weights are not in the arena, so their final values cannot change it.
    room = 0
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
        op = integer.ops.get(integer.producers.get(node, node))
        shape = LayerShape.of(op) if op else None
        if shape and any(shape.padding) and max(shape.stride) > 1:
            alive[place, [places[source] for source in sources(node)]] += 1
    return tensors, alive


EXTRA, TFLITE = "tflite-micro", ".tflite"
# The arena in which a model is tried. The interpreter then reports how much of it was used.
TRIAL_ARENA = 2**26
# The interpreter skips to a multiple of this at the arena's start.
ALIGNMENT = 16


class TfliteMicro(FileTarget):
    name, format, runtime, endings = "tflite-micro", "tflite", "TFLite Micro", (TFLITE, HEADER, SOURCE)
    integer_kernels = fully_integer = True
    precisions = (NumberFormat.INT8,)
    resources = {"flash": Flash, "ram": Ram}  # noqa: RUF012

    def require_installed(self) -> None:
        for module in ("tflite_micro.python.tflite_micro.runtime", "litert_torch"):
            from_extra(module, EXTRA)

    def convert(self, deployed: Deployed, batch: int) -> Files:
        """Convert the model. One without this target's scales gets made-up ones, which give the right size."""
        vectors, scales = deployed.as_vectors(), deployed.quantization
        if vectors.dtype != torch.float32:
            raise PrunelabError("A microcontroller's model takes measurements, and this one takes token ids.")
        graph = capture(vectors.model, vectors.scaled(vectors.example_inputs(1)))
        if scales is None or INPUT not in scales.activations:
            scales = dummy_scales(graph, [op.name for op in quantizable_ops(graph)], self.name, fully_integer=True)
        return {TFLITE: integer_file(vectors, graph, scales)}

    def open(self, files: Files) -> "_Session":
        return _Session(files[TFLITE])

    def runner(self, deployed: Deployed, files: Files) -> Runner:
        if deployed.quantization is None or INPUT not in deployed.quantization.activations:
            raise PrunelabError(
                "This model has no scales for TFLite Micro. Make them with `prune --target tflite-micro`."
            )
        session, vectors = self.session(files), deployed.as_vectors()

        def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            (scores,) = session.run([channels_last(vectors.scaled(torch.from_numpy(inputs[0]))).numpy()])
            return [scores.reshape(1, -1)]

        return FixedSize(deployed, run, self.runtime)

    def facts(self, files: Files) -> dict[str, Any]:
        content = files[TFLITE]
        model = flatbuffer.unpacked(content)
        kinds = sorted({flatbuffer.kind_of(model, each) for each in model.subgraphs[0].operators})
        return {"flash_bytes": len(content), "ram_bytes": _arena(content), "operations": kinds}

    def sources(self, deployed: Deployed, files: Files, name: str) -> Files:
        return c_sources(deployed.as_vectors(), files[TFLITE], self.facts(files), name)


@lru_cache(maxsize=8)
def _arena(content: bytes) -> int:
    """Return the arena's bytes: what the interpreter reports, or more if it cannot start in that."""
    sizes = _Session(content).reported_arena() + ALIGNMENT, TRIAL_ARENA, ALIGNMENT
    command = [sys.executable, "-P", str(Path(__file__).with_name("least_arena.py")), *map(str, sizes)]
    return int(subprocess.run(command, input=content, capture_output=True, check=True).stdout)


class _Session:
    """An open file that takes and gives floats, which it converts at the file's own scales."""

    def __init__(self, content: bytes) -> None:
        runtime = from_extra("tflite_micro.python.tflite_micro.runtime", EXTRA)
        try:
            with native_output() as printed:
                self._interpreter = runtime.Interpreter.from_bytes(content, arena_size=TRIAL_ARENA)
        except RuntimeError as error:
            cause = (printed[0].strip() or str(error)).splitlines()[0]
            raise PrunelabError(f"TFLite Micro cannot run this model: {cause}. `--target litert` may.") from error
        ports = self._interpreter.get_input_details(0), self._interpreter.get_output_details(0)
        self._input, self._output = (port["quantization_parameters"] for port in ports)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        whole = np.rint(inputs[0] / self._input["scales"][0]) + self._input["zero_points"][0]
        self._interpreter.set_input(whole.clip(-128, 127).astype(np.int8), 0)
        self._interpreter.invoke()
        steps = self._interpreter.get_output(0).astype(np.float32) - int(self._output["zero_points"][0])
        return [steps * self._output["scales"][0]]

    def reported_arena(self) -> int:
        with native_output() as printed:
            self._interpreter.print_allocations()
        return int(re.findall(r"Arena allocation total (\d+) bytes", printed[0])[0])
