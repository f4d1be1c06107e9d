"""A study's folder, and what it records: the list of cells in study.json, and each one's result in cells/."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from prunelab.api.session import discard_checkpoints
from prunelab.artifact.folder import MANIFEST, WEIGHTS, write_folder
from prunelab.data.tables.options import Rules
from prunelab.evaluation.fidelity import Fidelity
from prunelab.libraries.library import GENERATION_CONFIG, PREPROCESSOR_CONFIG, TOKENIZER, TOKENIZER_CONFIG
from prunelab.study.cell import Kind
from prunelab.study.study_file import IntervalKind, Metric
from prunelab.support.errors import PrunelabError, explained, validated
from prunelab.support.files import locked, read_json, read_versioned, require_inside, require_writable, write_text

FORMAT_VERSION = 1
Status: TypeAlias = Literal["done", "collapsed", "out_of_reach", "failed", "missing"]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Cell(Stored):
    """One run of a study: a model, a data set, a method, a budget and a seed.

    `setting` names the model and the data, and `label` the row. `variant` has the grid's values that are in the label.
    `sparse` is set for a weight method.
    """

    key: str = Field(pattern=r"^[0-9a-f]{1,64}$")
    kind: Kind
    setting: str
    label: str
    budget: str = ""
    seed: int
    method: str | None = None
    variant: dict[str, Any] = {}
    sparse: bool = False


class Record(Stored):
    """A cell's result. A search cell is measured on validation data, and all others on test data."""

    status: Status
    message: str = ""
    measurement: dict[str, Any] = {}
    steps: int = 0
    seconds: float = 0.0
    details: dict[str, Any] = {}
    warnings: tuple[str, ...] = ()
    task: dict[str, Any] = {}
    # The baseline's median, timed in turns with this cell's model.
    baseline_latency_ms: float | None = None
    # That of the cell's method.
    edition: int = 1

    @property
    def measured(self) -> bool:
        return self.status in ("done", "collapsed")


class Index(Stored):
    """The content of study.json. `winners` has each setting's choice in the search."""

    format_version: int = FORMAT_VERSION
    title: str
    description: str = ""
    compute: Literal["equal", "published"] = "equal"
    from_scratch: bool = False
    metric: Metric = "accuracy"
    interval: IntervalKind = "t"
    tolerance: float = 1.0
    winners: dict[str, str] = {}
    cells: tuple[Cell, ...] = ()
    table_rules: Rules = 1


MISSING = Record(status="missing", message="It has not run yet.")


@dataclass(frozen=True)
class Results:
    """The results of a study. Iterate over it for each cell with its record.

    Attributes:
        index: The study's title, its settings for the report, the search's `winners`, and its `cells`.
        records: Each finished cell's `status`, `measurement`, `steps`, `seconds` and `details`, by the cell's `key`.
        ran: How many cells this call had to run.
    """

    index: Index
    records: dict[str, Record]
    ran: int = 0

    def __iter__(self) -> Iterator[tuple[Cell, Record]]:
        return ((cell, self.records.get(cell.key, MISSING)) for cell in self.index.cells)

    def to_dict(self) -> dict[str, Any]:
        """Return the cells with their results as plain data, as `prunelab study run --json` prints them."""
        shown = {"status", "message", "measurement", "steps", "seconds", "baseline_latency_ms"}
        return {
            "title": self.index.title,
            "compute": self.index.compute,
            "winners": self.index.winners,
            "ran": self.ran,
            "counts": dict(Counter(record.status for _, record in self)),
            "cells": [cell.model_dump() | record.model_dump(include=shown) for cell, record in self],
        }


def record_of(summary: dict[str, Any], warnings: list[str]) -> Record:
    """Make a record from the measurements that `train` or `prune` stores in an artifact."""
    collapse = [each for each in warnings if each.startswith("The run collapsed")]
    details = summary.get("details", {"history": summary["history"]} if "history" in summary else {})
    if summary.get("fidelity"):
        details = details | {"fidelity": max(Fidelity(summary["fidelity"], summary["likeness"] or {}).share_kept, 0)}
    unpruned = {key: value for key, value in summary.items() if key not in ("steps", "seconds", "history")}
    return Record(
        status="collapsed" if summary["collapsed"] else "done",
        message=" ".join(collapse),
        measurement=summary.get("pruned") or unpruned,
        steps=summary["steps"],
        seconds=summary["seconds"],
        details=details,
        warnings=tuple(each for each in warnings if each not in collapse),
    )


INDEX = "study.json"
LOCK = ".lock"
ARTIFACT_FILES = (WEIGHTS, MANIFEST, TOKENIZER, TOKENIZER_CONFIG, PREPROCESSOR_CONFIG, GENERATION_CONFIG)


def is_study(path: Path) -> bool:
    return (path / INDEX).is_file()


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def locked(self, force: bool) -> Iterator[None]:
        if self.path.is_file():
            raise PrunelabError(f"{self.path} is a file, and a study needs a folder. Choose another `--out|path`.")
        if is_study(self.path):
            self.index()
        elif not force and any(not entry.name.startswith(".") for entry in self.path.glob("*")):
            raise PrunelabError(f"{self.path} holds other files. Choose another `--out`, or add `--force`.")
        with locked(self.path / LOCK, self.path):
            require_writable(self.path / INDEX)
            yield

    def index(self) -> Index:
        path = self.path / INDEX
        content = read_versioned(path, FORMAT_VERSION, "study", "Delete it, and run the study again with `--force`.")
        return validated(Index, content, f"entry in {path}:")

    def write_index(self, index: Index) -> None:
        write_text(self.path / INDEX, index.model_dump_json(indent=1))

    def record(self, key: str) -> Record | None:
        path = self.path / "cells" / f"{key}.json"
        if not path.exists():
            return None
        remedy = "Delete it and run the study again."
        with explained(f"Cannot read {path}", remedy):
            return Record.model_validate(read_json(path, self.path, remedy))

    def write_cell(self, key: str, record: Record, files: Mapping[str, bytes]) -> None:
        """Store a cell's model and then its record, so that a cell which has a record is whole."""

        def write(folder: Path) -> None:
            for name in filter(files.__contains__, ARTIFACT_FILES):
                (folder / name).write_bytes(files[name])

        if files:
            write_folder(self.model(key), write, force=True)
        write_text(self.path / "cells" / f"{key}.json", record.model_dump_json())
        discard_checkpoints(self.checkpoints(key))

    def checkpoints(self, key: str) -> Path:
        """Return the folder for the checkpoints of a cell that has not finished."""
        require_inside(self.path / "checkpoints" / key / MANIFEST, self.path)
        return (self.path / "checkpoints" / key).absolute()

    def stored_tasks(self) -> Iterator[dict[str, Any]]:
        """Yield the settings of every finished cell, also of those that the study's index does not list."""
        for file in sorted(self.path.glob("cells/[0-9a-f]*.json")):
            # A damaged cell is reported if the study needs it.
            with suppress(PrunelabError):
                record = self.record(file.stem)
                if record:
                    yield record.task

    def model(self, key: str) -> Path:
        require_inside(self.path / "models" / key / MANIFEST, self.path)
        return self.path / "models" / key

    def has_model(self, key: str) -> bool:
        return all((self.model(key) / name).is_file() for name in (WEIGHTS, MANIFEST))

    def results(self, index: Index | None = None, ran: int = 0) -> Results:
        index = index or self.index()
        return Results(index, {cell.key: record for cell in index.cells if (record := self.record(cell.key))}, ran)


def artifact_files(folder: Path) -> dict[str, bytes]:
    for name in ARTIFACT_FILES:
        require_inside(folder / name, folder)
    return {name: (folder / name).read_bytes() for name in ARTIFACT_FILES if (folder / name).exists()}
