"""Times a prunelab kit on this device, or with --model times your own exports beside the kit's original."""

import argparse
import json
import platform
import statistics
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

DESCRIPTION, MODELS = "kit.json", "models.zip"
TURN_SECONDS, FEWEST_TURNS = 0.02, 10
CONVERTED_VALUES = 2**17


def time_conversion() -> float:
    """Estimate the seconds that it takes to quantise one value, as those of one pass over it."""
    values, durations = np.ones(CONVERTED_VALUES, np.float32), []
    for _ in range(20):
        started = time.perf_counter()
        np.multiply(values, np.float32(1), out=values)
        durations.append(time.perf_counter() - started)
    return min(durations) / CONVERTED_VALUES


def median_seconds(runs: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Time the calls in turns, so that a drift in the device's speed hits all alike, and return their medians."""
    durations: list[list[float]] = [[] for _ in runs]
    for turn in range(max(FEWEST_TURNS, round(seconds / TURN_SECONDS))):
        for run, own in zip(runs, durations, strict=True):
            end, found = time.perf_counter() + min(TURN_SECONDS, seconds / 2), list[float]()
            while (started := time.perf_counter()) < end or not found:
                run()
                found.append(time.perf_counter() - started)
            # The first turn only warms up.
            own += found if turn else []
        if turn >= FEWEST_TURNS and min(map(sum, durations)) >= seconds:
            break
    return list(map(statistics.median, durations))


class Kit:
    """A kit's folder, ready to be timed. `runtime` is the runtime's own part of this script."""

    def __init__(self, folder: Path, runtime: Any, threads: int, seconds: float) -> None:
        self.description = json.loads((folder / DESCRIPTION).read_bytes())
        self._archive, self._runtime = zipfile.ZipFile(folder / MODELS), runtime
        self._threads, self._seconds = threads, seconds
        self._original = self._kit_model(0)

    def timings(self) -> dict[str, Any]:
        layers = []
        for number, group in enumerate(self.description["layers"]):
            print(f"Timing {len(group['shapes']):,} layers", flush=True)
            names = [name for name in self._archive.namelist() if name.startswith(f"layers-{number}/")]
            layers.append(self._runtime.layer_seconds(map(self._archive.read, names), self._threads))
        print(f"Timing {len(self.description['models'])} whole models", flush=True)
        numbers = range(1, len(self.description["models"]))
        pairs = [median_seconds([self._original, self._kit_model(number)], self._seconds) for number in numbers]
        original = statistics.median(before for before, _ in pairs)
        return {
            "format_version": self.description["format_version"],
            "kit": self.description,
            "device": f"{platform.system()} on {platform.machine()}",
            "runtime_version": self._runtime.version(),
            "threads": self._threads,
            "layer_seconds": layers,
            "model_seconds": [original, *(original * after / before for before, after in pairs)],
            "conversion_seconds": time_conversion(),
        }

    def compare(self, path: Path) -> dict[str, Any]:
        files = {ending: path.with_suffix(ending).read_bytes() for ending in self._runtime.ENDINGS}
        before, after = median_seconds([self._original, self._runner(files)], self._seconds)
        return {"model": str(path), "latency_ms": 1000 * after, "original_ms": 1000 * before, "speedup": before / after}

    def _kit_model(self, number: int) -> Callable[[], object]:
        return self._runner({each: self._archive.read(f"model-{number}{each}") for each in self._runtime.ENDINGS})

    def _runner(self, files: dict[str, bytes]) -> Callable[[], object]:
        """Return a call that runs the files. Free sizes are the kit's. Integers are 1, valid as a mask or token."""
        session, inputs = self._runtime.Session(files, self._threads), []
        for (shape, dtype), usual in zip(session.inputs, self.description["input_shapes"], strict=True):
            sizes = [other if n is None or isinstance(n, str) else n for n, other in zip(shape, usual, strict=True)]
            values = np.random.RandomState(0).rand(*sizes) if np.dtype(dtype).kind == "f" else np.ones(sizes)
            inputs.append(np.asarray(values, dtype))
        return lambda: session.run(inputs)


def main(folder: Path, runtime: Any) -> None:
    parser = argparse.ArgumentParser(description="Time this kit, or with --model your own exports beside its original.")
    parser.add_argument("--threads", type=int, default=1, help="as many as your program will use (default: 1)")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each whole model (default: 1)")
    parser.add_argument("--out", type=Path, default=folder / "timings.json", help="the timings file to write")
    parser.add_argument("--model", type=Path, nargs="+", default=[], help="exports to time; prints JSON for each")
    given = parser.parse_args()
    if given.threads < 1:
        parser.error("--threads must be 1 or more.")
    for path in given.model:
        if path.suffix != runtime.ENDINGS[0] or not path.is_file():
            parser.error(f"{path} is not a {runtime.ENDINGS[0]} file, which this kit's runtime takes.")
    kit = Kit(folder, runtime, given.threads, given.seconds)
    for path in given.model:
        print(json.dumps(kit.compare(path)), flush=True)
    if not given.model:
        given.out.write_text(json.dumps(kit.timings()))
        print(f"Wrote {given.out}. Give it to prunelab as --target.")
