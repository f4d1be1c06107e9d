"""A detector's figures on test samples: false alarms, detection, their curve, and the share that is unfamiliar."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from prunelab.artifact.detector import Detector, benign_among
from prunelab.data import Feed, Samples
from prunelab.evaluation.measurement import AddedFigures
from prunelab.intrusion.thresholds import margins_of, threshold_for

# The false-alarm rates at which the curve has its points.
CURVE = tuple(step * 10.0**power for power in range(-4, 0) for step in (1, 1.5, 2, 3, 5, 7))


def detector_figures(classes: Sequence[str], detector: Detector | None) -> AddedFigures | None:
    """Return what `measure` adds for a classifier with a benign class or a signal for unfamiliar rows; else None."""
    detector = detector or Detector()
    benign = benign_among(classes, detector.benign)
    familiar = detector.familiar
    if not benign and not familiar:
        return None

    def added(feed: Feed, logits: Tensor, predicted: Tensor) -> dict[str, Any]:
        fields = alarm_figures(logits.numpy(), predicted.numpy(), feed.samples, classes, benign)
        if familiar:
            counts = familiar.new_values_in(feed, predicted.numpy())
            fields["unfamiliar_rate"] = float((counts > familiar.most_new).mean())
        return fields

    return added


def alarm_figures(
    logits: np.ndarray, predicted: np.ndarray, samples: Samples, classes: Sequence[str], benign: Sequence[int]
) -> dict[str, Any]:
    """Return `false_alarm_rate`, `detection_rate` and `detection`. Each is None if the samples cannot show it."""
    is_benign = np.isin(samples.labels.numpy(), benign)
    is_alarm = ~np.isin(predicted, benign)
    # The test samples may have classes that the model has no score for.
    scored = logits.shape[1]
    scores_both_sides = 0 < sum(number < scored for number in benign) < scored
    return {
        "false_alarm_rate": float(is_alarm[is_benign].mean()) if is_benign.any() else None,
        "detection_rate": float(is_alarm[~is_benign].mean()) if benign and not is_benign.all() else None,
        "detection": detection_figures(logits, samples, classes, benign) if scores_both_sides else None,
    }


def detection_figures(
    logits: np.ndarray, samples: Samples, classes: Sequence[str], benign: Sequence[int]
) -> dict[str, Any] | None:
    """Return the `curve` of (false-alarm rate, detection rate), and recall `by_attack` under the ungrouped names."""
    labels = samples.labels.numpy()
    is_benign = np.isin(labels, benign)
    if is_benign.all() or not is_benign.any():
        return None

    margins = margins_of(logits, benign)
    curve = set()
    for allowed in {int(rate * is_benign.sum()) for rate in CURVE} - {0}:
        is_alarm = margins > threshold_for(margins[is_benign], allowed)
        curve.add((float(is_alarm[is_benign].mean()), float(is_alarm[~is_benign].mean())))

    caught = ~np.isin(logits.argmax(1), benign)
    names = np.array(classes, object)[labels] if samples.ungrouped is None else samples.ungrouped[samples.rows.numpy()]
    by_attack = {}
    for name in sorted(set(names[~is_benign])):
        own = (names == name) & ~is_benign
        by_attack[name] = {"recall": float(caught[own].mean()), "support": int(own.sum())}
    return {"curve": [list(point) for point in sorted(curve)], "by_attack": by_attack}
