"""What the benchmarks share: the data folder, timing and tables."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

import numpy as np

import prunelab
from prunelab.targets.onnx_runtime.onnx_file import onnxruntime
from prunelab.targets.timing import Timing, interleaved

TIMM = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_small_100.lamb_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
    "deit": "deit_tiny_patch16_224.fb_in1k",
}


def data_folder() -> Path:
    if "PRUNELAB_DATA" not in os.environ:
        sys.exit("Set PRUNELAB_DATA to the folder with the data sets; see docs/measurements.md.")
    return Path(os.environ["PRUNELAB_DATA"])


def cifar_resnet(name: str) -> "tuple[prunelab.Artifact, prunelab.Data]":
    data = prunelab.load_data(data_folder() / "cifar-10-batches-bin")
    return prunelab.load_model(name, data, weights=data_folder() / f"resnets/{name}.safetensors"), data


def named_model(name: str) -> "tuple[prunelab.Artifact, prunelab.Data]":
    """One of `TIMM` with the ImageNet sample, or a CIFAR ResNet."""
    if name not in TIMM:
        return cifar_resnet(name)
    data = prunelab.load_data(data_folder() / "imagenet-sample")
    return prunelab.load_model(f"timm:{TIMM[name]}", data), data


class OnnxFile:
    """A file as a user would run it: ONNX Runtime's defaults, one thread, one input."""

    def __init__(self, file: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(file, options)
        shape = self._session.get_inputs()[0].shape[1:]
        self._inputs = {"input": np.random.RandomState(0).rand(1, *shape).astype(np.float32)}

    def once(self) -> float:
        started = time.perf_counter()
        self._session.run(None, self._inputs)
        return time.perf_counter() - started


def time_files(files: Sequence[Path], seconds: float) -> list[Timing]:
    return interleaved(list(map(OnnxFile, files)), seconds)


def race(contenders: Mapping[str, Callable[[], object]], repeats: int = 3) -> dict[str, float]:
    """Each contender's median seconds. They take turns, so that drift in the machine hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    return {name: median(times) for name, times in seconds.items()}


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("| " + " | ".join(headers) + " |")
    print("|" + "---|" * len(headers))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
