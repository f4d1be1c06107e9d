"""Latency, measured by the driver once no cell runs beside it: each pruned model in turns with its baseline."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from torch import nn

from prunelab.artifact import load
from prunelab.console import note, progress, warn
from prunelab.errors import PrunelabError
from prunelab.study.dispatch import describe
from prunelab.study.folder import StudyFolder
from prunelab.study.planning import Planned
from prunelab.study.results import Record
from prunelab.targets.deployed_call import deploy
from prunelab.targets.onnx_runtime.target import OnnxRuntime
from prunelab.targets.registry import find_target, timer_for
from prunelab.targets.timing import LatencyOptions, Timed, interleaved

# Only these call for a new timing. The other options change only the estimate that is made from a timing.
TIMING_OPTIONS = ("batch", "threads")


def time_cells(
    folder: StudyFolder, planned: Sequence[Planned], records: Mapping[str, Record], options: LatencyOptions
) -> None:
    named = next((task.target.name for _, task in planned if task.target), OnnxRuntime.name)
    target = timer_for(find_target(named)(options))

    @lru_cache(maxsize=2)
    def timed(key: str, base: nn.Module | str | None) -> Timed:
        artifact = load(folder.model(key), base)
        signature, quantization = artifact.manifest.signature, artifact.manifest.quantization
        return target.timed(deploy(artifact.model, signature, artifact.preprocessing, None, quantization))

    wanted, missing = options.model_dump(exclude={"seconds"}), []
    for cell, task in {cell.key: (cell, task) for cell, task in planned if cell.kind == "prune"}.values():
        record = records[cell.key]
        stored = record.measurement.get("latency_settings", {})
        if record.measured and any(stored.get(name) != wanted[name] for name in TIMING_OPTIONS):
            missing.append((cell, task))
        elif record.measured and stored | wanted != stored:
            measurement = record.measurement | {"latency_settings": stored | wanted}
            folder.write_cell(cell.key, record.model_copy(update={"measurement": measurement}), {})
    if missing:
        note(f"Timing {len(missing):,} models")
    for cell, task in progress(missing, "Timing", len(missing)):
        try:
            pair = [timed(key or "", task.model.code) for key in (task.parent, cell.key)]
            before, after = interleaved(pair, options.seconds)
        except PrunelabError as error:
            warn(f"{describe(cell)} has no latency. {error}")
            continue
        record = records[cell.key]
        measurement = record.measurement | after.to_fields(options, target.runtime)
        update = {"measurement": measurement, "baseline_latency_ms": before.median}
        folder.write_cell(cell.key, record.model_copy(update=update), {})
