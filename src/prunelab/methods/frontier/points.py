"""Models that a search has made, and the choice among them by time and by their drop on validation data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from prunelab.methods import Candidate

# Two times within this factor are one time.
SAME_TIME = 1.05
# A point that another matches in less time fills a gap only if it is this far from its neighbours.
LEAST_GAP = 1.2


@dataclass(frozen=True, eq=False)
class Point:
    """A measured candidate. It comes from the given model number `source`, and `time` is a share of the first's."""

    candidate: Candidate
    source: int
    time: float
    drop: float
    margin: float


def chosen(candidates: Sequence[Point], count: int) -> list[Point]:
    """Choose at most `count` points of the Pareto front, slowest first, spread evenly in the logarithm of time.

    If the front has too few, those follow that are behind it by less than the validation data can show.
    """
    leading: list[Point] = []
    for point in sorted(candidates, key=lambda each: (each.time, each.drop)):
        if not leading or point.drop < leading[-1].drop:
            # Of two that take the same time, the more accurate stays.
            leading = [each for each in leading if point.time > SAME_TIME * each.time] + [point]
    while len(leading) > count:
        inner = range(1, len(leading) - 1)
        del leading[min(inner, key=lambda place: leading[place + 1].time / leading[place - 1].time, default=0)]

    def gap(point: Point) -> float:
        return min(abs(math.log(point.time / each.time)) for each in leading)

    near = [p for p in candidates if not any(q.time < p.time and q.drop + p.margin <= p.drop for q in candidates)]
    while near and len(leading) < count and gap(farthest := max(near, key=gap)) >= math.log(LEAST_GAP):
        leading.append(farthest)
    return sorted(leading, key=lambda each: -each.time)
