"""The threshold that keeps false alarms under a rate, and the attacks that a model catches at it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from scipy.stats import binom
from torch import Tensor, nn

from prunelab.data import Feed, Samples
from prunelab.data.tables.chunks import RowStore
from prunelab.evaluation.measurement import class_logits
from prunelab.structure.modules.scores import LastBias
from prunelab.support.console import note
from prunelab.support.errors import PrunelabError

# The chance that a threshold's true rate is above the one that was asked for.
RISK = 0.05
# Rounding to int8 can leave a threshold a little short, and it is then raised again.
MOST_TRIES = 12
LEAST_RAISE = 0.01
# A batch has up to so many benign rows for each attack.
MOST_BENIGN_ODDS = 10


def allowed_alarms(samples: Samples, rate: float, flag: str, kind: str) -> int:
    """Return how many of the samples may raise an alarm, by a binomial bound. Identical rows count once."""
    distinct = len(samples)
    if distinct and isinstance(samples.store, RowStore):
        distinct = len(np.unique(samples.store.select(samples.rows.numpy()).identities()))
    needed = math.ceil(math.log(RISK) / math.log1p(-rate))
    if distinct < needed:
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
    """A false-alarm limit on the validation samples: `allowed` alarms on those of the classes `benign`.

    It is also the `Criterion` by which a detector's candidates are judged: the attacks that are caught at that limit.
    """

    name: ClassVar[str] = "detection_rate"
    title: ClassVar[str] = "Detection"
    counted: ClassVar[str] = "attacks"

    benign: tuple[int, ...]
    is_benign: np.ndarray
    allowed: int

    @classmethod
    def of(cls, val: Samples, benign: Sequence[int], rate: float) -> "Alarms":
        is_benign = np.isin(val.labels.numpy(), benign)
        allowed = allowed_alarms(val.subset(is_benign), rate, "--false-alarms", "benign rows")
        return cls(tuple(benign), is_benign, allowed)

    @property
    def count(self) -> int:
        return int((~self.is_benign).sum())

    def threshold(self, logits: np.ndarray) -> float:
        return threshold_for(margins_of(logits[self.is_benign], self.benign), self.allowed)

    def detected(self, logits: np.ndarray) -> np.ndarray:
        """Tell for each attack whether a model with these logits would catch it, once its threshold is set."""
        return margins_of(logits[~self.is_benign], self.benign) > self.threshold(logits)

    def passes(self, model: nn.Module, val: Feed) -> Tensor:
        return torch.from_numpy(self.detected(class_logits(model, val).numpy()))

    def repeats(self, labels: Tensor, usual: Tensor) -> Tensor:
        """Repeat the benign rows more, since at a low rate only the few that look most like attacks decide."""
        is_benign = torch.isin(labels, torch.tensor(self.benign))
        odds = min(math.sqrt(self.is_benign.sum() / max(self.allowed, 1)), MOST_BENIGN_ODDS)
        times = odds * int(usual[~is_benign].sum()) / max(int(usual[is_benign].sum()), 1)
        return usual.where(~is_benign, usual * max(round(times), 1))


def set_threshold(model: nn.Module, shipped: Callable[[], nn.Module], val: Feed, alarms: Alarms) -> float:
    """Raise the benign classes' bias until the shipped model gives few enough false alarms. Return the total raise."""
    bias = LastBias(model, val.example(), alarms.benign)
    threshold = 0.0
    for tried in range(MOST_TRIES):
        logits = class_logits(shipped(), val).numpy()
        if not np.isfinite(logits.max(1)).all():
            return threshold
        raised = int((~np.isin(logits[alarms.is_benign].argmax(1), alarms.benign)).sum())
        if tried and raised <= alarms.allowed:
            note(f"The threshold lets {raised:,} of {alarms.is_benign.sum():,} benign validation rows raise an alarm.")
            return threshold
        step = alarms.threshold(logits)
        if tried:
            step = max(step, LEAST_RAISE * 2**tried)
        bias.add(step)
        threshold += step
    raise PrunelabError(
        "In int8 the scores are too coarse for a threshold at this false-alarm rate. Raise it, or use float32."
    )
