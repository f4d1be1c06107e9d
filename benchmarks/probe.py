"""How well a probe predicts the times of ten pruned ResNet-18s.

    python -m benchmarks.probe FOLDER

The kit runs with two threads, in a new environment in FOLDER that has only ONNX Runtime and what that needs.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import prunelab
from benchmarks.harness import named_model, print_table

THREADS = "2"
REQUESTS = [
    *({"method": "magnitude", "keep": f"flops={share}%", "round_to": 16} for share in (80, 55, 35, 15)),
    *({"method": "random", "keep": f"flops={share}%", "round_to": 8} for share in (70, 45, 25)),
    *({"method": "first-blocks", "keep": f"flops={share}%"} for share in (80, 55)),
    {"method": "auto", "keep": "latency=50%", "options": {"samples": 128}},
]


def main(folder: Path) -> None:
    original, data = named_model("resnet18")
    kit = prunelab.probe(original, folder / "kit", force=True)
    subprocess.run([sys.executable, "-m", "venv", folder / "device"], check=True)
    subprocess.run([python := folder / "device/bin/python", "-m", "pip", "install", "-q", "onnxruntime"], check=True)
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode
    script, timings = [python, kit.script, "--threads", THREADS], folder / "kit/timings.json"
    subprocess.run(script, check=True)
    results = [
        prunelab.prune(original, data, target=timings, latency=True, steps=0, limit=8, train_limit=128, **each)
        for each in REQUESTS
    ]
    files = [prunelab.export(each.artifact, folder / f"{n}.onnx", force=True).path for n, each in enumerate(results)]
    measured = list(map(json.loads, subprocess.check_output([*script, "--model", *files]).splitlines()))
    errors = [
        (result.pruned.latency_ms / real["latency_ms"] - 1, real["speedup"] / result.speedup - 1)
        for result, real in zip(results, measured, strict=True)
    ]
    print(f"The kit: {kit.layers:,} layers, {kit.bytes:,} bytes")
    rows = (
        [
            request["method"],
            request["keep"],
            f"{result.pruned.latency_ms:.2f}",
            f"{real['latency_ms']:.2f}",
            *(f"{each:+.1%}" for each in error),
        ]
        for request, result, real, error in zip(REQUESTS, results, measured, errors, strict=True)
    )
    means = ["Mean size", "", "", "", *(f"{fmean(map(abs, each)):.1%}" for each in zip(*errors, strict=True))]
    print_table(
        ["Method", "Budget", "Predicted (ms)", "Measured (ms)", "Error", "As a share of the original's"], [*rows, means]
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
