"""Running and timing in ONNX Runtime, with only NumPy beside it. A probe's script holds this file."""

import json
import math
import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

ENDINGS = (".onnx",)
FEWEST_RUNS, MOST_RUNS, SECONDS = 4, 30, 0.3
CONVERSIONS = re.compile(r"Reorder|Transpose$|QuantizeLinear|DequantizeLinear")
TYPES = {"float": "float32", "double": "float64"}


def library() -> Any:
    # It sends usage data to its makers unless this is set before its import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_module("onnxruntime")


def version() -> str:
    return str(library().__version__)


def opened(source: bytes | Path, threads: int, profile: Path | None = None) -> Any:
    options = library().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # An idle session's threads would otherwise spin, and slow another one down.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return library().InferenceSession(source, options, providers=["CPUExecutionProvider"])


class Session:
    def __init__(self, files: Mapping[str, bytes], threads: int) -> None:
        self._session = opened(files[".onnx"], threads)
        ports = self._session.get_inputs()
        self._names, kinds = [each.name for each in ports], [each.type[len("tensor(") : -1] for each in ports]
        self.inputs = [(port.shape, TYPES.get(kind, kind)) for port, kind in zip(ports, kinds, strict=True)]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(self._session.run(None, dict(zip(self._names, inputs, strict=True))))


def layer_seconds(contents: Iterable[bytes], threads: int) -> list[float]:
    """Profile files of layers side by side, and return each layer's seconds without its ends' conversions."""
    found = []
    for content in contents:
        by_node, count = node_seconds(content, threads)
        seconds = [0.0] * count
        for (name, kind), least in by_node.items():
            if not CONVERSIONS.match(kind) and (named := re.search(r"layer(\d+):", name)):
                seconds[int(named[1])] += least
        found += seconds
    return found


def node_seconds(content: bytes, threads: int) -> tuple[dict[tuple[str, str], float], int]:
    """Profile a model, and return each node's seconds by its name and kind, and the number of outputs."""
    with tempfile.TemporaryDirectory() as folder:
        session = opened(content, threads, Path(folder) / "profile")
        shapes = {each.name: each.shape for each in session.get_inputs()}
        values = np.random.RandomState(0).randn(max(map(math.prod, shapes.values()))).astype(np.float32)
        feed = {name: values[: math.prod(shape)].reshape(shape) for name, shape in shapes.items()}
        started = time.perf_counter()
        for run in range(1, MOST_RUNS + 1):
            session.run(None, feed)
            if run >= FEWEST_RUNS and time.perf_counter() - started > SECONDS:
                break
        events = json.loads(Path(session.end_profiling()).read_bytes())
    microseconds = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            microseconds[event["name"], event["args"]["op_name"]].append(event["dur"])
    # Noise only adds, and the profiler counts whole microseconds. A mean over the faster half resolves less than one.
    means = {key: float(np.sort(each)[: len(each) // 2].mean()) / 1e6 for key, each in microseconds.items()}
    return means, len(session.get_outputs())
