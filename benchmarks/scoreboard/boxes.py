"""The rows of object detectors. Each ONNX file is scored without prunelab: by Ultralytics, or by a COCO evaluator."""

import json
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
import torch
import transformers
from faster_coco_eval import COCO, COCOeval_faster
from onnxruntime import quantization
from PIL import Image

import prunelab
from benchmarks import plain_int8
from benchmarks.harness import data_folder
from benchmarks.scoreboard import yolo_tools
from benchmarks.scoreboard.bench import Bench, Scored, contest
from benchmarks.scoreboard.board import Contest, Entry, Row
from benchmarks.scoreboard.rivals import INT8_SAMPLES
from prunelab.data import Feed
from tests.boxes import keep_ultralytics_at_home

TIME = "20m"
DETR, DETR_SHAPE = "facebook/detr-resnet-50", (384, 512)


class Blood:
    """YOLO11n, trained from its configuration on the blood cells, once for all seeds and processors."""

    def __init__(self, bench: Bench) -> None:
        self.seed, self.folder, kept = bench.seed, bench.folder / "yolo11n", bench.folder.parent.parent / "yolo11n"
        self.split = "val" if bench.validation else "test"
        self.folder.mkdir(parents=True, exist_ok=True)
        keep_ultralytics_at_home(kept)
        # Ultralytics writes its caches among the labels.
        self.data, self.file = kept / "blood/data.yaml", kept / "best.pt"
        if not self.file.exists():
            shutil.copytree(data_folder() / "boxes/blood", self.data.parent, dirs_exist_ok=True)
            settings = {"imgsz": yolo_tools.SIDE, "epochs": yolo_tools.EPOCHS, "pretrained": False}
            shutil.copy(yolo_tools.trained("yolo11n.yaml", self.data, kept / "training", **settings), self.file)
        self.name = f"ultralytics:{self.file}"

    def score(self, file: Path, split: str | None = None) -> float:
        return yolo_tools.mean_average_precision(file, self.data, split or self.split)

    def exported(self, model: prunelab.Artifact | str, name: str, label: str, **facts: object) -> Scored:
        prunelab.export(model, file := self.folder / f"{name}.onnx", force=True)
        return Scored(file, Entry(label=label, score=self.score(file), **facts))

    def original(self) -> Scored:
        return self.exported(self.name, "original", "The original")

    def untrained(self) -> prunelab.PruneResult:
        result = prunelab.prune(self.name, self.data, keep="flops=50%", steps=0, seed=self.seed)
        result.save(self.folder / f"untrained-{self.seed}", force=True)
        return result

    def rivals(self, minutes: float, sides: Sequence[int], share: float) -> list[Scored]:
        """The original at smaller inputs and Torch-Pruning's cut, each tuned for so long, in floats and in int8."""
        minutes, found = math.ceil(minutes), []
        for side in (*sides, None):
            label = f"{side} pixels, tuned" if side else "Torch-Pruning, tuned"
            file = self.folder / f"{side or f'torch-pruning-{share}'}-for-{minutes}m.onnx"
            if not file.exists():
                cut = None if side else yolo_tools.cut_by_torch_pruning(self.file, share)
                # A trained model needs no warming up, and mosaics would take much of so short a time.
                settings = {"imgsz": side or yolo_tools.SIDE, "time": minutes / 60, "warmup_epochs": 0, "mosaic": 0}
                weights = yolo_tools.trained(self.file, self.data, file.with_suffix(""), cut, lr0=0.001, **settings)
                yolo_tools.as_onnx(weights, file)
            found.append(Scored(file, Entry(label=label, score=self.score(file))))
            found.append(self.in_int8(found[-1], side or yolo_tools.SIDE, f"{label}, in plain int8"))
        return found

    def in_int8(self, floats: Scored, side: int, label: str) -> Scored:
        """The best of the calibrators on validation data. The head's decoding stays in floats."""
        file = floats.file.with_stem(f"{floats.file.stem}-int8")
        if not file.exists():
            own = prunelab.load_model(self.name, input_shape=[side]).preprocessing
            images, _ = Feed(prunelab.load_data(self.data).main, own, torch.device("cpu")).take(
                torch.arange(INT8_SAMPLES)
            )
            names = [node.name for node in onnx.load(floats.file).graph.node]
            decoding = [name for name in names if name.startswith("/model.23/") and "/cv" not in name]
            tried = {}
            for calibrator in plain_int8.CALIBRATORS:
                attempt = file.with_stem(f"{file.stem}-{calibrator.name}")
                quantization.quantize_static(
                    floats.file,
                    attempt,
                    plain_int8.Reader(images, "images"),
                    per_channel=True,
                    activation_type=quantization.QuantType.QUInt8,
                    nodes_to_exclude=decoding,
                    calibrate_method=calibrator,
                    extra_options={"CalibStridedMinMax": plain_int8.STRIDE},
                )
                tried[attempt] = self.score(attempt, "val")
            shutil.copy(max(tried, key=tried.get), file)
        return Scored(file, Entry(label=label, score=self.score(file)))


def untrained(bench: Bench) -> Contest:
    work, started = Blood(bench), time.perf_counter()
    result = work.untrained()
    minutes = (time.perf_counter() - started) / 60
    ours = work.exported(result.artifact, f"untrained-{work.seed}", "prunelab", minutes=minutes)
    return contest(work.original(), ours, *work.rivals(minutes, [192], 0.5))


def without_prunelab(bench: Bench) -> Contest:
    """The score is that of Ultralytics' `val` on the `.pt`, and the rival's is prunelab's own figure."""
    work = Blood(bench)
    artifact, file = work.folder / f"untrained-{work.seed}", work.folder / "small.pt"
    if not artifact.exists():
        work.untrained()
    prunelab.export(artifact, file, force=True)
    data = prunelab.load_data(work.data)
    own = prunelab.evaluate(artifact, replace(data, test=getattr(data, work.split))).figures["map"]
    others = {"with its default padding": yolo_tools.mean_average_precision(file, work.data, work.split, rect=True)}
    ours = Entry(label="prunelab", score=work.score(file), others=others)
    return Contest(ours=ours, rivals=[Entry(label="prunelab's own figure", score=100 * own)])


def frontier(bench: Bench) -> Contest:
    """prunelab's file is the fastest point that is within one point on validation data."""
    work = Blood(bench)
    out = work.folder / f"frontier-{work.seed}"
    found = prunelab.frontier(work.name, work.data, time=TIME, seed=work.seed, out=out, force=True)
    within = [each for each in (*found.points, *found.baselines) if each.validation_drop <= 1]
    best, minutes = max(within, key=lambda each: each.speedup), found.seconds / 60
    ours = work.exported(best.artifact, f"frontier-{work.seed}", "prunelab", minutes=minutes)
    return contest(work.original(), ours, *work.rivals(int(TIME[:-1]), [160, 128], 0.25))


def beats_the_rivals(found: Contest) -> bool:
    fastest = max((each.speedup for each in found.rivals if each.score >= found.ours.score), default=1)
    return found.drop <= 1 and found.ours.speedup >= max(3.5, 1.5 * fastest)


def detr_map(file: Path, folder: Path, split: str) -> float:
    """Images and outputs go through DETR's own processor."""
    height, width = DETR_SHAPE
    settings = {"size": {"height": height, "width": width}, "do_normalize": False}
    processor, session = (
        transformers.AutoImageProcessor.from_pretrained(DETR, **settings),
        onnxruntime.InferenceSession(file),
    )
    labels, rows = json.loads((folder / f"annotations/instances_{split}.json").read_text()), []
    for entry in labels["images"]:
        image = Image.open(folder / split / entry["file_name"]).convert("RGB")
        pixels = processor(image, return_tensors="pt").pixel_values.numpy()
        logits, boxes = map(torch.from_numpy, session.run(["logits", "pred_boxes"], {"pixel_values": pixels}))
        outputs = SimpleNamespace(logits=logits, pred_boxes=boxes)
        (found,) = processor.post_process_object_detection(outputs, 0.0, [image.size[::-1]])
        for score, kind, (left, top, right, bottom) in zip(
            *(found[key].tolist() for key in ("scores", "labels", "boxes")), strict=True
        ):
            box = [left, top, right - left, bottom - top]
            rows.append({"image_id": entry["id"], "category_id": kind, "score": score, "bbox": box})
    truths = COCO(labels)
    run = COCOeval_faster(truths, truths.loadRes(rows), "bbox")
    run.run()
    return 100 * float(run.stats[0])


def detr(bench: Bench) -> Contest:
    folder, kept = data_folder() / "boxes/coco", bench.folder / "detr"
    kept.mkdir(parents=True, exist_ok=True)
    original = prunelab.load_model(f"hf:{DETR}", input_shape=DETR_SHAPE)
    result = prunelab.prune(original, folder, keep="latency=70%", time=TIME, limit=16, seed=bench.seed)
    result.save(kept / f"ours-{bench.seed}", force=True)

    def scored(model: prunelab.Artifact, label: str, minutes: float = 0.0) -> Scored:
        prunelab.export(model, file := kept / f"{label}.onnx", force=True)
        score = detr_map(file, folder, "train" if bench.validation else "test")
        return Scored(file, Entry(label=label, score=score, minutes=minutes))

    return contest(scored(original, "The original"), scored(result.artifact, "prunelab", result.seconds / 60))


ROWS = {
    "yolo-untrained": Row(
        "YOLO11n, blood cells, `flops=50%`, `--steps 0`",
        untrained,
        "Within 0.5 of mAP, at 1.7x",
        lambda found: found.drop <= 0.5 and found.ours.speedup >= 1.7,
    ),
    "yolo-pt": Row(
        "The same as a `.pt`, by Ultralytics' `val`",
        without_prunelab,
        "Within 0.5 of prunelab's own figure",
        lambda found: abs(found.ours.score - found.rivals[0].score) <= 0.5,
    ),
    "yolo-frontier": Row(
        f"YOLO11n, blood cells, `frontier`, `--time {TIME}`",
        frontier,
        "3.5x within 1 of mAP, and 1.5x faster than any rival that is as accurate",
        beats_the_rivals,
    ),
    "detr": Row(
        f"DETR-ResNet-50, COCO sample, `latency=70%`, `--time {TIME}`",
        detr,
        "Within 2 of mAP",
        lambda found: found.drop <= 2 and found.ours.speedup >= 1 / 0.7,
    ),
}
