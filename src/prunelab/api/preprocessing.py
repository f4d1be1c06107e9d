"""Settling what a model's manifest leaves open, from its data: the preprocessing and the classes."""

import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, cast

import torch
from torch import nn

from prunelab.api.checks import require_binary, require_class_list, require_classes
from prunelab.artifact import Artifact, Manifest
from prunelab.artifact.artifact import RETURNED
from prunelab.data import ArrayPreprocessing, Data, Feed, Preprocessing, SplitRecord, split
from prunelab.data.tables.chunks import RowStore
from prunelab.data.texts import TextStore
from prunelab.data.tokenising import TextPreprocessing
from prunelab.libraries.library import ModelSpec
from prunelab.libraries.registry import LIBRARIES, library_of, library_of_spec
from prunelab.structure.modules.scores import attached_score
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, listing, unknown, validated
from prunelab.tasks import Classify, Task

# `Any` stands for a tokeniser or an image processor of `transformers`.
PreprocessingLike: TypeAlias = Preprocessing | Mapping[str, Any] | Literal["fit", "fit-tails"] | Any
FITS = ("fit", "fit-tails")
# Folders that number a published model's classes, as WordNet's ids do, and so need not share its names.
NUMBERING = re.compile(r"n\d{8}|\d+")


def fit_preprocessing(
    data: Data, seed: int, geometry: ArrayPreprocessing | None = None, tails: bool = False
) -> dict[str, Any]:
    """Fit the scaling on the training split. Return manifest fields: the preprocessing, and the split that it saw."""
    record = SplitRecord.plan(data, data.main.fingerprint(), seed)
    train = split(data, record).train
    reading = data.reading
    if reading:
        scaling = cast(RowStore, train.store).fit(train, tails)
        return {"preprocessing": scaling, "splits": (record,), "readings": {reading.digest: reading.options}}
    scaled = (geometry or ArrayPreprocessing()).model_copy(update={"mean": (0.0,), "std": (1.0,)})
    mean, std = Feed(train, scaled, torch.device("cpu")).moments()
    return {"preprocessing": scaled.model_copy(update={"mean": mean, "std": std}), "splits": (record,)}


def with_preprocessing(artifact: Artifact, data: Data, given: Any, seed: int) -> Artifact:
    """Return the artifact with the user's `preprocessing=`, or else its own, completed from the data."""
    if isinstance(given, str):
        if given not in FITS:
            raise unknown("preprocessing", given, FITS)
        fields = fit_preprocessing(data.labelled_as(artifact.manifest.classes), seed, tails=given == "fit-tails")
        artifact = artifact.with_fields(**fields)
        given = artifact.preprocessing
    elif isinstance(given, Mapping):
        given = validated(ArrayPreprocessing, given, "preprocessing")
    elif given is not None:
        artifact, given = _with_processor(artifact, given)
    chosen = artifact.preprocessing if given is None else given
    store = data.main.store
    if chosen.shape is None:
        chosen = chosen.model_copy(update={"shape": store.shape()})
    if isinstance(store, TextStore) and isinstance(chosen, TextPreprocessing):
        chosen = chosen.model_copy(update={"columns": store.columns or chosen.columns})
    return artifact.with_fields(preprocessing=chosen)


def _with_processor(artifact: Artifact, given: Any) -> tuple[Artifact, Preprocessing]:
    """Wrap a library's own tokeniser or processor, whose files the artifact then keeps. Others pass unchanged."""
    for library in LIBRARIES.values():
        wrapped = library.wrap_processor(given, artifact.model)
        if wrapped is not None:
            preprocessing, files = wrapped
            base = artifact.manifest.base.model_copy(update={"processors": files})
            return artifact.with_fields(base=base), preprocessing
    return artifact, given


def align_classes(
    artifact: Artifact, model: nn.Module, data: Data, task: Task, count: int
) -> tuple[Data, tuple[str, ...] | None]:
    """Return the data with the model's class numbers, and the names of its `count` classes if any are known."""
    known = artifact.manifest.classes
    if isinstance(task, Classify):
        _require_labels_are_classes(data)
    if attached_score(model):
        require_binary(data, known)
    has_published_classes = library_of_spec(artifact.manifest.base).lists_classes and not artifact.manifest.provenance
    if has_published_classes and data.classes:
        if all(NUMBERING.fullmatch(name) for name in data.classes):
            known = known if set(data.classes) & set(known or ()) else None
        elif not known and data.kind == "text":
            order = listing(f"{name} is {number}" for number, name in enumerate(data.classes))
            warn(f"The model's classes have no names, so {order}. If that is not its order, give class numbers.")
    require_class_list(known, count)
    data = data.labelled_as(known)
    require_classes(data, count, are_named=known is not None)
    # Beside unlabelled inputs, a test set's names need not cover the model's classes.
    return data, known or (data.classes if len(data.classes or ()) == count else None)


def _require_labels_are_classes(data: Data) -> None:
    """Refuse batches whose labels are something other than classes."""
    if not data.labelled and data.main.has_targets:
        raise PrunelabError(f"{data.no_classes} If the model is not a classifier, name the task match.")
    for name in sorted(data.unlabelled_parts):
        part = getattr(data, name)
        if part and part.has_targets:
            raise PrunelabError(
                f"The labels of the {name} data are not all class numbers from 0. Mend them, or leave them out."
            )


def as_artifact(model: nn.Module, data: Data, preprocessing: PreprocessingLike | None) -> Artifact:
    """Wrap a bare module. One that prunelab returned gets its manifest back, but not its scaling or int8 scales."""
    if preprocessing is None and data.kind not in ("tensors", "text"):
        raise PrunelabError(
            f"A bare module does not say how {data.source} should be scaled, and a guess would cost accuracy. "
            "Pass preprocessing=prunelab.ArrayPreprocessing(mean=..., std=...), preprocessing='fit' to take it from "
            "the training split, or an Artifact."
        )
    unscaled = ArrayPreprocessing()
    if model in RETURNED:
        manifest = RETURNED[model].with_fields(quantization=None)
        if manifest.detector:
            # The familiar values are stored unscaled, and a bare module's scaling is not known.
            manifest = manifest.with_fields(detector=manifest.detector.model_copy(update={"familiar": None}))
        is_text = manifest.preprocessing.kind == "text"
        return Artifact(model, manifest if is_text else manifest.with_fields(preprocessing=unscaled))
    base = ModelSpec.of_own_class(model)
    classes = library_of(model).class_names(model) if data.kind == "text" else None
    return Artifact(model, Manifest(base=base, preprocessing=unscaled, classes=classes), trained=False)
