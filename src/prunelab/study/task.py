"""All that decides one cell's result, as plain data that any worker can run."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, InstanceOf
from torch import nn

from prunelab.artifact import Artifact
from prunelab.data import Data, TableOptions
from prunelab.methods.job import Recovery
from prunelab.models.catalogue import is_factory
from prunelab.pipeline import load_model
from prunelab.pipeline.gathering import gather
from prunelab.study.objects import GivenModel

Kind: TypeAlias = Literal["search", "baseline", "control", "prune"]


class Source(BaseModel):
    """`digest` stands for the files in a cell's key, so that moving them changes nothing and editing them does."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    digest: str = ""


class ModelSource(Source):
    name: str
    weights: str | None = None
    base: str | None = None
    options: dict[str, Any] = {}
    given: InstanceOf[GivenModel] | None = Field(None, exclude=True)

    @property
    def code(self) -> nn.Module | str | None:
        """What an artifact of this model needs as its base."""
        if self.given:
            return self.given.base()
        return self.name if is_factory(self.name) else self.base

    def open(self, data: Data, seed: int, new_head: bool) -> Artifact:
        if self.given:
            return self.given.open(data, seed)
        files: dict[str, Any] = {"weights": self.weights, "base": self.base}
        return load_model(self.name, data, new_head=new_head, seed=seed, **files, **self.options)


class DataSource(Source):
    path: str
    val: str | None = None
    test: str | None = None
    options: dict[str, Any] = {}
    robustness: tuple[str, ...] = ()
    # By the names that stand for them above.
    given: dict[str, InstanceOf[Data]] = Field({}, exclude=True)

    def read(self, model: ModelSource, seed: int) -> Data:
        if self.given or model.given:
            path, val, test = (self.given.get(name or "", name) for name in (self.path, self.val, self.test))
            reader = model.given.model if model.given else model.name
            return gather([reader], path or "", val, test, TableOptions(**self.options, seed=seed))
        return _read(self.model_dump_json(), model.name if Path(model.name).is_dir() else "", seed)


@lru_cache(maxsize=1)
def _read(source: str, artifact: str, seed: int) -> Data:
    data = DataSource.model_validate_json(source)
    return gather([artifact] * bool(artifact), data.path, data.val, data.test, TableOptions(**data.options, seed=seed))


def forget_data() -> None:
    _read.cache_clear()


class Task(BaseModel):
    """`parent` is the key of the seed's baseline. The fields from `steps` on are keywords of `train` or `prune`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Kind
    model: ModelSource
    data: DataSource
    seed: int
    parent: str | None = None
    from_scratch: bool = False
    steps: int | None = None
    epochs: int | None = None
    training: dict[str, Any] = {}
    limit: int | None = None
    train_limit: int | None = None
    robustness_options: dict[str, Any] = {}
    method: str | None = None
    keep: tuple[str, ...] = ()
    options: dict[str, Any] = {}
    recovery: Recovery | None = None
    protect: tuple[str, ...] = ()
    latency_options: dict[str, Any] = {}
    per_phase: bool = False
    benign: tuple[str, ...] = ()
    false_alarms: str | float | None = None
    baselines: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        places = {"model": {"name", "weights", "base"}, "data": {"path", "val", "test", "robustness"}}
        content = json.dumps(self.model_dump(mode="json", exclude=places, exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:20]

    def keywords(self) -> dict[str, Any]:
        own = {"kind", "model", "data", "parent", "from_scratch"}
        return self.model_dump(exclude=own, exclude_defaults=True) | {"robustness": self.data.robustness}
