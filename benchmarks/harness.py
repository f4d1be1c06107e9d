"""What the benchmarks share: the data folder, timing and tables."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

import prunelab


def data_folder() -> Path:
    if "PRUNELAB_DATA" not in os.environ:
        sys.exit("Set PRUNELAB_DATA to the folder with the data sets; see docs/measurements.md.")
    return Path(os.environ["PRUNELAB_DATA"])


def cifar_resnet(name: str) -> "tuple[prunelab.Artifact, prunelab.Data]":
    data = prunelab.load_data(data_folder() / "cifar-10-batches-bin")
    return prunelab.load_model(name, data, weights=data_folder() / f"resnets/{name}.safetensors"), data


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
