"""The content of prunelab.json."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from prunelab.data import ArrayPreprocessing, Preprocessing, SplitRecord, TableOptions
from prunelab.errors import validated
from prunelab.files import read_versioned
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
    content = read_versioned(path, FORMAT_VERSION, "artifact", "The file is damaged; copy or make the artifact again.")
    return validated(Manifest, content, f"entry in {path}:")
