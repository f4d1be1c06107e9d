"""What a study folder records: its list of cells, and each one's result."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from prunelab.data.tables.options import Rules
from prunelab.evaluation.fidelity import Fidelity
from prunelab.study.spec import IntervalKind, Metric
from prunelab.study.task import Kind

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
