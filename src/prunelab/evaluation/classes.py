"""Scores for each class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

BENIGN = ("benign", "normal")
MOST_CLASSES_IN_MATRIX = 100


def class_scores(labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """The fields of a Measurement that come from predictions. Macro-F1 is over the classes in the test samples."""
    numbers = np.arange(len(classes))
    precision, recall, f1, support = precision_recall_fscore_support(labels, predicted, labels=numbers, zero_division=0)
    benign = [number for number, name in enumerate(classes) if name.casefold() in BENIGN]
    harmless = np.isin(labels, benign)
    small = len(classes) <= MOST_CLASSES_IN_MATRIX and (predicted >= 0).all()
    return {
        "accuracy": float((labels == predicted).mean()),
        "macro_f1": float(f1[support > 0].mean()),
        "per_class": {
            name: {
                "precision": float(precision[i]),
                "recall": float(recall[i]),
                "f1": float(f1[i]),
                "support": int(support[i]),
            }
            for i, name in enumerate(classes)
        },
        "confusion_matrix": confusion_matrix(labels, predicted, labels=numbers).tolist() if small else None,
        "false_alarm_rate": float(1 - np.isin(predicted[harmless], benign).mean()) if harmless.any() else None,
    }
