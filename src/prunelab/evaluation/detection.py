"""Detection against false alarms, and the threshold that keeps those under a rate."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from prunelab.data import Samples
from prunelab.evaluation.criterion import Criterion

CURVE = tuple(step * 10.0**power for power in range(-4, 0) for step in (1, 1.5, 2, 3, 5, 7))


def threshold_for(margins: np.ndarray, allowed: int) -> float:
    """Return a threshold that at most `allowed` margins pass, halfway between the largest that may not and the next.

    >>> threshold_for(np.array([1.0, 5, 3, 3, 9]), 3)
    4.0
    """
    barred = float(np.sort(margins)[-1 - allowed])
    above = margins[margins > barred]
    return (barred + float(above.min())) / 2 if len(above) else barred + 1e-3 * max(abs(barred), 1)


def margins_of(logits: np.ndarray, benign: Sequence[int]) -> np.ndarray:
    """Return how far each row's likeliest attack leads its likeliest benign class."""
    is_benign = np.isin(np.arange(logits.shape[1]), benign)
    leads = logits[:, ~is_benign].max(1).astype(float) - logits[:, is_benign].max(1)
    margins: np.ndarray = np.nan_to_num(leads, nan=1e30, posinf=1e30, neginf=-1e30)
    return margins


class Alarms(Criterion, Protocol):
    @property
    def is_benign(self) -> np.ndarray: ...

    def detected(self, logits: np.ndarray) -> np.ndarray: ...


def detection_figures(
    logits: np.ndarray, samples: Samples, classes: Sequence[str], benign: Sequence[int]
) -> dict[str, Any] | None:
    """Return the `curve` of (false-alarm rate, detection rate), and recall `by_attack` under the ungrouped names."""
    labels = samples.labels.numpy()
    if (is_benign := np.isin(labels, benign)).all() or not is_benign.any():
        return None
    margins, caught = margins_of(logits, benign), ~np.isin(logits.argmax(1), benign)
    counts = sorted({int(rate * is_benign.sum()) for rate in CURVE} - {0})
    passed = (margins > threshold_for(margins[is_benign], count) for count in counts)
    curve = sorted({(float(each[is_benign].mean()), float(each[~is_benign].mean())) for each in passed})
    names = np.array(classes, object)[labels] if samples.ungrouped is None else samples.ungrouped[samples.rows.numpy()]
    rows = {name: (names == name) & ~is_benign for name in sorted(set(names[~is_benign]))}
    by_attack = {name: {"recall": float(caught[own].mean()), "support": int(own.sum())} for name, own in rows.items()}
    return {"curve": [list(point) for point in curve], "by_attack": by_attack}
