"""Narrow the gap between a size that passes a test and one that fails it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

Result = TypeVar("Result")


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

    >>> from prunelab.search import halving
    >>> start = Bracket(Outcome(0, True), Outcome(100, False))
    >>> search(lambda size: Outcome(size, size**2 <= 50, size), halving, start).result
    7
    """
    bracket = start
    while (size := propose(bracket)) is not None:
        bracket = bracket.after(attempt(size))
    return bracket.passed
