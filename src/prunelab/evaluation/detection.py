"""Detection against false alarms, and the threshold that keeps those under a rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from scipy.stats import binom

from prunelab.data import Samples
from prunelab.data.tables.chunks import RowStore
from prunelab.data.tables.columns import ColumnStore
from prunelab.data.tables.packets import PacketStore
from prunelab.support.errors import PrunelabError

# The chance that a threshold's true rate is above the one that was asked for.
RISK = 0.05
CURVE = tuple(step * 10.0**power for power in range(-4, 0) for step in (1, 1.5, 2, 3, 5, 7))


def allowed_alarms(samples: Samples, rate: float, flag: str, kind: str) -> int:
    """Return how many of the samples may raise an alarm, by a binomial bound. Identical rows count once."""
    distinct = len(samples)
    if distinct and isinstance(samples.store, ColumnStore | PacketStore):
        distinct = len(np.unique(cast(RowStore, samples.store).select(samples.rows.numpy()).identities()))
    if distinct < (needed := math.ceil(math.log(RISK) / math.log1p(-rate))):
        raise PrunelabError(
            f"`{flag} {100 * rate:g}%` needs {needed:,} different {kind} in the validation data, which has "
            f"{distinct:,}. Give more with `--val`, or allow a higher rate."
        )
    most = int((binom.cdf(np.arange(distinct), distinct, rate) <= RISK).sum()) - 1
    return max(most, 0) * len(samples) // distinct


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


@dataclass(frozen=True)
class Alarms:
    """A false-alarm limit on the validation samples: `allowed` alarms on those of the classes `benign`."""

    benign: tuple[int, ...]
    is_benign: np.ndarray
    allowed: int

    @classmethod
    def of(cls, val: Samples, benign: Sequence[int], rate: float) -> "Alarms":
        is_benign = np.isin(val.labels.numpy(), benign)
        allowed = allowed_alarms(val.subset(is_benign), rate, "--false-alarms", "benign rows")
        return cls(tuple(benign), is_benign, allowed)

    def threshold(self, logits: np.ndarray) -> float:
        return threshold_for(margins_of(logits[self.is_benign], self.benign), self.allowed)

    def detected(self, logits: np.ndarray) -> np.ndarray:
        """Tell for each attack whether a model with these logits would catch it, once its threshold is set."""
        return margins_of(logits[~self.is_benign], self.benign) > self.threshold(logits)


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
