"""Scores for each class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

BENIGN = ("benign", "normal")
MOST_CLASSES_IN_MATRIX = 100


def benign_among(classes: Sequence[str], names: Sequence[str] = ()) -> list[int]:
    """Return the indices of the classes with these names, or by default with the usual names for benign traffic."""
    return [number for number, name in enumerate(classes) if (name in names if names else name.casefold() in BENIGN)]


def class_scores(
    labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str], benign: Sequence[int] | None = None
) -> dict[str, Any]:
    """Return the fields of a `Measurement` that come from predictions. Macro-F1 is over the classes in `labels`."""
    numbers = np.arange(len(classes))
    precision, recall, f1, support = precision_recall_fscore_support(labels, predicted, labels=numbers, zero_division=0)
    benign = benign_among(classes) if benign is None else benign
    is_benign, alarms = np.isin(labels, benign), ~np.isin(predicted, benign)
    small = len(classes) <= MOST_CLASSES_IN_MATRIX and (predicted >= 0).all()
    return {
        "accuracy": float((labels == predicted).mean()),
        "macro_f1": float(f1[support > 0].mean()),
        "per_class": {
            name: {"precision": float(p), "recall": float(r), "f1": float(f), "support": int(count)}
            for name, p, r, f, count in zip(classes, precision, recall, f1, support, strict=True)
        },
        "confusion_matrix": confusion_matrix(labels, predicted, labels=numbers).tolist() if small else None,
        "false_alarm_rate": float(alarms[is_benign].mean()) if is_benign.any() else None,
        "detection_rate": float(alarms[~is_benign].mean()) if benign and not is_benign.all() else None,
    }
