"""Pruning while training: each timing and percentage against the control, and what happened along the way."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

from prunelab.report.figures import Charts, Figure, Series
from prunelab.report.section import METHOD_AND_BUDGET, Section
from prunelab.report.tables import Column, Table, Value
from prunelab.study.results import Record
from prunelab.study.rows import Estimate, Quantity, Row, SettingResults, change

# From a run to a value for each epoch.
PerEpoch = Callable[[Record], dict[int, float]]


def while_training(setting: SettingResults, charts: Charts) -> Iterator[Section]:
    rows = [row for row in setting.pruned if row.cell.sparse]
    if not rows:
        return
    control = setting.unpruned[-1]
    budgets = list(dict.fromkeys(row.cell.budget for row in rows))
    grid: dict[str, dict[str, float]] = defaultdict(dict)
    table: list[list[Value]] = [["control", "", None, "", *_final_values(setting, control)]]
    for row in rows:
        found = setting.difference(*(setting.values(each, change("accuracy")) for each in (row, control)))
        if found:
            grid[row.cell.label][row.cell.budget] = found.mean
            table.append([row.cell.label, row.cell.budget, found, _verdict(found), *_final_values(setting, row)])
    columns = [*METHOD_AND_BUDGET, Column("Δ accuracy", "+.2f"), Column("Against the control")]
    columns += [Column("Last gap", "+.2f"), Column("Last weight change (%)", ".2f"), Column("Recovered in all", ",.0f")]
    items: list[Table | Figure] = []
    if grid:
        caption = "The change in accuracy from the control, in points, by timing and by the share of weights kept."
        items.append(charts.heat("grid", caption, grid, budgets, "", signed=True))
    caption = "The gap is training less validation accuracy, in points. A weight may be recovered many times."
    items.append(Table.of("grid", caption, columns, table))
    by_budget = {budget: [control, *(row for row in rows if row.cell.budget == budget)] for budget in budgets}
    for name, per_epoch, caption, axis in (
        ("gap", _gap, "Training less validation accuracy, by epoch.", "Gap (points)"),
        ("stability", _weight_change, "How far the weights moved in each epoch, relative to their norm.", "Change (%)"),
        ("recovered", _recovered, "Cut weights that came back, at a mean event of each epoch.", "Weights recovered"),
    ):
        panels = {budget: _curves(setting, shown, per_epoch) for budget, shown in by_budget.items()}
        panels = {budget: curves for budget, curves in panels.items() if curves}
        if panels:
            items.append(charts.curves(name, caption, panels, "Epoch", axis))
    yield Section("Pruning while training", items)


def _verdict(difference: Estimate) -> str:
    if difference.margin is None:
        return ""
    if not difference.is_clear:
        return "no clear difference"
    return "better" if difference.mean > 0 else "worse"


def _history(record: Record) -> list[dict[str, Any]]:
    return list(record.details.get("history", ()))


def _gap(record: Record) -> dict[int, float]:
    return {each["epoch"]: 100 * (each["train_accuracy"] - each["val_accuracy"]) for each in _history(record)}


def _weight_change(record: Record) -> dict[int, float]:
    return {e["epoch"]: 100 * e["weight_change"] for e in _history(record) if e.get("weight_change") is not None}


def _recovered(record: Record) -> dict[int, float]:
    epochs = max(len(_history(record)), 1)
    counts = defaultdict(list)
    for event in record.details.get("events", ()):
        # An event's epoch is its share of the steps, rounded up.
        counts[max(1, -(-event["step"] * epochs // max(record.steps, 1)))].append(event["recovered"])
    return {epoch: fmean(found) for epoch, found in counts.items()}


def _final_values(setting: SettingResults, row: Row) -> list[Value]:
    def last(per_epoch: PerEpoch) -> Quantity:
        return lambda record, _: next(reversed(per_epoch(record).values()), None)

    def total(record: Record, _: Record) -> float | None:
        events = record.details.get("events")
        return events and record.details.get("recovered_total", sum(event["recovered"] for event in events))

    return [setting.estimate(row, last(_gap)), setting.mean(row, last(_weight_change)), setting.mean(row, total)]


def _curves(setting: SettingResults, rows: list[Row], per_epoch: PerEpoch) -> Series:
    curves = {}
    for row in rows:
        by_epoch = defaultdict(list)
        for record in row.runs.values():
            for epoch, each in per_epoch(record).items():
                by_epoch[epoch].append(each)
        if by_epoch:
            label = row.cell.label if row.cell.kind == "prune" else "control"
            curves[label] = [(epoch, Estimate.of(found, setting.index.interval)) for epoch, found in by_epoch.items()]
    return curves
