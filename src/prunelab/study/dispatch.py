"""Handing out the cells that are missing, and storing each result as it comes."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import lru_cache

from torch import nn

from prunelab.api.session import discard_checkpoints
from prunelab.artifact import load
from prunelab.structure.modules.unwrapping import plain_copy
from prunelab.study.executors import Executor
from prunelab.study.planning import Planned
from prunelab.study.results import Cell, Record, StudyFolder, artifact_files
from prunelab.study.work import CellRequest, Outcome
from prunelab.support.console import note, progress, warn
from prunelab.support.errors import PrunelabError, first_line
from prunelab.targets.deployed import Deployed
from prunelab.targets.onnx_runtime.target import OnnxRuntime
from prunelab.targets.registry import find_target, timer_for
from prunelab.targets.timing import LatencyOptions, Timed, interleaved

ATTEMPTS = 3


class Dispatcher:
    """A queue of cells for an executor. `records` has the results by key, and `ran` counts the new ones."""

    def __init__(self, folder: StudyFolder, executor: Executor, retry_failed: bool) -> None:
        self._folder, self._executor, self._retry_failed = folder, executor, retry_failed
        self._warned: set[str] = set()
        self.records: dict[str, Record] = {}
        self.ran = 0

    def complete(
        self, planned: Sequence[Planned], find_twins: Callable[[], Mapping[str, Sequence[str]]] = dict
    ) -> None:
        """Run the planned cells that have no result yet, each after its baseline.

        `find_twins` gives, by key, the keys that a cell would have with the folder's other robustness benchmarks.
        """
        missing = self._missing(planned)
        twins = find_twins() if missing else {}
        total = self.ran + len(missing)
        waiting = deque(sorted(missing, key=lambda each: each[1].parent is not None))
        note(f"{len(missing):,} of {len({cell.key for cell, _ in planned}):,} cells to run")
        running: dict[Future[Outcome], Planned] = {}
        attempts: Counter[str] = Counter()
        while waiting or running:
            while len(running) < self._executor.slots and (ready := self._next_ready(waiting)):
                cell, task = ready
                parent = self.records[task.parent] if task.parent else None
                if parent and not parent.measured:
                    cause = f"Its baseline failed: {parent.message}"
                    self._store(cell, Outcome(Record(status="failed", message=cause)), total)
                    continue
                twin = next(filter(None, map(self._finished, twins.get(cell.key, ()))), None)
                baseline = Outcome(parent, artifact_files(self._folder.model(task.parent or ""))) if parent else None
                request = CellRequest(task, self._folder.checkpoints(cell.key), baseline, twin)
                running[self._executor.submit(request)] = ready
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                cell, task = running.pop(future)
                attempts[cell.key] += 1
                error = future.exception()
                if error is None:
                    self._store(cell, future.result(), total)
                elif attempts[cell.key] < ATTEMPTS:
                    warn(f"The worker was lost on {describe(cell)}. Trying again.")
                    waiting.appendleft((cell, task))
                else:
                    cause = f"Its worker was lost {ATTEMPTS} times; it may need more memory. {first_line(error)}."
                    self._store(cell, Outcome(Record(status="failed", message=cause)), total)
        discard_checkpoints(self._folder.path / "checkpoints", only_if_empty=True)

    def _finished(self, key: str) -> Outcome | None:
        record = self._folder.record(key) if self._folder.has_model(key) else None
        return Outcome(record, artifact_files(self._folder.model(key))) if record and record.measured else None

    def _missing(self, planned: Sequence[Planned]) -> list[Planned]:
        """Read the stored results into `records`, and return the cells that are left to run."""
        unique = {cell.key: (cell, task) for cell, task in planned}
        for key in unique:
            record = self._folder.record(key)
            if record and not (self._retry_failed and record.status == "failed"):
                self.records[key] = record
        # A baseline whose model has been deleted is made again if another cell needs it.
        for parent in {task.parent for key, (_, task) in unique.items() if key not in self.records}:
            if parent in self.records and self.records[parent].measured and not self._folder.has_model(parent):
                del self.records[parent]
        return [each for key, each in unique.items() if key not in self.records]

    def _next_ready(self, waiting: deque[Planned]) -> Planned | None:
        ready = next((each for each in waiting if each[1].parent is None or each[1].parent in self.records), None)
        if ready:
            waiting.remove(ready)
        return ready

    def _store(self, cell: Cell, outcome: Outcome, total: int) -> None:
        record = self.records[cell.key] = outcome.record
        self._folder.write_cell(cell.key, record, outcome.files)
        self.ran += 1
        for message in record.warnings:
            if message not in self._warned:
                self._warned.add(message)
                warn(message)
        if record.status == "failed":
            warn(f"{describe(cell)} failed. {record.message}")
        else:
            accuracy = record.measurement.get("accuracy")
            found = record.message or ("done" if accuracy is None else f"accuracy {accuracy:.2%}")
            note(f"[{self.ran}/{total}] {describe(cell)}: {found}")


def describe(cell: Cell) -> str:
    return f"{cell.setting}, {cell.label} {cell.budget}".strip() + f", seed {cell.seed}"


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
        return target.timed(Deployed(plain_copy(artifact.model), artifact.manifest))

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
