"""A study's results by model and data, then by method and budget, each seed beside its own baseline."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from prunelab.study.intervals import Estimate
from prunelab.study.results import Cell, Index, Record, Results
from prunelab.study.spec import BY_CLASS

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
        names = self.index.metric, "accuracy", "psnr", "spearman", "fidelity"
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
