"""A mean over seeds, with its 95% interval."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy import stats

from prunelab.study.spec import IntervalKind


@dataclass(frozen=True)
class Estimate:
    """A mean with its interval, mean ± margin. One seed gives neither a margin nor a deviation.

    >>> found = Estimate.of([1, 2, 3], "t")
    >>> round(found.margin, 3), found.is_clear
    (2.484, False)
    """

    mean: float
    deviation: float | None
    margin: float | None
    count: int

    @classmethod
    def of(cls, values: Iterable[float], kind: IntervalKind) -> "Estimate":
        sample = list(values)
        if len(sample) < 2:
            return cls(fmean(sample), None, None, len(sample))
        factor = float(stats.t.ppf(0.975, len(sample) - 1)) if kind == "t" else 1.96
        return cls(fmean(sample), stdev(sample), factor * stdev(sample) / math.sqrt(len(sample)), len(sample))

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.margin is not None and abs(self.mean) > self.margin + 1e-9
