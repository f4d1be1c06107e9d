"""What pruning cost: accuracy, F1 or a study's own metric against size, each class's F1, and robustness."""

from collections.abc import Iterator

from prunelab.report.figures import Charts, Figure
from prunelab.report.section import AXES, METHOD_AND_BUDGET, METRICS, Section, series, unit_of
from prunelab.report.tables import Column, Table, Value
from prunelab.study.rows import Estimate, Quantity, Row, SettingResults, change, gain, ratio, reduction, score, value
from prunelab.study.study_file import BY_CLASS

MOST_CLASSES = 100


def _change_by_size(
    setting: SettingResults, charts: Charts, prefix: str, metric: str, y: Quantity, controls: list[Row]
) -> Iterator[Figure]:
    for axis, rows in setting.axes().items():
        caption = f"The change in {METRICS[metric]} against the reduction in {AXES[axis]}."
        titles = f"Reduction in {AXES[axis]} (%)", f"Δ {METRICS[metric]} ({unit_of(metric)})"
        panels = {"": series(setting, controls + rows, reduction(axis), y)}
        yield charts.curves(f"{prefix}-by-{axis}", caption, panels, *titles, level=0)


def accuracy(setting: SettingResults, charts: Charts) -> Iterator[Section]:
    controls = [row for row in setting.rows if row.cell.kind == "control"]
    figures = _change_by_size(setting, charts, "accuracy", "accuracy", change("accuracy"), controls)

    def cells(row: Row) -> list[Value]:
        changes = [change("accuracy"), change("macro_f1"), change("mean_robust_accuracy")]
        sizes = [reduction("flops"), reduction("nonzero_params")]
        baseline = row.cell.kind == "baseline"
        return [
            *(row.cell.label, row.cell.budget, len(row.runs), row.collapsed or None),
            setting.mean(row, lambda record, _: record.steps),
            *(setting.mean(row, quantity) for quantity in [*sizes, value("accuracy", 100)]),
            *(None if baseline else setting.estimate(row, quantity) for quantity in changes),
        ]

    columns = [*METHOD_AND_BUDGET, Column("Seeds", "d"), Column("Collapsed", "d"), Column("Steps", ",.0f")]
    columns += [Column("Fewer FLOPs (%)", ".1f"), Column("Fewer non-zero (%)", ".1f"), Column("Accuracy (%)", ".2f")]
    columns += [Column(f"Δ {name}", "+.2f") for name in ("accuracy", "macro-F1", "mean robust accuracy")]
    samples = max(record.measurement["samples"] for record in setting.baselines.values())
    caption = f"Each method at the size that it reached, on {samples:,} test samples. Changes are in points."
    if controls:
        caption += " The control is the unpruned model, given the study's steps."
    yield Section("Accuracy", [*figures, Table.of("results", caption, columns, map(cells, setting.rows))])


def scores(setting: SettingResults, charts: Charts) -> Iterator[Section]:
    """Show the study's own metric against size, where that is no accuracy."""
    if setting.metric in BY_CLASS:
        return
    name, unit = METRICS[setting.metric], unit_of(setting.metric)
    title = name if name[1].isupper() else name[0].upper() + name[1:]
    figures = _change_by_size(setting, charts, "score", setting.metric, gain(setting.metric), [])

    def cells(row: Row) -> list[Value]:
        means = (lambda record, _: record.steps, reduction("flops"), reduction("nonzero_params"), score(setting.metric))
        changed = None if row.cell.kind == "baseline" else setting.estimate(row, gain(setting.metric))
        return [row.cell.label, row.cell.budget, len(row.runs), *(setting.mean(row, each) for each in means), changed]

    columns = [*METHOD_AND_BUDGET, Column("Seeds", "d"), Column("Steps", ",.0f")]
    columns += [Column("Fewer FLOPs (%)", ".1f"), Column("Fewer non-zero (%)", ".1f")]
    columns += [Column(title, ".2f"), Column(f"Δ {name}", "+.2f")]
    caption = f"Each method at the size that it reached. Changes are in {unit}."
    if setting.metric == "fidelity":
        caption += " Fidelity is 100 for the original's own outputs."
    yield Section(title, [*figures, Table.of("scores", caption, columns, map(cells, setting.rows))])


def f1(setting: SettingResults, charts: Charts) -> Iterator[Section]:
    if not setting.pruned:
        return
    figure = charts.curves(
        "f1-by-parameters",
        "Macro-F1 against non-zero parameters. Each run is scaled so that its unpruned model is at (1, 1).",
        {"": series(setting, setting.rows, ratio("nonzero_params"), ratio("macro_f1"))},
        "Non-zero parameters, relative to the original",
        "Macro-F1, relative to the original",
        log="x",
        level=1,
    )
    longest = max(record.seconds for row in setting.rows for record in row.runs.values()) or 1.0

    def cells(row: Row) -> list[Value]:
        found = setting.estimate(row, value("macro_f1"))
        seconds = setting.mean(row, lambda record, _: record.seconds)
        assert found is not None
        assert seconds is not None
        size = setting.mean(row, value("nonzero_params"))
        return [row.cell.label, row.cell.budget, size, found.mean, found.deviation, seconds, seconds / longest]

    columns = [*METHOD_AND_BUDGET, Column("Non-zero parameters", ",.0f"), Column("Macro-F1", ".3f")]
    columns += [Column("Standard deviation", ".3f"), Column("Seconds", ".1f"), Column("Time, longest = 1", ".3f")]
    caption = "Parameters, F1 and time. The unpruned model's time is that of its training"
    table = Table.of("f1", caption, columns, map(cells, setting.rows), folded=True)
    yield Section("F1 and parameters", [figure, table])


def classes(setting: SettingResults, charts: Charts) -> Iterator[Section]:
    """Show each class's F1, for a single model, where there is room for it."""
    per_class = [record.measurement.get("per_class", {}) for row in setting.rows for record in row.runs.values()]
    if len(per_class) == len(setting.rows) <= 2 and 0 < len(per_class[0]) <= MOST_CLASSES:
        first = per_class[0]
        columns = [Column("Class"), Column("Test samples", ",d")]
        columns += [Column(f"F1, {row.cell.label}", ".3f") for row in setting.rows]
        rows = [[name, first[name]["support"], *(each.get(name, {}).get("f1") for each in per_class)] for name in first]
        yield Section("Classes", [Table.of("classes", "Each class's F1.", columns, rows)])


def robustness(setting: SettingResults, charts: Charts) -> Iterator[Section]:
    first = next(iter(setting.baselines.values())).measurement
    if not first.get("robustness"):
        return
    paths: dict[str, tuple[str, ...]] = {name: ("robustness", name) for name in first["robustness"]}
    paths["mean"] = ("mean_robust_accuracy",)
    panels: dict[str, dict[str, dict[str, Estimate]]] = {}
    for row in setting.pruned:
        found = {name: setting.estimate(row, change(*path)) for name, path in paths.items()}
        known = {name: estimate for name, estimate in found.items() if estimate}
        if known:
            panels.setdefault(row.cell.budget, {})[row.cell.label] = known
    items: list[Table | Figure] = []
    if panels:
        caption = "The change on each benchmark, by budget."
        items.append(charts.dots("robustness", caption, panels, "Δ accuracy (points)"))
    caption = "The unpruned model's accuracy (%), and the others' changes in points."
    caption += " Each benchmark counts once in the mean."
    items.append(_robustness_table(setting, "robustness", caption, paths, folded=False))
    for number, (benchmark, parts) in enumerate(first.get("by_corruption", {}).items(), 1):
        paths = {name: ("by_corruption", benchmark, name) for name in parts}
        items.append(
            _robustness_table(setting, f"corruptions-{number}", f"{benchmark}, by corruption", paths, folded=True)
        )
    yield Section("Robustness", items)


def _robustness_table(
    setting: SettingResults, name: str, caption: str, paths: dict[str, tuple[str, ...]], folded: bool
) -> Table:
    def unpruned(path: tuple[str, ...]) -> Value:
        values = [record.measurement for record in setting.baselines.values()]
        for key in path:
            values = [each[key] for each in values]
        return 100 * sum(values) / len(values)  # type: ignore[arg-type]

    rows: list[list[Value]] = [["unpruned", "", *map(unpruned, paths.values())]]
    for row in setting.rows:
        if row.cell.kind != "baseline":
            rows.append([row.cell.label, row.cell.budget, *(setting.estimate(row, change(*p)) for p in paths.values())])
    return Table.of(name, caption, [*METHOD_AND_BUDGET, *(Column(title, ".2f") for title in paths)], rows, folded)
