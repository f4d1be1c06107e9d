"""Putting a report together, and writing its page, tables and figures."""

import base64
from contextlib import ExitStack
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import jinja2

from prunelab.api.frontier_folder import is_frontier, read_frontier
from prunelab.api.summary import index_advice, quantising_alone, search_summary
from prunelab.artifact import Manifest, is_artifact
from prunelab.artifact.folder import MANIFEST
from prunelab.artifact.manifest import read_manifest
from prunelab.artifact.quantization import NumberFormat
from prunelab.report.figures import Charts, Figure
from prunelab.report.frontier import frontier_answers, frontier_note, frontier_sections
from prunelab.report.section import GIVEN, Section
from prunelab.report.sections import accuracy, answer, detection, outputs, savings, sparsity
from prunelab.report.tables import Table
from prunelab.study import Results
from prunelab.study.results import Cell, Index, Record, StudyFolder, is_study, record_of
from prunelab.study.rows import SettingResults
from prunelab.study.study_file import IntervalKind
from prunelab.support.errors import PrunelabError, explained, unknown
from prunelab.support.files import replacing
from prunelab.support.output_paths import OTHER_PATH, REPORT, REPORT_LISTING, already_there, report_files, require_apart

SECTIONS = (
    detection.detection,
    detection.baselines,
    accuracy.scores,
    accuracy.accuracy,
    accuracy.f1,
    accuracy.robustness,
    savings.speed,
    savings.pruning_time,
    savings.removed_parts,
    sparsity.while_training,
    accuracy.classes,
)
WITHOUT_ACCURACY = (savings.speed, savings.pruning_time, savings.removed_parts)
INTERVALS = {"t": "Student's t", "normal": "1.96σ/√n"}


@dataclass(frozen=True)
class Report:
    """A report that has been written.

    Attributes:
        path: The page, report.html.
        answers: The conclusions at the top of the page, a paragraph each.
        cautions: What weakens them, such as cells that failed.
        files: The tables and figures.
    """

    path: Path
    answers: list[str]
    cautions: list[str]
    files: list[Path]

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data, as `prunelab report --json` prints it."""
        files = list(map(str, self.files))
        return {"report": str(self.path), "answers": self.answers, "cautions": self.cautions, "files": files}


@dataclass(frozen=True)
class Content:
    """What a page shows. Each of `chapters` has a heading, which may be empty."""

    title: str
    note: str
    answers: list[str]
    cautions: list[str]
    chapters: list[tuple[str, list[Section]]]


def write_report(
    folder: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    interval: str | None = None,
    force: bool = False,
) -> Report:
    """Write report.html, tables/ and figures/ for a study, a frontier or an artifact, replacing an earlier report.

    Args:
        folder: A study's folder, finished or not; a frontier's; or an artifact that `train` or `prune` made.
        out: The folder to write in. By default, `folder`.
        interval: "t" for Student's t, or "normal" for 1.96σ/√n. By default, the study's.
        force: Whether to replace files in the way that are no part of an earlier report.

    Returns:
        The paths that were written, with the report's conclusions.

    Examples:
        >>> import tempfile, prunelab
        >>> result = prunelab.train("mlp:16", "digits", steps=40, quiet=True)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     write_report(result.save(f"{folder}/model")).path.name
        'report.html'
    """
    source = Path(folder).expanduser()
    destination = source if out is None else Path(out).expanduser()
    if destination.resolve() != source.resolve():
        require_apart(destination, [source])
    content = _of_frontier(source) if is_frontier(source) else _of_results(source, interval)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prunelab.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    page = environment.get_template("report.html.j2").render(vars(content))
    texts = _texts([item for _, found in content.chapters for section in found for item in section.items])
    _write_files(destination, {REPORT_LISTING: "\n".join(texts), **texts, REPORT: page}, force)
    return Report(destination / REPORT, content.answers, content.cautions, [destination / name for name in texts])


def _of_frontier(folder: Path) -> Content:
    found = read_frontier(folder)
    with explained(f"Cannot make a report of {folder}", "Its results may be damaged."):
        title = folder.resolve().name
        chapters = [("", list(frontier_sections(found)))]
        return Content(title, frontier_note(found), frontier_answers(found), found["cautions"], chapters)


def _of_results(source: Path, interval: str | None) -> Content:
    results = _results(source, interval)
    with explained(f"Cannot make a report of {source}", "Its results may be damaged."):
        settings = SettingResults.all_of(results)
        manifest = None if is_study(source) else read_manifest(source / MANIFEST)
        if manifest is None or _has_accuracy(settings[0]):
            answers = [text for setting in settings for text in answer.answers(setting)]
        else:
            answers = [outputs.answer(manifest)]
        if manifest:
            answers += index_advice(manifest.measurements.get("likeness"))
            answers += search_summary(manifest.measurements.get("details", {}))
            answers += quantising_alone(manifest.measurements)
        chapters = _chapters(results, settings, manifest)
    index = results.index
    seeds = len({cell.seed for cell in index.cells if cell.kind != "search"})
    spread = "One seed, so there are no intervals."
    if seeds > 1:
        spread = f"Means over {seeds} seeds, with 95% intervals by {INTERVALS[index.interval]}."
    return Content(index.title, f"{index.description}\n{spread}", answers, answer.cautions(results), chapters)


def _results(folder: Path, interval: str | None) -> Results:
    if interval not in (None, *get_args(IntervalKind)):
        raise unknown("interval", str(interval), get_args(IntervalKind))
    if not is_study(folder) and not is_artifact(folder):
        raise PrunelabError(
            f"{folder} is neither a study's folder nor an artifact, nor a frontier. Give the `--out|folder` of one."
        )
    results = StudyFolder(folder).results() if is_study(folder) else _artifact_results(folder)
    return replace(results, index=results.index.model_copy(update={"interval": interval or results.index.interval}))


def _artifact_results(folder: Path) -> Results:
    manifest = read_manifest(folder / MANIFEST)
    if not manifest.measurements or not manifest.provenance:
        raise PrunelabError(f"{folder} holds no measurements. `prunelab train` and `prunelab prune` store them.")
    with explained(f"The measurements in {folder / MANIFEST} are damaged"):
        summary, step = manifest.measurements, manifest.provenance[-1]
        record, seed = record_of(summary, []), step["seed"]
        cells = [Cell(key="0", kind="baseline", setting=manifest.base.name, label="unpruned", seed=seed)]
        records = {"0": record}
        if "pruned" in summary:
            otherwise = f"max-drop={step['max_drop']:g}" if step.get("max_drop") else "its own size"
            budget = " ".join(step["keep"]) or otherwise
            budget = f"{budget}, {NumberFormat.of(manifest.quantization)}" if manifest.quantization else budget
            own = {"key": "1", "kind": "prune", "label": summary["method"], "budget": budget}
            if summary.get("compared_with") == "given":
                cells[0] = cells[0].model_copy(update={"label": GIVEN})
            cells.append(cells[0].model_copy(update=own | {"sparse": "weights" in summary["budget"]["ceilings"]}))
            history = {"history": record.details.get("control_history", [])}
            records["0"] = Record(status="done", measurement=summary["original"], details=history)
            records["1"] = record.model_copy(update={"baseline_latency_ms": summary["original"].get("latency_ms")})
        elif manifest.baseline:
            cells[0] = cells[0].model_copy(update={"label": "pruned, then fine-tuned"})
        scratch = summary.get("compared_with") == "control"
    metric = "macro_f1" if manifest.preprocessing.kind in ("packets", "table") else "accuracy"
    if manifest.detector and manifest.detector.false_alarms and record.measurement.get("detection_rate") is not None:
        metric = "detection_rate"
    index = {"title": folder.resolve().name, "from_scratch": scratch, "metric": metric, "cells": cells}
    return Results(Index.model_validate(index), records)


def _has_accuracy(setting: SettingResults) -> bool:
    return all(record.measurement["accuracy"] is not None for record in setting.baselines.values())


def _chapters(
    results: Results, settings: list[SettingResults], manifest: Manifest | None
) -> list[tuple[str, list[Section]]]:
    """Make a chapter for each model and data set. With several, each has a heading, and its files a number."""
    charts = Charts([cell.label for cell in results.index.cells if cell.kind == "prune"])
    chapters = []
    for number, setting in enumerate(settings, 1):
        if _has_accuracy(setting):
            producers = list(SECTIONS)
        elif manifest:
            # An artifact's own figures are among its outputs.
            producers = list(WITHOUT_ACCURACY)
        else:
            producers = [accuracy.scores, *WITHOUT_ACCURACY]
        own = outputs.outputs(manifest, charts) if manifest else ()
        found = [*own, *answer.ranking(setting), *(section for make in producers for section in make(setting, charts))]
        if len(settings) > 1:
            found = [Section(s.title, [replace(i, name=f"{number}-{i.name}") for i in s.items]) for s in found]
        chapters.append((setting.name if len(settings) > 1 else "", found))
    return [*chapters, ("", [*answer.search(results), *answer.problems(results)])]


def _texts(items: list[Table | Figure]) -> dict[str, str]:
    texts = {}
    for item in items:
        if isinstance(item, Figure):
            texts[f"figures/{item.name}.svg"] = item.svg
        else:
            forms = {"csv": item.csv(), "md": item.markdown(), "tex": item.latex()}
            texts |= {f"tables/{item.name}.{suffix}": text for suffix, text in forms.items()}
    return texts


def _write_files(folder: Path, texts: dict[str, str], force: bool) -> None:
    """Write the files. None takes its place until all are written."""
    earlier = report_files(folder)
    files = {folder / name: text for name, text in texts.items()}
    for file in files:
        if file.parent != folder and file.parent.is_symlink():
            raise PrunelabError(f"{file.parent} is a link, and a report stays in its folder. {OTHER_PATH}")
        if file.is_dir():
            raise PrunelabError(f"{file} is a folder. Choose another `--out|path`.")
        if file.exists() and file not in earlier and not force:
            raise already_there(file)
    with ExitStack() as stack:
        # The listing takes its place first, so that a kill leaves no file of the report that is not known as one.
        for file, text in reversed(files.items()):
            stack.enter_context(replacing(file)).write_text(text, encoding="utf-8", newline="")
    for file in earlier - files.keys():
        file.unlink(missing_ok=True)
