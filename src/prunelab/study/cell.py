"""All that decides one cell's result, as plain data that any worker can run."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, Field, InstanceOf
from torch import nn

from prunelab import tasks
from prunelab.api.keywords import PruneKeywords, TrainKeywords, declarations
from prunelab.api.load_model import load_model
from prunelab.api.reading import gather
from prunelab.artifact import Artifact
from prunelab.artifact.quantization import NumberFormat
from prunelab.data import Data, TableOptions
from prunelab.data.tables.options import LATEST_RULES, Rules
from prunelab.libraries.factory import is_factory
from prunelab.libraries.registry import library_named
from prunelab.study.objects import GivenModel
from prunelab.study.study_file import Length, PassedOn

Kind: TypeAlias = Literal["search", "baseline", "control", "prune"]


class Source(BaseModel, frozen=True, extra="forbid"):
    """An input of a cell. Its key has the files' `digest`, so moving them changes nothing and editing them does."""

    digest: str = ""


class ModelSource(Source):
    name: str
    weights: str | None = None
    base: str | None = None
    options: dict[str, Any] = {}
    task: str | None = None
    given: InstanceOf[GivenModel] | None = Field(None, exclude=True)

    @property
    def named_task(self) -> "tasks.Task | str | None":
        return (self.given and self.given.task) or self.task

    @property
    def code(self) -> nn.Module | str | None:
        """The module or factory that an artifact of this model needs as its base."""
        if self.given:
            return self.given.base()
        return self.name if is_factory(self.name) else self.base

    def open(self, data: Data, seed: int, new_head: bool) -> Artifact:
        if self.given:
            return self.given.open(data, seed, self.named_task)
        files: dict[str, Any] = {"weights": self.weights, "base": self.base}
        return load_model(self.name, data, new_head=new_head, task=self.task, seed=seed, **files, **self.options)


class TargetSource(Source):
    """The target: `name` is a runtime's, or the path of a probe's timings."""

    name: str


class DataSource(Source):
    path: str
    val: str | None = None
    test: str | None = None
    options: dict[str, Any] = {}
    robustness: tuple[str, ...] = ()
    # The same for all the cells in a study's folder, and so no part of their keys.
    rules: Rules = LATEST_RULES
    # Data that came as Python objects, by the placeholder names in `path`, `val` and `test`.
    given: dict[str, InstanceOf[Data]] = Field({}, exclude=True)

    def table_options(self, seed: int) -> TableOptions:
        return TableOptions(**self.options | {"seed": seed, "rules": self.rules})

    def read(self, model: ModelSource, seed: int) -> Data:
        if self.given or model.given:
            path, val, test = (self.given.get(name or "", name) for name in (self.path, self.val, self.test))
            reader = model.given.model if model.given else model.name
            scaling = model.given and model.given.preprocessing
            return gather([reader], path or "", val, test, self.table_options(seed), True, scaling, model.named_task)
        library = library_named(model.name)
        decides_reading = Path(model.name).is_dir() or (library is not None and library.reads_texts)
        return read_cached(self.model_dump_json(), model.name if decides_reading else "", seed, model.task)


@lru_cache(maxsize=1)
def read_cached(source: str, model: str, seed: int, task: str | None = None) -> Data:
    data = DataSource.model_validate_json(source)
    options = data.table_options(seed)
    return gather([model] if model else [], data.path, data.val, data.test, options, labels_optional=True, task=task)


class CellTask(Length, PassedOn):
    """One cell's settings. The inherited ones, and those from `training` on, are keywords of `train` or `prune`.

    Keys leave out the defaults, so those must never change.
    """

    kind: Kind
    model: ModelSource
    data: DataSource
    seed: int
    # The key of the seed's baseline.
    parent: str | None = None
    from_scratch: bool = False
    # For a baseline that cannot be trained on labels, and is only measured.
    as_given: bool = False
    target: TargetSource | None = None
    training: dict[str, Any] = {}
    robustness_options: dict[str, Any] = {}
    method: str | None = None
    keep: tuple[str, ...] = ()
    options: dict[str, Any] = {}
    repair: bool = False
    precision: NumberFormat = NumberFormat.FLOAT32
    latency_options: dict[str, Any] = {}
    per_phase: bool = False
    baselines: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """A hash of the settings, with digests in the place of paths."""
        places = {"model": {"name", "weights", "base"}, "data": {"path", "val", "test", "robustness", "rules"}}
        places["target"] = {"name"}
        content = json.dumps(self.model_dump(mode="json", exclude=places, exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:20]

    def keywords(self) -> dict[str, Any]:
        """Return the settings that `prune` or `train` declares. Defaults are given too, since theirs may change."""
        declared = declarations(PruneKeywords if self.kind == "prune" else TrainKeywords)
        return self.model_dump(include=set(declared)) | {"robustness": self.data.robustness}
