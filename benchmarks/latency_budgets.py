"""Ten `latency=` requests, each timed again in a new process.

    python -m benchmarks.latency_budgets FOLDER [NUMBER...|table]

FOLDER keeps each request's export. `table` times them beside their originals, so run it on its own.
"""

import json
import subprocess
import sys
from pathlib import Path

import prunelab
from benchmarks.harness import named_model, print_table, time_files

# The accuracy does not matter here, so few inputs are calibrated on.
SAMPLES = 64
REQUESTS = [
    ("resnet20", "latency=70%", "float32"),
    ("resnet20", "latency=40%", "float32"),
    ("resnet20", "latency=1ms", "float32"),
    ("resnet56", "latency=60%", "float32"),
    ("resnet56", "latency=3ms", "float32"),
    ("resnet56", "latency=40%", "int8"),
    ("resnet18", "latency=70%", "float32"),
    ("resnet18", "latency=25ms", "int8"),
    ("mobilenetv2", "latency=80%", "float32"),
    ("mobilenetv2", "latency=10ms", "float32"),
]


def run(folder: Path, number: int) -> None:
    name, keep, precision = REQUESTS[number]
    model, data = named_model(name)
    if not (original := folder / f"{name}.onnx").exists():
        prunelab.export(model, original)
    result = prunelab.prune(model, data, keep=keep, precision=precision, steps=0, train_limit=SAMPLES, limit=8)
    prunelab.export(result.artifact, folder / f"{number}.onnx", force=True)
    (folder / f"{number}.json").write_text(json.dumps(result.budget))


def table(folder: Path) -> None:
    lines = []
    for number, (name, keep, precision) in enumerate(REQUESTS):
        if not (file := folder / f"{number}.json").exists():
            continue
        budget = json.loads(file.read_text())
        before, after = time_files([folder / f"{name}.onnx", folder / f"{number}.onnx"], seconds=2)
        kind, again = ("latency_ms", after.median) if keep.endswith("ms") else ("latency", after.median / before.median)
        shares = (f"{each / budget['ceilings'][kind]:.1%}" for each in (budget["achieved"][kind], again))
        lines.append([name, keep, precision, {True: "met", False: "missed", None: "busy"}[budget["met"]], *shares])
    print_table(["Model", "Request", "Precision", "Verdict", "Of the ceiling, as reported", "Timed again"], lines)


if __name__ == "__main__":
    (kept := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for each in sys.argv[2:] or map(str, range(len(REQUESTS))):
        table(kept) if each == "table" else run(kept, int(each))
    if not sys.argv[2:]:
        subprocess.run([sys.executable, "-m", __spec__.name, kept, "table"], check=True)
