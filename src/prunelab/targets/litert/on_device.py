"""Running and timing in LiteRT, with only NumPy beside it. A probe's script holds this file."""

import importlib.metadata
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np

ENDINGS = (".tflite",)
# So many layers take turns, so that none finds its weights in the cache, as in a real model.
TOGETHER = 24
FEWEST_RUNS, MOST_RUNS, SECONDS = 4, 30, 0.05


def version() -> str:
    return importlib.metadata.version("ai-edge-litert")


class Session:
    def __init__(self, files: Mapping[str, bytes], threads: int) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self.interpreter = Interpreter(model_content=files[".tflite"], num_threads=threads)
        self.interpreter.allocate_tensors()
        self._inputs, self._outputs = self.interpreter.get_input_details(), self.interpreter.get_output_details()
        self.inputs = [(list(each["shape"]), each["dtype"]) for each in self._inputs]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for details, values in zip(self._inputs, inputs, strict=True):
            self.interpreter.set_tensor(details["index"], values.astype(details["dtype"], copy=False))
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(each["index"]) for each in self._outputs]


def layer_seconds(contents: Iterable[bytes], threads: int) -> list[float]:
    """Time files of one layer each. Noise only adds, so the faster half of the runs counts."""
    found, waiting = [], iter(contents)
    while sessions := [Session({".tflite": each}, threads) for each in islice(waiting, TOGETHER)]:
        for session in sessions:
            session.run([np.ones(shape, dtype) for shape, dtype in session.inputs])
        started = time.perf_counter()
        moments = [started]
        for run in range(1, MOST_RUNS + 1):
            for session in sessions:
                session.interpreter.invoke()
                moments.append(time.perf_counter())
            if run >= FEWEST_RUNS and moments[-1] - started > SECONDS:
                break
        found += np.sort(np.diff(moments).reshape(run, -1), 0)[: run // 2].mean(0).tolist()
    return found
