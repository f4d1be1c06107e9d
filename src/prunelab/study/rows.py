"""A study's results by model, data, method and budget: their means over seeds, and methods compared at one size."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Literal, TypeAlias, get_args

from scipy import stats

from prunelab.study.results import Cell, Index, Record, Results
from prunelab.study.study_file import BY_CLASS, IntervalKind, Metric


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


# From a cell's record and its seed's baseline to a number, or to None if that was not measured.
Quantity: TypeAlias = Callable[[Record, Record], float | None]
Axis: TypeAlias = Literal["flops", "nonzero_params"]


def value(key: str, scale: float = 1.0) -> Quantity:
    return lambda record, _: None if record.measurement.get(key) is None else scale * record.measurement[key]


def ratio(key: str) -> Quantity:
    return lambda record, base: record.measurement[key] / base.measurement[key] if base.measurement[key] else None


def reduction(axis: Axis) -> Quantity:
    return lambda record, base: 100 * (1 - record.measurement[axis] / max(base.measurement[axis], 1))


def speedup(record: Record, _: Record) -> float | None:
    return record.baseline_latency_ms and record.baseline_latency_ms / record.measurement["latency_ms"]


def _less_baseline(quantity: Quantity, scale: float = 1) -> Quantity:
    def difference(record: Record, base: Record) -> float | None:
        after, before = quantity(record, base), quantity(base, base)
        return None if after is None or before is None else scale * (after - before)

    return difference


def change(*path: str) -> Quantity:
    """Return the change from the baseline, in points, of the fraction that these keys lead to in a measurement."""

    def read(record: Record, _: Record) -> float | None:
        found = record.measurement
        for key in path[:-1]:
            found = found.get(key, {})
        return found.get(path[-1])

    return _less_baseline(read, scale=100)


def score(metric: str) -> Quantity:
    """Return a study's metric: a PSNR in dB, or else a share in percent."""

    def quantity(record: Record, base: Record) -> float | None:
        if metric == "fidelity":
            found = record.details.get("fidelity", 1.0 if record is base else None)
        else:
            found = record.measurement.get(metric, record.measurement.get("figures", {}).get(metric))
        return None if found is None else found * (1 if metric == "psnr" else 100)

    return quantity


def gain(metric: str) -> Quantity:
    """Return the change in `score` from the baseline."""
    return change(metric) if metric in BY_CLASS else _less_baseline(score(metric))


@dataclass(frozen=True, eq=False)
class Row:
    """One method at one budget. `cell` is the first seed's, and `runs` has each measured seed, collapsed or not."""

    cell: Cell
    runs: dict[int, Record] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.cell.label}, {self.cell.budget}" if self.cell.budget else self.cell.label

    @property
    def collapsed(self) -> int:
        return sum(record.status == "collapsed" for record in self.runs.values())


@dataclass(frozen=True)
class SettingResults:
    """All that ran on one setting: a model with a data set. `rows` has only those with a measurement."""

    name: str
    index: Index
    baselines: Mapping[int, Record]
    rows: list[Row]

    @classmethod
    def all_of(cls, results: Results) -> list["SettingResults"]:
        rows: dict[str, dict[tuple[str, str], Row]] = {}
        for cell, record in results:
            if cell.kind != "search":
                row = rows.setdefault(cell.setting, {}).setdefault((cell.label, cell.budget), Row(cell))
                if record.measured:
                    row.runs[cell.seed] = record
        settings = []
        for name, found in rows.items():
            baselines = next((row.runs for row in found.values() if row.cell.kind == "baseline"), {})
            paired = [Row(row.cell, {s: r for s, r in row.runs.items() if s in baselines}) for row in found.values()]
            if baselines:
                settings.append(cls(name, results.index, baselines, [row for row in paired if row.runs]))
        return settings

    @property
    def metric(self) -> str:
        """The metric to compare by: the study's, or for a model that lacks it its task's, or else the fidelity."""
        first = next(iter(self.baselines.values()))
        # Of any other figure, such as an error, it is not known that more is better.
        names = self.index.metric, *get_args(Metric)
        return next(name for name in names if score(name)(first, first) is not None)

    @property
    def pruned(self) -> list[Row]:
        return [row for row in self.rows if row.cell.kind == "prune"]

    @property
    def unpruned(self) -> list[Row]:
        return [row for row in self.rows if row.cell.kind != "prune"]

    def axes(self) -> dict[Axis, list[Row]]:
        """Return the rows to compare by each measure of size. Zeros save no FLOPs, so weight methods need another."""
        structured = [row for row in self.pruned if not row.cell.sparse]
        found: dict[Axis, list[Row]] = {"flops": structured} if structured else {}
        if len(structured) < len(self.pruned):
            found["nonzero_params"] = self.pruned
        return found

    def values(self, row: Row, quantity: Quantity) -> dict[int, float]:
        found = {seed: quantity(record, self.baselines[seed]) for seed, record in row.runs.items()}
        return {seed: each for seed, each in found.items() if each is not None}

    def estimate(self, row: Row, quantity: Quantity) -> Estimate | None:
        return self.summary(self.values(row, quantity))

    def mean(self, row: Row, quantity: Quantity) -> float | None:
        found = self.estimate(row, quantity)
        return None if found is None else found.mean

    def summary(self, by_seed: Mapping[int, float]) -> Estimate | None:
        return Estimate.of(by_seed.values(), self.index.interval) if by_seed else None

    def difference(self, first: Mapping[int, float], second: Mapping[int, float]) -> Estimate | None:
        """Estimate the difference paired by seed, which takes out what a seed's split and baseline add to both."""
        return self.summary({seed: first[seed] - second[seed] for seed in first if seed in second})


def by_label(rows: list[Row]) -> dict[str, list[Row]]:
    curves: dict[str, list[Row]] = {}
    for row in rows:
        curves.setdefault(row.cell.label, []).append(row)
    return curves


# Methods at one size: as measured, or interpolated between two of a method's own results. Never extrapolated.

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
        exact = [record for size, record in points if same_size(size, kept)]
        if exact:
            blends[seed] = [(1 / len(exact), record) for record in exact]
        elif below and above:
            (low, smaller), (high, larger) = max(below, key=lambda p: p[0]), min(above, key=lambda p: p[0])
            share = (kept - low) / (high - low)
            blends[seed], interpolated = [(1 - share, smaller), (share, larger)], True
    return MatchedResult(label, blends, interpolated) if blends else None
