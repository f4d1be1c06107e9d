"""One part of a report, and the words that the parts share."""

from dataclasses import dataclass

from prunelab.report.figures import Figure, Series
from prunelab.report.tables import Column, Table
from prunelab.study.rows import Quantity, Row, SettingResults, by_label

# The row of a model that was pruned already, where the unpruned one was not measured on the same samples.
GIVEN = "given"
AXES = {"flops": "FLOPs", "nonzero_params": "non-zero parameters"}
METRICS = {"accuracy": "accuracy", "macro_f1": "macro-F1", "detection_rate": "detection"}
METRICS |= {"mean_iou": "mean IoU", "psnr": "PSNR", "spearman": "Spearman correlation", "fidelity": "fidelity"}
METRICS |= {"exact_match": "exact match", "token_accuracy": "token accuracy", "map": "mAP"}
METHOD_AND_BUDGET = (Column("Method"), Column("Budget"))


@dataclass(frozen=True)
class Section:
    title: str
    items: list[Table | Figure]


def unit_of(metric: str) -> str:
    return "dB" if metric == "psnr" else "points"


def series(setting: SettingResults, rows: list[Row], x: Quantity, y: Quantity) -> Series:
    """Make a curve for each label, with a point for each row that has both quantities."""
    curves = {}
    for label, found in by_label(rows).items():
        points = [(setting.mean(row, x), setting.estimate(row, y)) for row in found]
        known = [(place, estimate) for place, estimate in points if place is not None and estimate]
        if known:
            curves[label] = known
    return curves
