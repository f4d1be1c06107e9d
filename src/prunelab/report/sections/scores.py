"""A study's own metric against size, where that is no accuracy."""

from collections.abc import Iterator

from prunelab.report.figures import Charts, Figure
from prunelab.report.section import AXES, METRICS, Section, series, unit_of
from prunelab.report.tables import Column, Table, Value
from prunelab.study.rows import Contest, Row, gain, reduction, score
from prunelab.study.spec import BY_CLASS


def scores(contest: Contest, charts: Charts) -> Iterator[Section]:
    if contest.metric in BY_CLASS:
        return
    name, unit, change = METRICS[contest.metric], unit_of(contest.metric), gain(contest.metric)
    items: list[Table | Figure] = [
        charts.curves(
            f"score-by-{axis}",
            f"The change in {name} against the reduction in {AXES[axis]}.",
            {"": series(contest, rows, reduction(axis), change)},
            f"Reduction in {AXES[axis]} (%)",
            f"Δ {name} ({unit})",
            level=0,
        )
        for axis, rows in contest.axes().items()
    ]

    def cells(row: Row) -> list[Value]:
        means = (lambda record, _: record.steps, reduction("flops"), reduction("nonzero_params"), score(contest.metric))
        changed = None if row.cell.kind == "baseline" else contest.estimate(row, change)
        return [row.cell.label, row.cell.budget, len(row.runs), *(contest.mean(row, each) for each in means), changed]

    columns = [Column("Method"), Column("Budget"), Column("Seeds", "d"), Column("Steps", ",.0f")]
    columns += [Column("Fewer FLOPs (%)", ".1f"), Column("Fewer non-zero (%)", ".1f")]
    columns += [Column(title := name[0].upper() + name[1:], ".2f"), Column(f"Δ {name}", "+.2f")]
    caption = f"Each method at the size that it reached. Changes are in {unit}."
    caption += " Fidelity is 100 for the original's own outputs." * (contest.metric == "fidelity")
    yield Section(title, [*items, Table.of("scores", caption, columns, map(cells, contest.rows))])
