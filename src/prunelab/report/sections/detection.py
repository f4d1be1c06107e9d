"""Detection against false alarms, each attack's recall, and the baselines from scikit-learn."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from prunelab.report.figures import Charts, Figure
from prunelab.report.section import Section
from prunelab.report.tables import Column, Table, Value
from prunelab.study.rows import Estimate, Row, SettingResults

BASELINES = {"tree": "decision tree", "boosting": "gradient boosting"}
MOST_CURVES = 6
RATES = {"false_alarm_rate": "False alarms (%)", "detection_rate": "Detection (%)"}


def detection(setting: SettingResults, charts: Charts) -> Iterator[Section]:
    runs = {row.name: [record.measurement for record in row.runs.values()] for row in setting.rows}
    runs |= {title: _baseline_figures(setting.rows[-1], name) for name, title in BASELINES.items()}
    runs = {name: found for name, found in runs.items() if found and all(each.get("detection") for each in found)}
    if not runs:
        return
    curves = {name: _roc_curve(found[0]) for name, found in runs.items()}
    items: list[Table | Figure] = []
    shown = {setting.rows[0].name, setting.rows[-1].name, *BASELINES.values()} if len(runs) > MOST_CURVES else runs
    curves = {name: points for name, points in curves.items() if points and name in shown}
    if curves:
        seed = " of the first seed" if len(setting.baselines) > 1 else ""
        caption = f"What each threshold would give on the test samples{seed}."
        x, y = RATES.values()
        items.append(Charts(list(curves)).curves("detection", caption, {"": curves}, x, y, log="x"))
    rows = [[name, *(_estimate(setting, found, key) for key in RATES)] for name, found in runs.items()]
    columns = [Column("Model"), *(Column(title, ".2f") for title in RATES.values())]
    items.append(Table.of("detection", "At the threshold that ships. Any attack's name is an alarm.", columns, rows))
    yield Section("Detection", [*items, _by_attack(runs)])


def _roc_curve(measured: dict[str, Any]) -> list[tuple[float, Estimate]]:
    curve = measured["detection"]["curve"]
    return [(100 * alarms, Estimate.of([100 * caught], "t")) for alarms, caught in curve if alarms]


def _by_attack(runs: dict[str, list[dict[str, Any]]]) -> Table:
    attacks = {name: [each["detection"]["by_attack"] for each in found] for name, found in runs.items()}
    first = next(iter(attacks.values()))[0]

    def recall(found: list[dict[str, Any]], attack: str) -> Value:
        known = [each[attack]["recall"] for each in found if attack in each]
        return 100 * fmean(known) if known else None

    caption = "The share of each attack that raises an alarm (%), by its name before any grouping."
    if len(runs) > MOST_CURVES:
        rows = [[name, *(recall(found, attack) for attack in first)] for name, found in attacks.items()]
        return Table.of("attacks", caption, [Column("Model"), *(Column(each, ".1f") for each in first)], rows, True)
    rows = [[name, own["support"], *(recall(found, name) for found in attacks.values())] for name, own in first.items()]
    columns = [Column("Attack"), Column("Test samples", ",d"), *(Column(name, ".1f") for name in runs)]
    return Table.of("attacks", caption, columns, rows)


def baselines(setting: SettingResults, charts: Charts) -> Iterator[Section]:
    has_rate = setting.index.metric == "detection_rate"
    key, title = ("detection_rate", "detection") if has_rate else ("macro_f1", "macro-F1")
    boosted = next(filter(None, (_baseline_figures(row, "boosting") for row in setting.rows)), [])
    rows: list[list[Value]] = []
    for row in setting.rows:
        trees = _baseline_figures(row, "tree")
        if trees:
            own = [record.measurement for record in row.runs.values()]
            pairs = zip(own, trees, strict=True)
            leads = [{key: model[key] - tree[key]} for model, tree in pairs if tree[key] is not None]
            flash = fmean(tree["flash_allowed"] for tree in trees)
            rows.append([row.name, flash, *(_estimate(setting, each, key) for each in (own, trees, leads))])
    if boosted:
        rows.append(["gradient boosting, of any size", None, _estimate(setting, boosted, key), None, None])
    if rows:
        columns = [Column("Model"), Column("Flash (bytes)", ",.0f"), Column(f"Its {title} (%)", ".2f")]
        columns += [Column("A tree's in that flash", ".2f"), Column("Lead over the tree", "+.2f")]
        caption = "The baselines learn from the same rows, and are tuned on the same validation data."
        yield Section("Against a decision tree", [Table.of("baselines", caption, columns, rows)])


def _baseline_figures(row: Row, baseline: str) -> list[dict[str, Any]]:
    """Return a scikit-learn baseline's figures for each of the row's seeds, if all have them."""
    found = [record.measurement.get("baselines", {}).get(baseline) for record in row.runs.values()]
    return found if all(found) else []


def _estimate(setting: SettingResults, found: list[dict[str, Any]], key: str) -> Estimate | None:
    return setting.summary({place: 100 * each[key] for place, each in enumerate(found) if each.get(key) is not None})
