"""Mean average precision, from a COCO evaluator: against labels, or against the original's own boxes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch

from prunelab.data.batch import Batch
from prunelab.data.boxes import Boxes
from prunelab.structure.modules.outputs import Outputs, is_sound
from prunelab.support.errors import from_extra
from prunelab.tasks.metrics import Metric

if TYPE_CHECKING:
    from prunelab.tasks.detect import Detect

# As in COCO, so many boxes of each class count in an image.
MOST_BOXES = 100
# A drop's margin comes from its spread over so many parts of the images, at Student's one-sided 95% for that number.
PARTS, ONE_SIDED_95 = 6, 2.015


@dataclass(frozen=True)
class Precision:
    """One class's average precision at overlaps from 0.5 to 0.95 and at 0.5, and its number of true boxes."""

    map: float
    map50: float
    support: int


def evaluator() -> ModuleType:
    return from_extra("faster_coco_eval", "detect")


def average_precisions(truths: Sequence[Boxes], found: Sequence[Boxes]) -> dict[int, Precision]:
    """Return the figures of each class that has true boxes. Both lists have an entry for each image."""
    true_rows, found_rows = _annotations(truths), _annotations(found)
    counts = Counter(row["category_id"] for row in true_rows if not row["iscrowd"])
    if not counts:
        return {}
    coco, classes = evaluator(), sorted(counts)
    common = {"images": [{"id": n} for n in range(len(truths))], "categories": [{"id": n} for n in classes]}
    sets = (coco.COCO(common | {"annotations": rows}) for rows in (true_rows, found_rows))
    run = coco.COCOeval_faster(*sets, "bbox", print_function=lambda *_: None)
    run.params.maxDets = [MOST_BOXES]
    run.params.areaRng, run.params.areaRngLbl = run.params.areaRng[:1], ["all"]
    run.evaluate()
    run.accumulate()
    # (overlaps, classes), as the mean over the recalls
    precisions = run.eval["precision"][:, :, :, 0, -1].mean(1)
    pairs = zip(classes, precisions.T, strict=True)
    return {number: Precision(float(each.mean()), float(each[0]), counts[number]) for number, each in pairs}


def _annotations(images: Sequence[Boxes]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for image, boxes in enumerate(images):
        scores, crowds = (torch.zeros(len(boxes)) if each is None else each for each in (boxes.scores, boxes.crowds))
        columns = (each.tolist() for each in (boxes.corners, boxes.classes, scores, crowds))
        for (left, top, right, bottom), kind, score, crowd in zip(*columns, strict=True):
            size = right - left, bottom - top
            row = {"id": len(rows) + 1, "image_id": image, "category_id": kind, "score": score, "iscrowd": int(crowd)}
            rows.append(row | {"bbox": [left, top, *size], "area": abs(math.prod(size))})
    return rows


class MeanAveragePrecision(Metric):
    """The mean over the classes that have true boxes."""

    name = "map"
    title = "mAP at 0.5:0.95"
    other_titles: ClassVar[dict[str, str]] = {"map50": "mAP at 0.5"}

    def __init__(self, task: "Detect") -> None:
        super().__init__(task)
        self._detect = task
        self._truths: list[Boxes | None] = []
        self._found: list[Boxes] = []
        self._is_sound = True

    def truths_of(self, target: Any, batch: Batch) -> Sequence[Boxes | None]:
        labels = target if isinstance(target, list | tuple) and len(target) == len(batch) else [None] * len(batch)
        return [Boxes.of(each, batch.tensors[0].shape) for each in labels]

    def add(self, outputs: Outputs, target: Any, batch: Batch) -> None:
        self._truths += self.truths_of(target, batch)
        self._found += self._detect.filtered(outputs, batch)
        self._is_sound &= all(is_sound(outputs[name]) for name in self._detect.counted(outputs))
        vars(self).pop("_by_class", None)

    @cached_property
    def _by_class(self) -> dict[int, Precision]:
        return self._precisions(slice(None))

    def _precisions(self, images: slice) -> dict[int, Precision]:
        truths = [each for each in self._truths[images] if each is not None]
        return average_precisions(truths, self._found[images]) if len(truths) == len(self._found[images]) else {}

    def value(self) -> float | None:
        return fmean(each.map for each in self._by_class.values()) if self._by_class else None

    def figures(self) -> dict[str, float | None]:
        return {"map": self.value(), "map50": fmean(each.map50 for each in self._by_class.values())}

    def fields(self) -> dict[str, Any]:
        names = self._detect.classes or ()
        named = {n: names[n] if n < len(names) and names.count(names[n]) == 1 else str(n) for n in self._by_class}
        by_class = {named[number]: vars(each) for number, each in self._by_class.items()}
        return {"map_by_class": by_class, "collapsed": not self._is_sound}

    def margin(self, original: Self) -> float:
        drops = []
        for start in range(PARTS):
            before, after = (each._precisions(slice(start, None, PARTS)) for each in (original, self))
            if not before:
                return 0.0
            drops.append(100 * fmean(before[number].map - after[number].map for number in before))
        return ONE_SIDED_95 * stdev(drops) / math.sqrt(PARTS)


class MapAgreement(MeanAveragePrecision):
    """The same, with the boxes that the original would show in the place of labels."""

    name = "map_agreement"
    title = "mAP on the original's boxes"
    other_titles: ClassVar[dict[str, str]] = {}
    is_likeness = True

    def truths_of(self, target: Outputs, batch: Batch) -> Sequence[Boxes | None]:
        return [replace(each, scores=None) for each in self._detect.shown(target, batch)]

    def figures(self) -> dict[str, float | None]:
        return {self.name: self.value()}
