"""A module with its manifest, which is what every part of prunelab means by a model."""

import copy
from typing import Any, Self

from torch import nn

from prunelab.artifact.detector import Detector
from prunelab.artifact.manifest import Manifest
from prunelab.artifact.quantization import NumberFormat, Quantization
from prunelab.data import Preprocessing
from prunelab.structure.edits.kinds import Edit


class Model:
    """A module with its inputs, preprocessing, edits and number format. Only the manifest holds those.

    It is abstract. An `Artifact` is a model to store, a `Subject` one with its data, a `Candidate` one that a method
    changes, and `Deployed` one to export.
    """

    model: nn.Module
    manifest: Manifest

    @property
    def preprocessing(self) -> Preprocessing:
        """How raw inputs are resized, scaled or tokenised for the model."""
        return self.manifest.preprocessing

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes in the order of the model's scores, if they are known."""
        return None if self.manifest.classes is None else list(self.manifest.classes)

    @property
    def edits(self) -> tuple[Edit, ...]:
        return self.manifest.edits

    @property
    def quantization(self) -> Quantization | None:
        return self.manifest.quantization

    @property
    def number_format(self) -> NumberFormat:
        return NumberFormat.of(self.quantization)

    @property
    def detector(self) -> Detector | None:
        return self.manifest.detector

    def with_fields(self, **fields: Any) -> Self:
        """Return a copy that shares the module, and has these fields of the manifest changed."""
        other = copy.copy(self)
        # Some kinds of model are frozen.
        vars(other)["manifest"] = self.manifest.with_fields(**fields)
        return other
