"""Running and timing in OpenVINO, with only NumPy beside it. A probe's script holds this file."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

ENDINGS = (".xml", ".bin")
FEWEST_RUNS, MOST_RUNS, SECONDS = 4, 30, 0.3
CONVERSIONS = ("Reorder", "FakeQuantize", "Convert", "Transpose")


def library() -> Any:
    # Its import sends usage data to its makers unless this is set.
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    return import_module("openvino")


@cache
def core() -> Any:
    """Return the process's one Core.

    Each Core that runs on the CPU installs a stack for signal handlers, and puts the one before back when it goes. Two
    that go in the order they came leave a freed stack, and the next signal, such as Ctrl-C, crashes the process.
    """
    return library().Core()


def version() -> str:
    return str(library().__version__).partition("-")[0]


def compiled(model: Any, threads: int, profiled: bool = False) -> Any:
    """Compile a model in float32, which OpenVINO would round to bfloat16 on a processor that has it."""
    settings = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"ENABLE_CPU_PINNING": False, "PERF_COUNT": profiled}
    return core().compile_model(model, "CPU", settings)


class Session:
    def __init__(self, files: Mapping[str, bytes], threads: int) -> None:
        self.model = compiled(core().read_model(files[".xml"], files[".bin"]), threads)
        self._request = self.model.create_infer_request()
        self.inputs = [(list(each.shape), each.element_type.to_dtype()) for each in self.model.inputs]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(self._request.infer(list(inputs)).to_tuple())


def layer_seconds(contents: Iterable[bytes], threads: int) -> list[float]:
    """Profile ONNX files of layers side by side, and return each layer's seconds without its ends' conversions."""
    found = []
    for content in contents:
        model = compiled(core().read_model(content), threads, profiled=True)
        request, started, durations = model.create_infer_request(), time.perf_counter(), defaultdict(list)
        for tensor in request.input_tensors:
            tensor.data[...] = np.random.RandomState(0).randn(tensor.shape[-1])
        for run in range(1, MOST_RUNS + 1):
            request.infer()
            for node in request.profiling_info:
                if node.node_type not in CONVERSIONS and (named := re.match(r"layer(\d+):", node.node_name)):
                    durations[int(named[1]), node.node_name].append(run * node.real_time.total_seconds())
            if run >= FEWEST_RUNS and time.perf_counter() - started > SECONDS:
                break
        seconds = [0.0] * len(model.outputs)
        for (number, _), totals in durations.items():
            # The profiler gives the mean of all runs so far, and the first run is a slow one.
            seconds[number] += max(totals[-1] - totals[0], 0) / (len(totals) - 1)
        found += seconds
    return found
