"""Rules for the next size to try. Each gives None once the search is over."""

import math
from typing import Any

from prunelab.search.bracket import Bracket

MOST_MEASUREMENTS = 6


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
    under, over, found = bracket.passed, bracket.failed, bracket.passed.result is not None
    if found and (bracket.stalled or under.measured >= near * ceiling or bracket.attempts >= MOST_MEASUREMENTS):
        return None
    # Until one fits, each try aims lower, and the last at the smallest size.
    aim = ceiling * (1 + near) / 2 * (1 if found else max(0, 1 - 0.02 * bracket.attempts**2))
    return under.size + (over.size - under.size) * (aim - under.measured) / (over.measured - under.measured)
