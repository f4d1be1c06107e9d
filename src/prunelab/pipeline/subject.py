"""A model and its data, checked against each other before any long work."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from prunelab.artifact import Artifact, Manifest, is_artifact
from prunelab.artifact.folder import MANIFEST
from prunelab.artifact.lineage import RETURNED
from prunelab.artifact.manifest import read_manifest
from prunelab.console import note, warn
from prunelab.data import (
    ArrayPreprocessing,
    Data,
    DataLike,
    Feed,
    Preprocessing,
    Samples,
    SplitRecord,
    Splits,
    TableOptions,
    as_data,
    split,
)
from prunelab.data.folders import FolderStore
from prunelab.data.samples import Store
from prunelab.data.tables.columns import ColumnStore, warn_of_unseen
from prunelab.data.tables.leaks import warn_of_giveaways, warn_of_small_classes
from prunelab.data.tables.scaling import PacketPreprocessing, TablePreprocessing, kept_features
from prunelab.errors import PrunelabError, explained, listing, unknown, validated
from prunelab.evaluation import Measurement, measure
from prunelab.evaluation.measurement import predictions
from prunelab.models import ModelSpec, recognise
from prunelab.pipeline.opening import fitted, load_model
from prunelab.structure.running import clone, infer

ModelLike: TypeAlias = Artifact | nn.Module | str | PathLike[str]
PreprocessingLike: TypeAlias = Preprocessing | Mapping[str, Any] | Literal["fit"]


@dataclass(frozen=True)
class Subject:
    """`model` is a copy, in eval mode on `device`. `given` is the caller's, which is never run or changed."""

    given: Artifact
    model: nn.Module
    data: Data
    device: torch.device
    bare: bool

    @classmethod
    def of(
        cls,
        model: ModelLike,
        data: Data,
        preprocessing: PreprocessingLike | None,
        device: torch.device,
        seed: int,
        new_head: bool = False,
    ) -> "Subject":
        if isinstance(model, str | PathLike):
            model = load_model(model, data, seed=seed, new_head=new_head)
        bare = isinstance(model, nn.Module)
        artifact = _wrapped(model, data, preprocessing) if isinstance(model, nn.Module) else model
        if not isinstance(artifact, Artifact):
            raise PrunelabError(f"A model is an nn.Module, an Artifact or a name, not a {type(model).__name__}.")
        data = data.labelled_as(artifact.manifest.classes)
        if isinstance(preprocessing, str):
            if preprocessing != "fit":
                raise unknown("preprocessing", preprocessing, ["fit"])
            artifact = replace(artifact, manifest=artifact.manifest.model_copy(update=fitted(data, seed)))
            preprocessing = None
        if isinstance(preprocessing, Mapping):
            preprocessing = validated(ArrayPreprocessing, preprocessing, "preprocessing")
        chosen = preprocessing or artifact.preprocessing
        if chosen.shape is None:
            chosen = chosen.model_copy(update={"shape": data.main.store.shape()})
        settled = {"preprocessing": chosen, "classes": artifact.manifest.classes or data.classes}
        artifact = replace(artifact, manifest=artifact.manifest.model_copy(update=settled))
        subject = cls(artifact, clone(artifact.model).to(device).eval(), data, device, bare)
        subject._check()
        return subject

    def feed(self, samples: Samples) -> Feed:
        return Feed(samples, self.given.preprocessing, self.device)

    def measure(self, model: nn.Module, samples: Samples) -> Measurement:
        if isinstance(preprocessing := self.given.preprocessing, TablePreprocessing) and isinstance(
            samples.store, ColumnStore
        ):
            warn_of_unseen(samples.store.select(samples.rows.numpy()).unseen(preprocessing))
        known = self.given.classes or [str(number) for number in range(infer(model, self.example).shape[1])]
        classes = self.data.classes or known
        if strangers := int((samples.labels >= len(known)).sum()):
            warn(f"{strangers:,} test rows count as errors: the model has no class {listing(classes[len(known) :])}.")
        return measure(model, self.feed(samples), classes)

    @property
    def example(self) -> Tensor:
        return self.feed(self.data.main).example()

    def is_untrained(self, feed: Feed) -> bool:
        """A bare module or a factory does not say, so it counts as untrained if it does little better than chance."""
        if self.given.trained:
            return False
        sample = feed.over(feed.samples.balanced(128, seed=0))
        labels = sample.samples.labels
        chance = 1 / len(labels.unique())
        accuracy = float((predictions(self.model, sample) == labels).float().mean())
        untrained = accuracy <= chance + 4 * math.sqrt(chance * (1 - chance) / len(labels))
        if untrained and self.given.manifest.base.custom:
            note(f"The model scores {accuracy:.0%} on training samples, so it is taken to be untrained.")
        return untrained

    def remembered_split(self, fingerprint: str) -> SplitRecord | None:
        return next((record for record in self.given.manifest.splits if record.fingerprint == fingerprint), None)

    def splits(self, seed: int) -> tuple[Splits, Manifest]:
        """The splits, and the manifest that a result of training on them starts from."""
        manifest, fingerprint = self.given.manifest, self.data.main.fingerprint()
        record = self.remembered_split(fingerprint)
        if record is None:
            record = SplitRecord.plan(self.data, fingerprint, seed)
            if manifest.splits and record.test:
                warn("This is not the data that the model was trained on. Samples in both may be tested on.")
            manifest = manifest.model_copy(update={"splits": (*manifest.splits, record)})
        if self.bare and manifest.base.custom and not manifest.edits:
            example = self.example
            base = recognise(self.model, tuple(example.shape[1:]), lambda model: infer(model, example))
            manifest = manifest.model_copy(update={"base": base})
        splits = split(self.data, record)
        if (reading := self.data.reading) and (classes := self.data.classes):
            if splits.train.labels.max() >= (known := len(manifest.classes or classes)):
                raise PrunelabError(
                    f"The model cannot learn from {self.data.source}: it has no class {listing(classes[known:])}. "
                    "Merge those labels into its classes with --group, or train a new model."
                )
            manifest = manifest.model_copy(update={"readings": manifest.readings | {reading.digest: reading.options}})
            warn_of_giveaways(splits)
            warn_of_small_classes(splits, classes)
        return splits, manifest

    def test_samples(self) -> Samples:
        """The data's test part; else what the model's training held out; else all of it."""
        if self.data.test:
            return self.data.test
        record = self.remembered_split(self.data.main.fingerprint())
        if record is None:
            everything = f"{self.data.source} has no test split, so all of it is used."
            if self.given.manifest.splits and self.data.kind != "tensors":
                warn(f"{everything} If it shares samples with the model's training data, the figures are too good.")
            else:
                note(everything)
            return self.data.main
        return split(self.data, record).test

    def _check(self) -> None:
        data, preprocessing = self.data, self.given.preprocessing
        require_kind(data.kind, data.source, preprocessing)
        if data.reading and isinstance(preprocessing, PacketPreprocessing | TablePreprocessing):
            _require_dropped(data.reading.options.drop, preprocessing)
        if data.kind == "images" and preprocessing.mean is None:
            raise PrunelabError("The model has no stored normalisation for images. Give --mean and --std.")
        for name, parameter in self.model.named_parameters():
            if not parameter.isfinite().all():
                raise PrunelabError(f"The model's weight {name} holds NaN or infinite values. Use other weights.")
        for part in data.parts():
            require_shape(part.store, data.source, preprocessing)
        inputs = self.example
        remedy = "Use data that the model was made for; --input-shape resizes images."
        with explained(
            f"The model cannot run on the inputs of {data.source}, of shape {tuple(inputs.shape[1:])}", remedy
        ):
            logits = infer(self.model, inputs)
        if logits.ndim != 2 or len(logits) != len(inputs) or logits.shape[1] < 2:
            raise PrunelabError(
                f"For {len(inputs)} inputs of shape {tuple(inputs.shape[1:])} the model returns shape "
                f"{tuple(logits.shape)}. A classifier returns one row for each input, with a score for each class."
            )
        known = self.given.classes
        if not (len(known) == logits.shape[1] if data.reading and known else _classes_fit(data, logits.shape[1])):
            raise PrunelabError(
                f"The model has {logits.shape[1]} classes, and {data.source} has {data.class_count}. "
                "Use data with the model's classes, or train a model on this data first."
            )


def gather(
    models: Sequence[ModelLike],
    data: DataLike,
    val: DataLike | None = None,
    test: DataLike | None = None,
    options: TableOptions | None = None,
) -> Data:
    """The data, read as these models' artifacts say that it must be."""
    each = [_readings(model) for model in models]
    dataset = as_data(data, val, test, options, {key: how for readings in each for key, how in readings.items()})
    if (reading := dataset.reading) and not dataset.test:
        ways = [readings[reading.digest] for readings in each if reading.digest in readings]
        if any(
            way.model_dump(exclude={"seed"}) != ways[0].model_dump(exclude={"seed"})
            or (way.undersample and way != ways[0])
            for way in ways
        ):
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


def require_kind(kind: str, source: str, preprocessing: Preprocessing) -> None:
    nouns = {"packets": "packets", "table": "a general table"}
    held, taken = (nouns.get(each, "images or arrays") for each in (kind, preprocessing.kind))
    if held != taken and kind != "tensors":
        raise PrunelabError(f"{source} holds {held}, and the model takes {taken}.")


def require_shape(store: Store, source: str, preprocessing: Preprocessing) -> None:
    if isinstance(preprocessing, ArrayPreprocessing) and preprocessing.shape and not isinstance(store, FolderStore):
        shape, expected = store.shape(), preprocessing.shape
        if shape != expected and not (preprocessing.resize and len(shape) == 3 and shape[0] == expected[0]):
            raise PrunelabError(
                f"{source} has inputs of shape {shape}, and the model takes {expected}. Use data of that shape."
            )


def _require_dropped(drop: tuple[str, ...], preprocessing: PacketPreprocessing | TablePreprocessing) -> None:
    if isinstance(preprocessing, PacketPreprocessing):
        read = [name for name in drop if len(kept_features((*preprocessing.drop, name))) < len(preprocessing.mean)]
    else:
        read = [column.name for column in preprocessing.columns if column.name in drop]
    if read:
        raise PrunelabError(f"The model reads {listing(read)}, so --drop cannot leave that out. Train a new model.")


def _classes_fit(data: Data, outputs: int) -> bool:
    if data.class_count >= outputs or data.classes is not None:
        return data.class_count == outputs
    # Numbered labels in a file may lack the last classes by chance, but not if there are many of them.
    samples = sum(map(len, data.parts()))
    return data.kind == "tensors" or samples * math.log(data.class_count / outputs) > math.log(1e-3)


def _wrapped(model: nn.Module, data: Data, preprocessing: PreprocessingLike | None) -> Artifact:
    if preprocessing is None and data.kind != "tensors":
        raise PrunelabError(
            f"A bare module does not say how {data.source} should be scaled, and a guess would cost accuracy. "
            "Pass preprocessing=prunelab.ArrayPreprocessing(mean=..., std=...), preprocessing='fit' to take it from "
            "the training split, or an Artifact."
        )
    unscaled = ArrayPreprocessing()
    if model in RETURNED:
        return Artifact(model, RETURNED[model].model_copy(update={"preprocessing": unscaled}))
    base = ModelSpec(name=type(model).__name__, custom=True)
    return Artifact(model, Manifest(base=base, preprocessing=unscaled), trained=False)
