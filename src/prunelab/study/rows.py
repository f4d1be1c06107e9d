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


def change(*path: str) -> Quantity:
    """In points, of the fraction that these keys lead to."""

    def read(record: Record) -> float | None:
        found = record.measurement
        for key in path[:-1]:
            found = found.get(key, {})
        return found.get(path[-1])

    def quantity(record: Record, base: Record) -> float | None:
        after, before = read(record), read(base)
        return None if after is None or before is None else 100 * (after - before)

    return quantity


def score(metric: str) -> Quantity:
    """A study's metric: a PSNR in dB, or else a share in percent."""

    def quantity(record: Record, base: Record) -> float | None:
        if metric == "fidelity":
            found = record.details.get("fidelity", 1.0 if record is base else None)
        else:
            found = record.measurement.get(metric, record.measurement.get("figures", {}).get(metric))
        return None if found is None else found * (1 if metric == "psnr" else 100)

    return quantity


def gain(metric: str) -> Quantity:
    """The change in `score`."""

    def quantity(record: Record, base: Record) -> float | None:
        after, before = score(metric)(record, base), score(metric)(base, base)
        return None if after is None or before is None else after - before

    return change(metric) if metric in BY_CLASS else quantity


@dataclass(frozen=True, eq=False)
class Row:
    """`cell` is its first seed's. `runs` has the seeds that gave a measurement: a collapsed run counts as it is."""

    cell: Cell
    runs: dict[int, Record] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.cell.label}, {self.cell.budget}" if self.cell.budget else self.cell.label

    @property
    def collapsed(self) -> int:
        return sum(record.status == "collapsed" for record in self.runs.values())


@dataclass(frozen=True)
class Contest:
    """All that ran on one model and one data set. `rows` has only those with a measurement."""

    name: str
    index: Index
    baselines: Mapping[int, Record]
    rows: list[Row]

    @classmethod
    def all_of(cls, results: Results) -> list["Contest"]:
        rows: dict[str, dict[tuple[str, str], Row]] = {}
        for cell, record in results:
            if cell.kind != "search":
                row = rows.setdefault(cell.setting, {}).setdefault((cell.label, cell.budget), Row(cell))
                if record.measured:
                    row.runs[cell.seed] = record
        contests = []
        for name, found in rows.items():
            baselines = next((row.runs for row in found.values() if row.cell.kind == "baseline"), {})
            paired = [Row(row.cell, {s: r for s, r in row.runs.items() if s in baselines}) for row in found.values()]
            if baselines:
                contests.append(cls(name, results.index, baselines, [row for row in paired if row.runs]))
        return contests

    @property
    def metric(self) -> str:
        """The study's own. For a model that lacks it, its task's figure, or else its fidelity."""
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
        """Zeros save no FLOPs, so where a weight method takes part, all are compared by non-zero parameters too."""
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
        """Paired by seed, which takes out what a seed's split and baseline add to both."""
        return self.summary({seed: first[seed] - second[seed] for seed in first if seed in second})


def by_label(rows: list[Row]) -> dict[str, list[Row]]:
    curves: dict[str, list[Row]] = {}
    for row in rows:
        curves.setdefault(row.cell.label, []).append(row)
    return curves
