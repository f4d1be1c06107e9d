"""The frontiers: from ResNet-18 alone with each seed, and from all three tuned models."""

import json
import resource
import time
from pathlib import Path

import prunelab
from benchmarks.frontier.files import keep
from benchmarks.frontier.originals import BATCH, SIDES, flowers, tuned

SEEDS = (0, 1, 2)
ALONE = [f"resnet18-seed-{seed}" for seed in SEEDS]
TOGETHER = "three-models"
ALONE_STEPS, TOGETHER_STEPS = 600, 2000
# A point is no better than its teacher, and the smallest model is the cheapest to improve. This counts as its time.
FURTHER_STEPS = 600


def make_frontier(folder: Path, name: str) -> None:
    """An accuracy is the frontier's own, which for int8 comes from running the export."""
    models = [tuned(folder, each) for each in (SIDES if name == TOGETHER else ["resnet18"])]
    steps, seed = (TOGETHER_STEPS, 0) if name == TOGETHER else (ALONE_STEPS, SEEDS[ALONE.index(name)])
    started = time.perf_counter()
    if name == TOGETHER:
        models[-1] = prunelab.train(models[-1], flowers(), steps=FURTHER_STEPS, training={"batch_size": BATCH}).artifact
    request = {"steps": steps, "seed": seed, "training": {"batch_size": BATCH}, "force": True}
    found = prunelab.frontier(models, flowers(), out=folder / "frontiers" / name, **request)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    for point in found.points + found.baselines[: name == ALONE[0]]:
        prunelab.export(point.artifact, file := folder / "files" / f"{name}.{point.name}.onnx", force=True)
        label = f"{point.source.removeprefix('timm:').split('.')[0]}, {point.to_dict()['input_shape'][1]} px"
        series = "original" if point.name == "original" else name
        keep(file, series, f"{label}, {point.artifact.precision}", 100 * point.measurement.accuracy)
    (folder / f"{name}.json").write_text(json.dumps({"seconds": seconds, "peak_gb": peak}))


def cost_of(folder: Path, name: str) -> dict[str, float]:
    return json.loads((folder / f"{name}.json").read_text())
