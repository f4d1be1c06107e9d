"""An artifact's stored measurements, as a study of one seed."""

from pathlib import Path

from prunelab.artifact.folder import MANIFEST
from prunelab.artifact.manifest import read_manifest
from prunelab.errors import PrunelabError, explained
from prunelab.report.section import GIVEN
from prunelab.study import Results
from prunelab.study.results import Cell, Index, Record, record_of


def artifact_results(folder: Path) -> Results:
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
            budget = f"{budget}, int8" if manifest.quantization else budget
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
