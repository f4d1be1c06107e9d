"""Every model is scored and timed as an ONNX file, whoever made it."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from benchmarks import plain_int8
from prunelab.data import Feed
from prunelab.targets.deployed import Unscaled


@dataclass(frozen=True)
class Scored:
    """`series` is a rival or a frontier, and `label` one of its models."""

    series: str
    label: str
    accuracy: float
    file: str


def accuracy_of(file: Path, feed: Feed) -> float:
    """In percent."""
    scores = [plain_int8.scores(file, Unscaled(feed).take(part)) for part in torch.arange(len(feed)).split(256)]
    return 100 * float((torch.cat(scores).argmax(1) == feed.samples.labels).float().mean())


def keep(file: Path, series: str, label: str, accuracy: float) -> None:
    file.with_suffix(".json").write_text(json.dumps(asdict(Scored(series, label, accuracy, file.name))))
    print(f"{series}, {label}: {accuracy:.1f}", file=sys.stderr, flush=True)


def kept(folder: Path) -> list[Scored]:
    return [Scored(**json.loads(file.read_text())) for file in sorted(folder.glob("*.json"))]
