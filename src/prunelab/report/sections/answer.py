"""The report's conclusion: which method is best at which size, and the search, gaps and warnings that qualify it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from prunelab.report.section import AXES, GIVEN, METRICS, Section, unit_of
from prunelab.report.tables import Column, Table, Value
from prunelab.study import Results
from prunelab.study.rows import (
    Axis,
    Estimate,
    Level,
    MatchedResult,
    Row,
    SettingResults,
    by_label,
    change,
    gain,
    level_at,
    levels,
    ratio,
    reduction,
    same_size,
    speedup,
)

POINTS = Column("", "+.2f")
VERDICTS = {"behind": "is clearly ahead of", "no clear difference": "shows no clear difference from"}
GAPS = {"failed": "failed", "collapsed": "collapsed", "out_of_reach": "out of reach", "missing": "not run yet"}


@dataclass(frozen=True)
class Standing:
    """A method's place at one size. `behind` is its paired difference from the leader."""

    entry: MatchedResult
    change: Estimate
    behind: Estimate | None

    @property
    def name(self) -> str:
        return f"{self.entry.label} (interpolated)" if self.entry.interpolated else self.entry.label

    @property
    def verdict(self) -> str:
        if self.behind is None or self.behind.margin is None:
            return "too few seeds to tell"
        if not self.behind.is_clear:
            return "no clear difference"
        # Over the seeds that both have, the order can be another than over all.
        return "behind" if self.behind.mean < 0 else "ahead"


def standings(setting: SettingResults, level: Level) -> list[Standing]:
    """Rank the methods at one size, with the best mean first."""
    gains = [(entry, entry.values(setting, gain(setting.metric))) for entry in level.entries]
    values = [(entry, found) for entry, found in gains if found]
    values.sort(key=lambda pair: -sum(pair[1].values()) / len(pair[1]))
    return [
        Standing(entry, Estimate.of(found.values(), setting.index.interval), setting.difference(found, values[0][1]))
        for entry, found in values
    ]


def answers(setting: SettingResults) -> list[str]:
    return [" ".join(_answer(setting, axis, rows)) for axis, rows in setting.axes().items()]


def _answer(setting: SettingResults, axis: Axis, rows: list[Row]) -> Iterator[str]:
    """Yield the sentences about the smallest model that stays within the study's tolerance."""
    index, metric, unit = setting.index, setting.metric, unit_of(setting.metric)

    def mean_gain(row: Row) -> float:
        return setting.mean(row, gain(metric)) or 0.0

    def size(row: Row) -> float:
        return setting.mean(row, ratio(axis)) or 0.0

    # Training longer may help by itself, and that is not pruning's doing.
    reference = max(setting.unpruned, key=mean_gain)
    steps = " given the same steps" if index.compute == "equal" else " given the steps of one phase"
    if reference.cell.label == GIVEN:
        against = "the pruned model that was given"
    elif reference.cell.kind == "control" or index.from_scratch:
        against = f"the unpruned model{steps}"
    else:
        against = "the unpruned model"
    sound = [row for row in rows if not row.collapsed and setting.values(row, gain(metric))]
    if not sound:
        yield f"{setting.name}: every pruned model collapsed in at least one seed."
        return
    near = [row for row in sound if mean_gain(row) >= mean_gain(reference) - index.tolerance]
    best = max([row for row in near if same_size(size(row), min(map(size, near)))] or sound, key=mean_gain)
    loss = setting.difference(*(setting.values(row, gain(metric)) for row in (best, reference)))
    yield (
        f"{setting.name}: {best.cell.label} at {best.cell.budget} has {setting.mean(best, reduction(axis)):.1f}% fewer "
        f"{AXES[axis]}, and {POINTS.show(loss)} {unit} of {METRICS[metric]} against {against}."
    )
    faster = setting.mean(best, speedup)
    if faster is not None:
        timed = next(record for record in best.runs.values() if record.baseline_latency_ms)
        yield f"It runs at {faster:.2f}x the speed in {timed.measurement['latency_settings']['runtime']}."
    counted = unit.removesuffix("s") if index.tolerance == 1 else unit
    bound = f"within {index.tolerance:g} {counted} on average"
    if len(rows) > 1:
        yield f"It is the smallest {bound}." if near else f"None stays {bound}; this one loses least."
    level = level_at(setting, axis, by_label(rows), size(best))
    if not level.entries:
        return
    leader, *others = standings(setting, level)
    found = {words: [each.name for each in others if each.verdict == key] for key, words in VERDICTS.items()}
    clauses = [f"{words} {', '.join(names)}" for words, names in found.items() if names]
    if clauses and leader.entry.label == best.cell.label:
        yield f"At that size it {', and '.join(clauses)}."


def ranking(setting: SettingResults) -> Iterator[Section]:
    metric = METRICS[setting.metric]
    for axis, rows in setting.axes().items():
        found = levels(setting, axis, rows)
        if not found:
            continue
        brief: list[list[Value]] = []
        full: list[list[Value]] = []
        for level in found:
            ranked = standings(setting, level)
            if not ranked:
                continue
            leader, *others = ranked
            fewer = 100 * (1 - level.kept)
            verdicts = ("no clear difference", "behind", "ahead", "too few seeds to tell")
            groups = [", ".join(each.name for each in others if each.verdict == verdict) for verdict in verdicts]
            brief.append([fewer, leader.name, leader.change, *groups, ", ".join(level.absent)])
            for each in ranked:
                robust = setting.summary(each.entry.values(setting, change("mean_robust_accuracy")))
                how = "interpolated" if each.entry.interpolated else "measured"
                against: list[Value] = [None, "best mean"] if each is leader else [each.behind, each.verdict]
                full.append([fewer, each.entry.label, how, each.change.count, each.change, *against, robust])
        size, delta = Column(f"Fewer {AXES[axis]} (%)", ".1f"), Column(f"Δ {metric}", "+.2f")
        titles = "No clear difference", "Clearly behind", "Ahead on shared seeds", "Too few seeds", "Not at this size"
        caption = (
            f"Changes are in {unit_of(setting.metric)}, from the unpruned model. A difference is clear if its "
            "interval, paired by seed, leaves out zero; the many comparisons are not corrected for."
        )
        columns = [size, Column("Method"), Column("Size"), Column("Seeds", "d"), delta]
        columns += [Column("From the best", "+.2f"), Column("Verdict"), Column("Δ mean robust accuracy", "+.2f")]
        yield Section(
            f"At matched {AXES[axis]}",
            [
                Table.of(f"best-by-{axis}", caption, [size, Column("Best mean"), delta, *map(Column, titles)], brief),
                Table.of(f"matched-by-{axis}", "Each method at each matched size", columns, full, folded=True),
            ],
        )


def cautions(results: Results) -> list[str]:
    found = []
    if results.index.compute == "published":
        found.append(
            "The comparison is unequal: each method trained for its paper's own epochs in each of its phases. "
            "See the steps beside each result."
        )
    counts: Counter[str] = Counter(record.status for _, record in results)
    gaps = [f"{counts[status]:,} {words}" for status, words in GAPS.items() if status in counts]
    if gaps:
        found.append(f"Of {len(results.index.cells):,} cells: {', '.join(gaps)}. Collapsed runs count in the means.")
    return found


def search(results: Results) -> Iterator[Section]:
    index = results.index
    scores: dict[tuple[str, str], list[float]] = defaultdict(list)
    for cell, record in results:
        if cell.kind == "search" and record.measured:
            scores[cell.setting, cell.label].append(100 * record.measurement[index.metric])
    winners = index.winners
    rows: list[list[Value]] = [
        [setting, choice, Estimate.of(found, index.interval), "chosen" if winners.get(setting) == choice else ""]
        for (setting, choice), found in scores.items()
    ]
    if rows:
        columns = [Column("Model and data"), Column("Choice"), Column(f"Validation {METRICS[index.metric]} (%)", ".2f")]
        caption = "Decided on validation data. All later cells use the choice."
        yield Section("Search", [Table.of("search", caption, [*columns, Column("Outcome")], rows)])


def problems(results: Results) -> Iterator[Section]:
    seeds: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for cell, record in results:
        if record.status != "done":
            seeds[cell.setting, cell.label, cell.budget, GAPS[record.status], record.message].append(str(cell.seed))
    columns = [Column(title) for title in ("Model and data", "Method", "Budget", "Status", "Cause", "Seeds")]
    rows = [[*key, ", ".join(found)] for key, found in seeds.items()]
    tables = [Table.of("problems", "The cells without a sound result.", columns, rows)]
    warned = Counter(message for _, record in results for message in record.warnings)
    tables.append(Table.of("warnings", "Warnings", [Column("Warning"), Column("Cells", "d")], warned.items(), True))
    if rows or warned:
        yield Section("Problems and warnings", [table for table in tables if table.rows])
