"""Models and data that a study is handed as Python objects, where a file has names and paths."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any

import torch
from torch import nn

from prunelab.api.preprocessing import PreprocessingLike
from prunelab.api.subject import Subject
from prunelab.artifact import Artifact, Manifest
from prunelab.artifact.artifact import RETURNED
from prunelab.data import ArrayPreprocessing, Data, Preprocessing
from prunelab.structure.modules.tensors import weights_digest
from prunelab.support.errors import PrunelabError
from prunelab.tasks import Task


@dataclass(frozen=True)
class GivenModel:
    model: nn.Module | Artifact
    preprocessing: PreprocessingLike | None = None
    unpruned: nn.Module | None = None
    task: Task | None = None

    def open(self, data: Data, seed: int, task: Task | str | None) -> Artifact:
        subject = Subject.of(self.model, data, self.preprocessing, torch.device("cpu"), seed, task=task)
        return Artifact(subject.given, subject.manifest, subject.trained, subject.random_weights)

    @property
    def module(self) -> nn.Module:
        return self.model.model if isinstance(self.model, Artifact) else self.model

    def base(self) -> nn.Module | None:
        """Return the module that the artifacts of this model's cells are opened with, if they need one."""
        manifest = self.model.manifest if isinstance(self.model, Artifact) else RETURNED.get(self.model)
        if manifest and not manifest.base.custom:
            return None
        if manifest and manifest.edits and self.unpruned is None:
            raise PrunelabError('The model is pruned already. Give an unpruned one of its class too, as "base".')
        return self.module if self.unpruned is None else self.unpruned

    def digest(self) -> str:
        own = _keyed_fields(self.model.manifest) if isinstance(self.model, Artifact) else ""
        task = [type(self.task).__qualname__, self.task.name, vars(self.task)] if self.task else []
        return ascii([weights_digest(self.module), self.preprocessing, own, *task, *self._unshown_scaling()])

    def _unshown_scaling(self) -> list[object]:
        """Return the settings of the preprocessing that its repr leaves out, where they are set."""
        if not isinstance(self.preprocessing, ArrayPreprocessing):
            return []
        return list(self.preprocessing.model_dump(include={"bgr", "processor"}).items())


def _keyed_fields(manifest: Manifest) -> str:
    """Return a manifest as the keys of stored studies have it: without the fields that were added since."""
    unused: dict[str, Any] = {
        "checksums": True,
        "detector": {"site"} if manifest.detector else True,
        "readings": {"__all__": {"ipv4_only", "rules", "use"}},
        "splits": {"__all__": {"copies_together", "moves"}},
    }
    # A manifest that was made in memory had format 1 in those keys.
    version = 2 if manifest.format_version == 2 else 1
    released = {"format_version": version, "preprocessing": _without_later_fields(manifest.preprocessing)}
    return manifest.model_copy(update=released).model_dump_json(exclude=unused)


def _without_later_fields(preprocessing: Preprocessing) -> Preprocessing:
    """Set two fields to their defaults, at which they are not written. pydantic 2.7 cannot exclude them in a union."""
    if preprocessing.kind == "array":
        return preprocessing.model_copy(update={"legacy_decoding": False})
    if preprocessing.kind == "table":
        columns = tuple(column.model_copy(update={"spellings": ()}) for column in preprocessing.columns)
        return preprocessing.model_copy(update={"columns": columns})
    return preprocessing


@dataclass
class Objects:
    """A study's Python objects, each under a placeholder name that no file has, such as `<model 1>`."""

    models: dict[str, GivenModel] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.models or self.data)

    def taken_from(self, study: Mapping[str, Any]) -> dict[str, Any]:
        """Keep the study's objects, and return its keys with names in their place."""
        content = dict(study)
        for key, replaced in (("models", self._model), ("data", self._data)):
            if key in content:
                listed = isinstance(content[key], list | tuple) and not _is_pair(content[key])
                content[key] = list(map(replaced, content[key])) if listed else replaced(content[key])
        return content

    def _model(self, entry: Any) -> Any:
        fields = _fields(entry)
        model = fields.get("name")
        if not isinstance(model, nn.Module | Artifact):
            return fields if isinstance(entry, Mapping | PathLike) else entry
        extra = sorted(fields.keys() - {"name", "label", "data", "budgets", "preprocessing", "base", "task"})
        if extra:
            raise PrunelabError(
                f'A model that is given as an object takes no {extra[0]}. Scale its inputs with "preprocessing".'
            )
        name = f"<model {len(self.models) + 1}>"
        task = fields.pop("task") if isinstance(fields.get("task"), Task) else None
        given = GivenModel(model, fields.pop("preprocessing", None), fields.pop("base", None), task)
        self.models[name] = given
        return {"label": type(given.module).__name__} | fields | {"name": name}

    def _data(self, entry: Any) -> Any:
        fields = _fields(entry)
        for key in ("name", "val", "test"):
            value = fields.get(key)
            if not isinstance(value, str | int | float | None):
                fields[key] = f"<data {len(self.data) + 1}>"
                self.data[fields[key]] = value
                if key == "name":
                    fields.setdefault("label", value.source if isinstance(value, Data) else "the data")
        return entry if isinstance(entry, str) else fields


def _fields(entry: Any) -> dict[str, Any]:
    fields = entry if isinstance(entry, Mapping) else {"name": entry}
    return {key: fspath(value) if isinstance(value, PathLike) else value for key, value in fields.items()}


def _is_pair(value: Any) -> bool:
    return len(value) == 2 and hasattr(value[0], "shape")
