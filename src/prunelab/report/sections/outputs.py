"""One artifact's own figures: its task's, its user's metric, each output's error, and pictures of the outputs."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from prunelab.artifact import Manifest
from prunelab.evaluation.figures import title_of
from prunelab.report.figures import Charts, Figure
from prunelab.report.section import Section
from prunelab.report.tables import Column, Table, Value

LARGEST_PICTURE = 1024
MAPS = "map", "map50"


def answer(manifest: Manifest) -> str:
    """Write the conclusion for a model that has no accuracy."""
    summary = manifest.measurements
    errors = [each for each in (summary.get("fidelity") or {}).values() if each is not None]
    text = f"{manifest.base.name}: {summary['method']} leaves {summary['flops_reduction_pct']:.1f}% fewer FLOPs."
    for title, before, after in _paired(summary)[:1]:
        text += f" {title} goes from {before:.4g} to {after:.4g}."
    agreement = (summary.get("likeness") or {}).get("map_agreement")
    if agreement is not None:
        # Most of a detector's outputs are boxes that nobody sees, so their error says little.
        text += f" With the original's boxes in the place of labels, its mAP is {agreement:.4g}."
    elif errors:
        text += f" The outputs differ from the original's by at most {max(errors):.1%}."
    if summary.get("speedup"):
        runtime = summary["pruned"]["latency_settings"]["runtime"]
        text += f" It runs at {summary['speedup']:.2f}x the speed in {runtime}."
    return text


def outputs(manifest: Manifest, charts: Charts) -> Iterator[Section]:
    summary, items = manifest.measurements, list[Table | Figure]()
    if "pruned" not in summary:
        return
    rows: list[list[Value]] = [list(row) for row in _paired(summary)]
    rows += [[title_of(name), None, value] for name, value in (summary.get("likeness") or {}).items()]
    if rows:
        columns = [Column("Figure"), Column("Original", ".4g"), Column("Pruned", ".4g")]
        caption = f"For the task {summary.get('task')}, on {summary['pruned']['samples']:,} held-out samples."
        items.append(Table.of("figures", caption, columns, rows))
    before, after = (summary[key].get("map_by_class") or {} for key in ("original", "pruned"))
    if before and before.keys() == after.keys():
        columns = [Column("Class"), Column("Boxes", ",d")]
        columns += [Column(f"{title_of(key)}, {side}", ".3f") for key in MAPS for side in ("original", "pruned")]
        rows = [[n, before[n]["support"], *(each[n][key] for key in MAPS for each in (before, after))] for n in before]
        items.append(Table.of("classes", "Each class's average precision.", columns, rows))
    errors = summary.get("fidelity")
    if errors:
        rows = [[name, None if error is None else 100 * error] for name, error in errors.items()]
        caption = "Each output's change, relative to the original's output."
        items.append(Table.of("fidelity", caption, [Column("Output"), Column("Relative error (%)", ".3g")], rows))
    answers = summary.get("details", {}).get("answers")
    if answers:
        columns = [Column(key.capitalize()) for key in answers[0]]
        caption = "Held-out prompts with each model's greedy answer. Up to half are chosen because the two differ."
        items.append(Table.of("answers", caption, columns, ([*each.values()] for each in answers)))
    if manifest.examples:
        pictures = [{title.capitalize(): _decoded(png) for title, png in each.items()} for each in manifest.examples]
        items.append(charts.pictures("examples", "Held-out inputs, and what each model makes of them.", pictures))
    if items:
        yield Section("Outputs", items)


def _paired(summary: dict[str, Any]) -> list[tuple[str, float, float]]:
    measured = summary["original"], summary["pruned"]
    before, after = ({"metric": each.get("metric")} | each.get("figures", {}) for each in measured)
    return [(title_of(key), before[key], after[key]) for key in after if None not in (before.get(key), after[key])]


def _decoded(png: str) -> np.ndarray:
    with Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"]) as picture:
        if max(picture.size) > LARGEST_PICTURE:
            raise ValueError(f"an example has {picture.width} x {picture.height} pixels")
        return np.asarray(picture.convert("RGB"))
