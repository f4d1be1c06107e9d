"""The content of prunelab.json."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from prunelab.artifact.detector import Detector, Familiar, benign_among
from prunelab.artifact.quantization import Quantization
from prunelab.data import ArrayPreprocessing, Preprocessing, SplitRecord, TableOptions
from prunelab.data.preprocessing import stored_in_format
from prunelab.data.signature import Signature
from prunelab.data.stored import StoredSettings
from prunelab.data.tables.scaling import PACKET_FEATURES, PacketPreprocessing
from prunelab.data.tokenising import TextPreprocessing
from prunelab.libraries.library import ModelSpec
from prunelab.structure.edits.kept_channels import inputs_read
from prunelab.structure.edits.kinds import Edit, selections_of
from prunelab.support.errors import validated
from prunelab.support.files import read_versioned
from prunelab.tasks import Generate

FORMAT_VERSION = 3
MOST_EDITS, MOST_POSITIONS = 10_000, 2**25


class Baseline(BaseModel, frozen=True, extra="forbid"):
    """The unpruned model's measurement, and a fingerprint of the test samples that it was made on."""

    test_fingerprint: str
    measurement: dict[str, Any]


class Manifest(StoredSettings, frozen=True):
    """All that an artifact stores beside its weights: how to rebuild the model, feed it, and split its data again."""

    newer_fields = ("built_in",)

    format_version: int = FORMAT_VERSION
    base: ModelSpec
    edits: tuple[Edit, ...] = Field((), max_length=MOST_EDITS)
    # The edits that `base` has already. A model that generates is stored with the configuration of its cut.
    built_in: tuple[Edit, ...] = Field((), max_length=MOST_EDITS)
    preprocessing: Preprocessing = Field(discriminator="kind")
    classes: tuple[str, ...] | None = None
    splits: tuple[SplitRecord, ...] = ()
    # How each table of the training data was read, by its digest.
    readings: dict[str, TableOptions] = Field(default_factory=dict)
    baseline: Baseline | None = None
    measurements: dict[str, Any] = Field(default_factory=dict)
    provenance: tuple[dict[str, Any], ...] = ()
    quantization: Quantization | None = None
    # A classifier of one tensor has neither.
    task: str | None = None
    signature: Signature | None = None
    examples: tuple[dict[Literal["input", "original", "pruned"], str], ...] = Field((), max_length=8)
    detector: Detector | None = None
    # The SHA-256 of each file that is read beside the manifest. Formats 1 and 2 have none.
    checksums: dict[Literal["model.safetensors", "tokenizer.json"], str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        # Each edit makes a list of its positions, which no tensor in the weights file has to stand for.
        edits = *self.built_in, *self.edits
        if sum(selection.size for edit in edits for selection in selections_of(edit)) > MOST_POSITIONS:
            raise ValueError(f"the edits choose among more than {MOST_POSITIONS:,} positions, which is the limit")
        return self

    @model_validator(mode="after")
    def _reads_the_same_frames(self) -> Self:
        if isinstance(self.preprocessing, PacketPreprocessing):
            same = {"ipv4_only": self.preprocessing.ipv4_only}
            vars(self)["readings"] = {key: each.model_copy(update=same) for key, each in self.readings.items()}
        return self

    @model_validator(mode="after")
    def _detects_what_it_has(self) -> Self:
        if self.detector and self.classes and not set(self.detector.benign) < set(self.classes):
            raise ValueError("the benign classes must be some of the model's")
        familiar = self.familiar
        if familiar:
            is_packets = self.preprocessing.kind == "packets"
            inputs = PACKET_FEATURES if is_packets else math.prod(self.preprocessing.shape or ())
            if max(familiar.places) >= inputs or len(familiar.seen) != len(self.classes or familiar.seen):
                raise ValueError("the familiar values must be of the model's inputs and classes")
        return self

    @property
    def familiar(self) -> Familiar | None:
        return self.detector.familiar if self.detector else None

    def benign(self, classes: Sequence[str]) -> list[int]:
        """Return the indices of the benign ones among the model's `classes`. Any other answer raises an alarm."""
        return benign_among(classes, self.detector.benign if self.detector else ())

    @property
    def is_from_first_release(self) -> bool:
        """Whether prunelab 0.1 stored or trained the model, even if it was saved again since."""
        versions = (step.get("versions", {}).get("prunelab", "") for step in self.provenance)
        return self.format_version < 3 or any(each.startswith("0.1.") for each in versions)

    @property
    def generates(self) -> bool:
        return self.task == Generate.name

    def with_fields(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)

    def to_json(self, checksums: dict[str, str]) -> str:
        """Return the text of prunelab.json, in the current format whichever the manifest was read from."""
        stored = self.with_fields(format_version=FORMAT_VERSION, checksums=checksums)
        return stored.model_dump_json(indent=1, exclude={"readings": {"__all__": {"ipv4_only"}}})

    def inputs_read(self) -> list[str] | None:
        """Return the names, or else the positions, of the features that the model still reads; None if it reads all."""
        positions = inputs_read(self.edits)
        if positions is None:
            return None
        if isinstance(self.preprocessing, ArrayPreprocessing | TextPreprocessing):
            return list(map(str, positions))
        names = self.preprocessing.feature_names()
        return [names[position] for position in positions]


def read_manifest(path: Path) -> Manifest:
    content = read_versioned(path, FORMAT_VERSION, "artifact", "The file is damaged; copy or make the artifact again.")
    if isinstance(content.get("preprocessing"), dict):
        content["preprocessing"] = stored_in_format(int(content["format_version"]), content["preprocessing"])
    return validated(Manifest, content, f"entry in {path}:")
