"""The report of a frontier."""

import shlex
from collections.abc import Iterator
from typing import Any

from prunelab.api.summary import counted_points
from prunelab.evaluation.figures import title_of
from prunelab.methods.search.frontier import DROPS
from prunelab.report.figures import Charts, Figure, Mark
from prunelab.report.section import Section
from prunelab.report.tables import Column, Table, Value
from prunelab.targets.converting import FileTarget
from prunelab.targets.registry import find_target

WORST_CLASSES = 3
ADDED = {"splits": "{:,} split in two", "merges": "tokens merged at up to {} depths"}
FILES = {"onnx": "model.onnx", "c": "model-c", "gguf": "model.gguf", "transformers": "model"}


def frontier_note(content: dict[str, Any]) -> str:
    original = content["original"]
    how = original["latency_settings"]
    return (
        f"Chosen by {content['chosen_by']} on validation data, and measured on {original['samples']:,} test samples. "
        f"Times are in {how['runtime']}, at batch {how['batch']} with {how['threads']} thread(s). "
        f"It took {content['steps']:,} steps and {content['seconds'] / 60:.1f} minutes."
    )


def frontier_answers(content: dict[str, Any]) -> list[str]:
    """Name the fastest point within each of `DROPS` on validation data, or else give the range of speeds."""
    original = content["baselines"][0]
    key = content["chosen_by"]
    found: dict[str, str] = {}
    for most in DROPS if key in ("accuracy", "detection_rate", "exact_match", "map") else ():
        # For a model that generates, quantising alone may be the best answer.
        listed = content["points"] + content["baselines"][1:] * (key == "exact_match")
        within = [each for each in listed if each["validation_drop"] <= most]
        if within:
            best = max(within, key=lambda each: each["speedup"])
            after, before = (each.get("figures", {}).get(key, each.get(key)) or 0 for each in (best, original))
            found.setdefault(
                best["name"],
                f"Within {counted_points(most)} on validation data, the fastest is {best['name']}: "
                f"{best['speedup']:.3g}x faster, with a test {'mAP' if key == 'map' else key.replace('_', ' ')} of "
                f"{after:.1%} against {before:.1%}.",
            )
    if found or not content["points"]:
        return list(found.values())
    slowest, fastest = (content["points"][end]["speedup"] for end in (0, -1))
    return [f"The points run from {slowest:.3g}x to {fastest:.3g}x faster than the original."]


def score_of(point: dict[str, Any], chosen_by: str = "") -> tuple[str, float | None]:
    """Return the title and the value of a point's main quality metric."""
    if point["metric"] is not None:
        return "Metric", point["metric"]
    if chosen_by == "detection_rate" and point[chosen_by] is not None:
        return "Detection (%)", 100 * point[chosen_by]
    if point["accuracy"] is not None:
        return "Accuracy (%)", 100 * point["accuracy"]
    if chosen_by in (point.get("figures") or {}):
        return title_of(chosen_by), point["figures"][chosen_by]
    for name, value in (point.get("figures") or point["likeness"] or {}).items():
        return title_of(name), value
    errors = list(point["fidelity"].values())
    return "One less the relative error", None if None in errors or not errors else 1 - max(errors)


def describe_changes(point: dict[str, Any], original: dict[str, Any]) -> str:
    """Describe how a point differs from the model that it comes from, and its input from the original's."""
    parts = [] if point["source"] == original["source"] else [f"from {point['source']}"]
    for name, (left, whole) in point["kept"].items():
        if left != whole:
            parts.append(ADDED[name].format(left) if name in ADDED else f"{left:,} of {whole:,} {name}")
    if point["input_shape"] != original["input_shape"]:
        parts.append(f"input {' x '.join(map(str, point['input_shape']))}")
    if point["precision"] != "float32":
        parts.append(point["precision"])
    return ", ".join(parts)


def frontier_sections(content: dict[str, Any]) -> Iterator[Section]:
    points, baselines, by = content["points"], content["baselines"], content["chosen_by"]
    yield Section("What each speed costs", [_picture(points, baselines, by), _table(points, baselines, by)])
    if points and (baselines[0]["per_class"] or baselines[0].get("map_by_class")):
        yield Section("The classes that suffer most", [_classes(points, baselines[0])])
    target = find_target(content["target"])
    kind = target.format
    out = f"model{target.endings[0]}" if issubclass(target, FileTarget) else FILES[kind]
    commands = (
        [each["name"], shlex.join(["prunelab", "export", each["path"], "--format", kind, "--out", out])]
        for each in points + baselines
    )
    caption = "A model of your own class also needs --base."
    yield Section("Export", [Table.of("export", caption, [Column("Model"), Column("Command")], commands)])


def _picture(points: list[dict[str, Any]], baselines: list[dict[str, Any]], chosen_by: str) -> Figure:
    def marks(listed: list[dict[str, Any]]) -> list[Mark]:
        found = []
        for each in listed:
            title, score = score_of(each, chosen_by)
            interval = each["accuracy_interval"] if title.startswith("Accuracy") else None
            if score is not None:
                ends = (100 * interval[0], 100 * interval[1]) if interval else (score, score)
                found.append(Mark(each["latency_ms"], score, ends, each["name"].removeprefix("point-")))
        return found

    caption = "Left is faster." + " The bars are 95% intervals." * bool(baselines[0]["accuracy_interval"])
    series = {"Frontier": marks(points), "Baselines": marks(baselines)}
    return Charts(list(series)).marked("frontier", caption, series, "Time (ms)", score_of(baselines[0], chosen_by)[0])


def _table(points: list[dict[str, Any]], baselines: list[dict[str, Any]], chosen_by: str) -> Table:
    def cells(each: dict[str, Any]) -> list[Value]:
        interval = " to ".join(f"{100 * end:.1f}" for end in each["accuracy_interval"] or ())
        score = score_of(each, chosen_by)[1]
        figures = [each["latency_ms"], each["speedup"], score, interval, each["params"], each["steps"]]
        return [each["name"], *figures, describe_changes(each, baselines[0])]

    columns = [Column("Model"), Column("Time (ms)", ".3g"), Column("Speed-up", ".2f")]
    columns += [Column(score_of(baselines[0], chosen_by)[0], ".4g"), Column("95% interval of accuracy")]
    columns += [Column("Parameters", ","), Column("Steps", ","), Column("What is left")]
    caption = "The baselines had no steps."
    if any(each["name"].startswith("input-") for each in baselines):
        caption += " Their smaller inputs were repaired in closed form, as the points' were."
    return Table.of("frontier", caption, columns, map(cells, baselines + points))


def _classes(points: list[dict[str, Any]], original: dict[str, Any]) -> Table:
    field, key = ("per_class", "recall") if original["per_class"] else ("map_by_class", "map")

    def worst(point: dict[str, Any]) -> list[Value]:
        changes = {name: 100 * (point[field][name][key] - before[key]) for name, before in original[field].items()}
        names = [name for name in sorted(changes, key=changes.__getitem__)[:WORST_CLASSES] if changes[name] < 0]
        each = (f"{name}: {changes[name]:+z.1f} (of {original[field][name]['support']:,})" for name in names)
        return [point["name"], "; ".join(each) or "none"]

    figure, items = ("recall", "samples") if original["per_class"] else ("mAP", "boxes")
    caption = f"The change in {figure}, in points, with the class's test {items}."
    return Table.of("classes", caption, [Column("Model"), Column("Classes")], map(worst, points))
