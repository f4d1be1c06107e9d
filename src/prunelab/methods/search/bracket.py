"""Narrowing the gap between a size that passes a test and one that fails it, and rules for the next size to try."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

MOST_MEASUREMENTS = 6


@dataclass(frozen=True)
class Outcome(Generic[Result]):
    """One attempt. `size` is the size that it reached, and `measured` the figure that its test read."""

    size: float
    passed: bool
    result: Result | None = None
    measured: float = 0.0


@dataclass(frozen=True)
class Bracket(Generic[Result]):
    """The nearest outcomes on each side of the boundary. `stalled` says that the last attempt passed, and no nearer."""

    passed: Outcome[Result]
    failed: Outcome[Result]
    attempts: int = 0
    stalled: bool = False

    def after(self, outcome: Outcome[Result]) -> "Bracket[Result]":
        counted = replace(self, attempts=self.attempts + 1, stalled=False)
        if not outcome.passed:
            return replace(counted, failed=outcome)
        progress = (outcome.size - self.passed.size) * (self.failed.size - self.passed.size)
        if self.passed.result is not None and progress <= 0:
            return replace(counted, stalled=True)
        return replace(counted, passed=outcome)


def search(
    attempt: Callable[[float], Outcome[Result]],
    propose: Callable[[Bracket[Result]], float | None],
    start: Bracket[Result],
) -> Outcome[Result]:
    """Try the sizes that `propose` gives until it gives None, and return the passing outcome nearest the boundary.

    >>> start = Bracket(Outcome(0, True), Outcome(100, False))
    >>> search(lambda size: Outcome(size, size**2 <= 50, size), halving, start).result
    7
    """
    bracket = start
    while (size := propose(bracket)) is not None:
        bracket = bracket.after(attempt(size))
    return bracket.passed


# Rules for the next size to try. Each gives None once the search is over.


def halving(bracket: Bracket[Any]) -> float | None:
    """Bisection over whole numbers."""
    ends = bracket.passed.size, bracket.failed.size
    return sum(ends) // 2 if abs(ends[0] - ends[1]) > 1 else None


def geometric(bracket: Bracket[Any], near: float) -> float | None:
    """Bisection of a share on a log scale, downwards, until the two ends are within the factor `near`."""
    passed, failed = bracket.passed.size, bracket.failed.size
    if passed <= near * failed:
        return None
    return math.sqrt(passed * failed) if failed else passed**2 / 2


def interpolating(bracket: Bracket[Any], ceiling: float, near: float) -> float | None:
    """Regula falsi on the measured figure, until it is between the share `near` of the ceiling and the ceiling."""
    under, over = bracket.passed, bracket.failed
    found = under.result is not None
    if found and (bracket.stalled or under.measured >= near * ceiling or bracket.attempts >= MOST_MEASUREMENTS):
        return None
    # Until one fits, each try aims lower, and the last at the smallest size.
    aim = ceiling * (1 + near) / 2 * (1 if found else max(0, 1 - 0.02 * bracket.attempts**2))
    return under.size + (over.size - under.size) * (aim - under.measured) / (over.measured - under.measured)
