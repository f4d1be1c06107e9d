"""The content of prunelab.json."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from prunelab.data import ArrayPreprocessing, Preprocessing, SplitRecord, TableOptions
from prunelab.errors import PrunelabError, explained, validated
from prunelab.models import ModelSpec
from prunelab.structure.edits import Edit
from prunelab.structure.inputs_read import inputs_read

FORMAT_VERSION = 1


class Baseline(BaseModel):
    """The unpruned model's measurement, and a fingerprint of the test samples that it was made on."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    test_fingerprint: str
    measurement: dict[str, Any]


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int = FORMAT_VERSION
    base: ModelSpec
    edits: tuple[Edit, ...] = ()
    preprocessing: Preprocessing = Field(discriminator="kind")
    classes: tuple[str, ...] | None = None
    splits: tuple[SplitRecord, ...] = ()
    readings: dict[str, TableOptions] = {}
    baseline: Baseline | None = None
    measurements: dict[str, Any] = {}
    provenance: tuple[dict[str, Any], ...] = ()

    def inputs_read(self) -> list[str] | None:
        """The names of the features, or else the positions, that the model still reads; None if it reads all."""
        if (positions := inputs_read(self.edits)) is None:
            return None
        if isinstance(self.preprocessing, ArrayPreprocessing):
            return list(map(str, positions))
        names = self.preprocessing.feature_names()
        return [names[position] for position in positions]


def read_manifest(path: Path) -> Manifest:
    with explained(f"Cannot read {path}", "The file is damaged; copy or make the artifact again."):
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    if not 1 <= version <= FORMAT_VERSION:
        raise PrunelabError(
            f"{path} has format version {version}, and this prunelab reads up to {FORMAT_VERSION}. "
            "Upgrade prunelab to open a newer artifact."
        )
    return validated(Manifest, content, f"entry in {path}:")
