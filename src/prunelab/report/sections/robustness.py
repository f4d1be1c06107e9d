"""Accuracy on each robustness benchmark."""

from collections.abc import Iterator

from prunelab.report.figures import Charts, Figure
from prunelab.report.section import METHOD_AND_BUDGET, Section
from prunelab.report.tables import Column, Table, Value
from prunelab.study.rows import Estimate, SettingResults, change


def robustness(setting: SettingResults, charts: Charts) -> Iterator[Section]:
    first = next(iter(setting.baselines.values())).measurement
    if not first.get("robustness"):
        return
    paths: dict[str, tuple[str, ...]] = {name: ("robustness", name) for name in first["robustness"]}
    paths["mean"] = ("mean_robust_accuracy",)
    panels: dict[str, dict[str, dict[str, Estimate]]] = {}
    for row in setting.pruned:
        found = {name: setting.estimate(row, change(*path)) for name, path in paths.items()}
        if known := {name: estimate for name, estimate in found.items() if estimate}:
            panels.setdefault(row.cell.budget, {})[row.cell.label] = known
    items: list[Table | Figure] = []
    if panels:
        caption = "The change on each benchmark, by budget."
        items.append(charts.dots("robustness", caption, panels, "Δ accuracy (points)"))
    caption = "The unpruned model's accuracy (%), and the others' changes in points."
    caption += " Each benchmark counts once in the mean."
    items.append(_table(setting, "robustness", caption, paths, folded=False))
    for number, (benchmark, parts) in enumerate(first.get("by_corruption", {}).items(), 1):
        paths = {name: ("by_corruption", benchmark, name) for name in parts}
        items.append(_table(setting, f"corruptions-{number}", f"{benchmark}, by corruption", paths, folded=True))
    yield Section("Robustness", items)


def _table(setting: SettingResults, name: str, caption: str, paths: dict[str, tuple[str, ...]], folded: bool) -> Table:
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
