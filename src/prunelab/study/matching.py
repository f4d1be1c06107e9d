"""Methods at one size: as measured, or interpolated between two of a method's own results. Never extrapolated."""

import math
from dataclasses import dataclass
from statistics import fmean

from prunelab.study.results import Record
from prunelab.study.rows import Axis, Quantity, Row, SettingResults, by_label, ratio

# Sizes that differ by no more than this share count as the same.
SAME_SIZE = 0.01


def same_size(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=SAME_SIZE)


@dataclass(frozen=True)
class MatchedResult:
    """One method's result at a level. `blends` has each seed's records, with their weights in the interpolation."""

    label: str
    blends: dict[int, list[tuple[float, Record]]]
    interpolated: bool

    def values(self, setting: SettingResults, quantity: Quantity) -> dict[int, float]:
        found = {}
        for seed, blend in self.blends.items():
            parts = [(weight, quantity(record, setting.baselines[seed])) for weight, record in blend]
            if all(part is not None for _, part in parts):
                found[seed] = sum(weight * (part or 0.0) for weight, part in parts)
        return found


@dataclass(frozen=True)
class Level:
    """The methods at one size: `kept`, a share of the unpruned. The `absent` have no result on both sides of it."""

    kept: float
    entries: list[MatchedResult]
    absent: list[str]


def levels(setting: SettingResults, axis: Axis, rows: list[Row]) -> list[Level]:
    """Choose for each budget, of the sizes reached under it, the one at which most methods can be compared."""
    curves, found = by_label(rows), list[Level]()
    for budget in dict.fromkeys(row.cell.budget for row in rows):
        sizes = [fmean(setting.values(row, ratio(axis)).values()) for row in rows if row.cell.budget == budget]
        options = (level_at(setting, axis, curves, kept) for kept in sizes)
        best = max(options, key=lambda level: (len(level.entries), sum(not e.interpolated for e in level.entries)))
        # A size that is next to an earlier one would say the same again.
        is_repeat = any(math.isclose(best.kept, other.kept, rel_tol=3 * SAME_SIZE) for other in found)
        if len(best.entries) > 1 and not is_repeat:
            found.append(best)
    return sorted(found, key=lambda level: -level.kept)


def level_at(setting: SettingResults, axis: Axis, curves: dict[str, list[Row]], kept: float) -> Level:
    entries = [entry for label, rows in curves.items() if (entry := _entry(setting, axis, label, rows, kept))]
    return Level(kept, entries, [label for label in curves if all(label != each.label for each in entries)])


def _entry(setting: SettingResults, axis: Axis, label: str, rows: list[Row], kept: float) -> MatchedResult | None:
    blends, interpolated = {}, False
    for seed, base in setting.baselines.items():
        points = [(ratio(axis)(row.runs[seed], base) or 0.0, row.runs[seed]) for row in rows if seed in row.runs]
        below, above = [p for p in points if p[0] <= kept], [p for p in points if p[0] > kept]
        if exact := [record for size, record in points if same_size(size, kept)]:
            blends[seed] = [(1 / len(exact), record) for record in exact]
        elif below and above:
            (low, smaller), (high, larger) = max(below, key=lambda p: p[0]), min(above, key=lambda p: p[0])
            share = (kept - low) / (high - low)
            blends[seed], interpolated = [(1 - share, smaller), (share, larger)], True
    return MatchedResult(label, blends, interpolated) if blends else None
