"""Measured time, size and accuracy of what `prune` returns, beside plain int8 and Torch-Pruning.

    python -m benchmarks.really_faster FOLDER [STEP...]

FOLDER keeps the ONNX files and their figures, so steps can run one at a time, and none is repeated. A step is a row's
name, `plain:MODEL`, `peer:ROW` or `table`; without any, all run. Every accuracy comes from running the file on the
test split, and `table` times each model's files in turns, at batch 1 with one thread.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

import prunelab
from benchmarks import auto_against_peer, plain_int8
from benchmarks.harness import TIMM, named_model, print_table, time_files
from prunelab.api.subject import Subject
from prunelab.targets.deployed import Unscaled
from prunelab.targets.onnx_runtime.layered import write_onnx

CALIBRATION_SAMPLES = 128


@dataclass(frozen=True)
class Row:
    model: str
    keep: str | None = None
    precision: str = "float32"
    steps: int = 0
    round_to: int | None = None

    def __str__(self) -> str:
        parts = [self.keep, self.precision == "int8" and "int8", self.steps and f"{self.steps} steps"]
        parts += [self.round_to and f"--round-to {self.round_to}"]
        return ", ".join(filter(None, parts))


ROWS = {
    "56-flops": Row("resnet56", "flops=50%"),
    "56-flops-8": Row("resnet56", "flops=50%", round_to=8),
    "56-latency": Row("resnet56", "latency=50%"),
    "56-latency-200": Row("resnet56", "latency=50%", steps=200),
    "20-flops": Row("resnet20", "flops=50%"),
    "18-flops": Row("resnet18", "flops=70%"),
    "50-flops": Row("resnet50", "flops=70%"),
    "50-int8-latency": Row("resnet50", "latency=41%", "int8"),
    "mobilenetv2-flops": Row("mobilenetv2", "flops=70%"),
    **{
        f"{model}-int8": Row(model, precision="int8")
        for model in ("mobilenetv2", "mobilenetv3", "efficientnet", "deit")
    },
}
RIVALS = [*(f"plain:{row.model}" for row in ROWS.values() if row.precision == "int8"), "peer:mobilenetv2-flops"]


def opened(folder: Path, model: str) -> Subject:
    """The model with its data. Its own export is recorded too."""
    subject = Subject.of(*named_model(model), None, torch.device("cpu"), 0)
    if not (file := folder / f"{model}.original.onnx").with_suffix(".json").exists():
        prunelab.export(subject.given, file, force=True)
        record(file, subject, label="The original")
    return subject


def record(file: Path, subject: Subject, **facts: object) -> None:
    """Score a file on the test split, and keep its figures beside it."""
    test = Unscaled(subject.feed(subject.splits(0)[0].test))
    scores = [plain_int8.scores(file, test.take(part)) for part in torch.arange(len(test.feed)).split(500)]
    accuracy = float((torch.cat(scores).argmax(1) == test.feed.samples.labels).float().mean())
    file.with_suffix(".json").write_text(json.dumps({"accuracy": accuracy} | facts))
    print(file.stem, accuracy, facts, file=sys.stderr, flush=True)


def ours(file: Path, row: Row) -> None:
    subject = opened(file.parent, row.model)
    request = {"keep": row.keep or (), "precision": row.precision, "steps": row.steps, "round_to": row.round_to}
    result = prunelab.prune(subject.given, subject.data, limit=8, **request)
    prunelab.export(result.artifact, file, force=True)
    record(file, subject, label=f"prunelab, {row}", seconds=result.seconds, int8=result.details.get("int8"))


def plain(file: Path, model: str) -> None:
    subject = opened(file.parent, model)
    splits = subject.splits(0)[0]
    inputs = (Unscaled(subject.feed(part)).spread(CALIBRATION_SAMPLES) for part in (splits.train, splits.val))
    choice = plain_int8.quantise(file.with_name(f"{model}.original.onnx"), file, *inputs)
    record(file, subject, label=f"Plain int8 ({choice})")


def peer(file: Path, row: Row) -> None:
    subject = opened(file.parent, row.model)
    model, found = auto_against_peer.run_peer(auto_against_peer.Row(f"timm:{TIMM[row.model]}", row.keep), subject, 0)
    write_onnx(subject.deployed(model), file)
    record(file, subject, label=f"Torch-Pruning, {row} ({found['choice']})")


def table(folder: Path) -> None:
    lines = []
    for model in dict.fromkeys(row.model for row in ROWS.values()):
        names = ["original", "plain", "peer", *(name for name, row in ROWS.items() if row.model == model)]
        files = [file for name in names if (file := folder / f"{model}.{name}.onnx").with_suffix(".json").exists()]
        timings = time_files(files, seconds=4) if files else []
        for file, timing in zip(files, timings, strict=True):
            found, size = json.loads(file.with_suffix(".json").read_text()), file.stat().st_size
            figures = [f"{100 * found['accuracy']:.1f}", f"{timing.median:.3g}"]
            figures += [f"{timings[0].median / timing.median:.2f}x", f"{size / files[0].stat().st_size:.0%}"]
            lines.append([model, found["label"], *figures, f"{found['seconds']:.0f}" if "seconds" in found else ""])
    print_table(["Model", "File", "Accuracy", "Time (ms)", "Speed-up", "Size", "Seconds to make"], lines)


def run(folder: Path, step: str) -> None:
    kind, _, name = step.rpartition(":")
    model = name if kind == "plain" else ROWS[name].model
    if not (file := folder / f"{model}.{kind or name}.onnx").with_suffix(".json").exists():
        plain(file, model) if kind == "plain" else (peer if kind else ours)(file, ROWS[name])


if __name__ == "__main__":
    (kept := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for each in sys.argv[2:] or [*ROWS, *RIVALS, "table"]:
        table(kept) if each == "table" else run(kept, each)
