"""TensorFlow Lite for Microcontrollers as a target. Its files run here in its real interpreter."""

import re
import subprocess
import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prunelab.console import native_output
from prunelab.errors import PrunelabError, from_extra
from prunelab.quantization.assignment import dummy_scales
from prunelab.quantization.calls import quantizable_ops
from prunelab.quantization.fully_integer import INPUT
from prunelab.structure.graph.capturing import capture
from prunelab.targets.converting import Files, FileTarget
from prunelab.targets.deployed import Deployed, Runner
from prunelab.targets.fixed_size import FixedSize
from prunelab.targets.litert import flatbuffer
from prunelab.targets.tflite_micro.integer_file import channels_last, integer_file
from prunelab.targets.tflite_micro.memory import Flash, Ram
from prunelab.targets.tflite_micro.sources import HEADER, SOURCE, c_sources

EXTRA, TFLITE = "tflite-micro", ".tflite"
# The arena in which a model is tried. The interpreter then reports how much of it was used.
TRIAL_ARENA = 2**26
# The interpreter skips to a multiple of this at the arena's start.
ALIGNMENT = 16


class TfliteMicro(FileTarget):
    name, format, runtime, endings = "tflite-micro", "tflite", "TFLite Micro", (TFLITE, HEADER, SOURCE)
    integer_kernels = fully_integer = True
    precisions = ("int8",)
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
        model = flatbuffer.unpacked(content := files[TFLITE])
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
