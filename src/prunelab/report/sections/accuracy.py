"""Accuracy and F1 against size, as measured, and the time that each method took."""

from collections.abc import Iterator

from prunelab.report.figures import Charts, Figure
from prunelab.report.section import AXES, Section, series
from prunelab.report.tables import Column, Table, Value
from prunelab.study.rows import Contest, Row, change, ratio, reduction, value

MOST_CLASSES = 100


def accuracy(contest: Contest, charts: Charts) -> Iterator[Section]:
    controls = [row for row in contest.rows if row.cell.kind == "control"]
    items: list[Table | Figure] = [
        charts.curves(
            f"accuracy-by-{axis}",
            f"The change in accuracy against the reduction in {AXES[axis]}.",
            {"": series(contest, controls + rows, reduction(axis), change("accuracy"))},
            f"Reduction in {AXES[axis]} (%)",
            "Δ accuracy (points)",
            level=0,
        )
        for axis, rows in contest.axes().items()
    ]

    def cells(row: Row) -> list[Value]:
        changes = [change("accuracy"), change("macro_f1"), change("mean_robust_accuracy")]
        sizes = [reduction("flops"), reduction("nonzero_params")]
        baseline = row.cell.kind == "baseline"
        return [
            *(row.cell.label, row.cell.budget, len(row.runs), row.collapsed or None),
            contest.mean(row, lambda record, _: record.steps),
            *(contest.mean(row, quantity) for quantity in [*sizes, value("accuracy", 100)]),
            *(None if baseline else contest.estimate(row, quantity) for quantity in changes),
        ]

    columns = [
        Column("Method"),
        Column("Budget"),
        Column("Seeds", "d"),
        Column("Collapsed", "d"),
        Column("Steps", ",.0f"),
    ]
    columns += [Column("Fewer FLOPs (%)", ".1f"), Column("Fewer non-zero (%)", ".1f"), Column("Accuracy (%)", ".2f")]
    columns += [Column(f"Δ {name}", "+.2f") for name in ("accuracy", "macro-F1", "mean robust accuracy")]
    samples = max(record.measurement["samples"] for record in contest.baselines.values())
    caption = f"Each method at the size that it reached, on {samples:,} test samples. Changes are in points."
    caption += " The control is the unpruned model, given the study's steps." * bool(controls)
    yield Section("Accuracy", [*items, Table.of("results", caption, columns, map(cells, contest.rows))])


def f1(contest: Contest, charts: Charts) -> Iterator[Section]:
    if not contest.pruned:
        return
    figure = charts.curves(
        "f1-by-parameters",
        "Macro-F1 against non-zero parameters. Each run is scaled so that its unpruned model is at (1, 1).",
        {"": series(contest, contest.rows, ratio("nonzero_params"), ratio("macro_f1"))},
        "Non-zero parameters, relative to the original",
        "Macro-F1, relative to the original",
        log="x",
        level=1,
    )
    longest = max(record.seconds for row in contest.rows for record in row.runs.values()) or 1.0

    def cells(row: Row) -> list[Value]:
        score, seconds = contest.estimate(row, value("macro_f1")), contest.mean(row, lambda record, _: record.seconds)
        assert score is not None
        assert seconds is not None
        size = contest.mean(row, value("nonzero_params"))
        return [row.cell.label, row.cell.budget, size, score.mean, score.deviation, seconds, seconds / longest]

    columns = [Column("Method"), Column("Budget"), Column("Non-zero parameters", ",.0f"), Column("Macro-F1", ".3f")]
    columns += [Column("Standard deviation", ".3f"), Column("Seconds", ".1f"), Column("Time, longest = 1", ".3f")]
    caption = "Parameters, F1 and time. The unpruned model's time is that of its training"
    yield Section(
        "F1 and parameters", [figure, Table.of("f1", caption, columns, map(cells, contest.rows), folded=True)]
    )


def pruning_time(contest: Contest, charts: Charts) -> Iterator[Section]:
    if len(contest.pruned) > 1:
        axis = list(contest.axes())[-1]
        figure = charts.curves(
            "time",
            "The time to prune and fine-tune, in one worker, while the other workers ran.",
            {"": series(contest, contest.pruned, reduction(axis), lambda record, _: record.seconds)},
            f"Reduction in {AXES[axis]} (%)",
            "Seconds",
            level=0,
        )
        yield Section("Pruning time", [figure])


def classes(contest: Contest, charts: Charts) -> Iterator[Section]:
    """For a single model, where there is room for it."""
    scores = [record.measurement.get("per_class", {}) for row in contest.rows for record in row.runs.values()]
    if len(scores) == len(contest.rows) <= 2 and 0 < len(scores[0]) <= MOST_CLASSES:
        columns = [Column("Class"), Column("Test samples", ",d")]
        columns += [Column(f"F1, {row.cell.label}", ".3f") for row in contest.rows]
        rows = [
            [name, own["support"], *(each.get(name, {}).get("f1") for each in scores)]
            for name, own in scores[0].items()
        ]
        yield Section("Classes", [Table.of("classes", "Each class's F1.", columns, rows)])
