"""How much training is left, where the user gave no count of steps: the default's nominal seconds, or a clock's.

A phase has a `Price`, and an allowance turns that into steps. `Trainer` is the way in to both.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from prunelab.support import distributed
from prunelab.training.journal import Journal

# What `auto` trains for unless it is told, in the nominal seconds of `pricing.py`.
DEFAULT_SECONDS = 110.0
# By default a small data set is passed over at most so many times, or for so many steps if those are more.
MOST_PASSES, ALWAYS_WORTH = 30, 300
# Fewer steps than this only disturb a repaired model.
FEWEST_STEPS = 25
# A clock's pace is measured in this share of its time, on a number of steps between these.
TRIAL_SHARE, FEWEST_TRIED, MOST_TRIED = 0.04, 4, 300
# A clock that has run out still has so many seconds, since whether it is empty must be the same on every rank.
INSTANT = 1e-3

# Takes so many steps, undoes them, and returns the seconds of one.
Pace = Callable[[int], float]


@dataclass(frozen=True)
class Price:
    """What a phase costs in nominal seconds: each `step`, and once what is `fixed`, such as validation.

    Each of the first `storing_steps` also takes `storing`, for the teacher's outputs that are not stored yet.
    """

    step: float
    steps_per_epoch: int
    fixed: float = 0.0
    storing: float = 0.0
    storing_steps: int = 0
    # The most steps that are worth taking by default, if the usual limit on passes does not suit.
    most_steps: int = 0

    def of(self, steps: int) -> float:
        return self.fixed + steps * self.step + min(steps, self.storing_steps) * self.storing

    def steps_within(self, seconds: float) -> int:
        """Return the most steps that so many seconds pay for, or none if those are too few to help.

        >>> Price(step=0.1, steps_per_epoch=50, fixed=2, storing=0.2, storing_steps=50).steps_within(32.05)
        200
        """
        while_storing = (seconds - self.fixed) / (self.step + self.storing)
        afterwards = self.storing_steps + (seconds - self.of(self.storing_steps)) / self.step
        steps = int(max(while_storing, afterwards))
        return steps if steps >= FEWEST_STEPS else 0


class Allowance(ABC):
    """Seconds to train for. What depends on more than the run's settings goes through the `journal`."""

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Whether it can give no more steps. The time of day never changes the answer."""

    def seconds_to_deadline(self, journal: Journal) -> float:
        """Return the real time within which the steps that it gave must end. It is the same on every rank."""
        return math.inf

    @abstractmethod
    def share_left(self, journal: Journal) -> float: ...

    @abstractmethod
    def part(self, share: float, journal: Journal) -> "Allowance":
        """Return an allowance of this share of what is left. What that spends is gone from this one too."""

    @abstractmethod
    def spend(self, price: Price, pace: Pace, journal: Journal) -> int:
        """Return the steps of a phase that takes what is left."""


@dataclass
class Nominal(Allowance):
    """Seconds that are counted by formula, so that every processor takes the same steps."""

    seconds: float
    used: float = 0.0
    whole: "Nominal | None" = None

    @property
    def is_empty(self) -> bool:
        return self.used >= self.seconds

    def share_left(self, journal: Journal) -> float:
        return 0.0 if self.is_empty else 1 - self.used / self.seconds

    def part(self, share: float, journal: Journal) -> "Nominal":
        return Nominal(share * (self.seconds - self.used), whole=self)

    def spend(self, price: Price, pace: Pace, journal: Journal) -> int:
        def afforded() -> tuple[int, float]:
            most = price.most_steps or max(MOST_PASSES * price.steps_per_epoch, ALWAYS_WORTH)
            steps = min(price.steps_within(self.seconds - self.used), most)
            return steps, price.of(steps) if steps else 0.0

        # A run that resumes has fewer of the teacher's outputs in store, and would find another price.
        steps, seconds = journal.once("Counting steps", afforded)
        self._use(seconds)
        return steps

    def _use(self, seconds: float) -> None:
        self.used += seconds
        if self.whole:
            self.whole._use(seconds)


@dataclass
class Clock(Allowance):
    """The wall time from `start` to `end`, which are values of `now`. All work uses it up, and not only training."""

    start: float
    end: float

    @staticmethod
    def now(journal: Journal) -> float:
        """Return the monotonic time, plus what the stages that were read back had taken before the run was stopped."""
        return time.monotonic() + journal.earlier_seconds

    @property
    def is_empty(self) -> bool:
        return self.end <= self.start

    def hold_back(self, seconds: float) -> None:
        """End so much earlier, for work that follows all training."""
        self.end = max(self.end - seconds, self.start + INSTANT)

    def seconds_left(self, journal: Journal) -> float:
        return max(self.end - self.now(journal), 0.0)

    def seconds_to_deadline(self, journal: Journal) -> float:
        return distributed.from_rank_zero(self.seconds_left(journal))

    def share_left(self, journal: Journal) -> float:
        return journal.once("Clock", lambda: self.seconds_left(journal) / max(self.end - self.start, INSTANT))

    def part(self, share: float, journal: Journal) -> "Clock":
        now = self.now(journal)
        return Clock(now, now + share * max(self.end - now, INSTANT))

    def spend(self, price: Price, pace: Pace, journal: Journal) -> int:
        def afforded() -> int:
            left = self.seconds_to_deadline(journal)
            tried = int(min(max(TRIAL_SHARE * left / (price.step + price.storing), FEWEST_TRIED), MOST_TRIED))
            if not left:
                return 0
            # How many real seconds a nominal one takes here and now.
            slowness = pace(tried) / (price.of(tried) - price.of(tried - 1))
            return price.steps_within(self.seconds_left(journal) / slowness)

        return journal.once("Counting steps", afforded, shared=True)
