"""Reading data for models that may remember how they read it."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from torch import nn

from prunelab.artifact import Artifact, is_artifact
from prunelab.artifact.folder import MANIFEST
from prunelab.artifact.lineage import RETURNED
from prunelab.artifact.manifest import read_manifest
from prunelab.data import (
    Data,
    DataLike,
    TableOptions,
    as_data,
)
from prunelab.data.unlabelled import without_labels
from prunelab.errors import PrunelabError

ModelLike: TypeAlias = Artifact | nn.Module | str | PathLike[str]


def gather(
    models: Sequence[ModelLike],
    data: DataLike,
    val: DataLike | None = None,
    test: DataLike | None = None,
    options: TableOptions | None = None,
    labels_optional: bool = False,
) -> Data:
    """The data, read as these models' artifacts say that it must be."""
    data = (labels_optional and without_labels(data)) or data
    each = [_readings(model) for model in models]
    dataset = as_data(data, val, test, options, {key: how for readings in each for key, how in readings.items()})
    if (reading := dataset.reading) and not dataset.test:
        ways = [readings[reading.digest] for readings in each if reading.digest in readings]
        # The seed matters only where it chose the rows that were kept.
        if len({way.model_dump_json(exclude=None if way.undersample else {"seed"}) for way in ways}) > 1:
            raise PrunelabError(
                f"The two models read {dataset.source} with different options, so each was trained on some of the "
                "other's test rows. Evaluate each by itself, or name separate data with --test."
            )
    return dataset


def _readings(model: ModelLike) -> dict[str, TableOptions]:
    if isinstance(model, Artifact):
        return model.manifest.readings
    if isinstance(model, nn.Module):
        return RETURNED[model].readings if model in RETURNED else {}
    if isinstance(model, str | PathLike) and is_artifact(folder := Path(model).expanduser()):
        return read_manifest(folder / MANIFEST).readings
    return {}
