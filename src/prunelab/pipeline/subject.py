"""A model with its data: the splits, and measuring on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from prunelab.artifact import Artifact, Manifest
from prunelab.artifact.lineage import NEW_HEAD, RETURNED, UNTRAINED, sum_of_weights
from prunelab.console import note, warn
from prunelab.data import (
    ArrayPreprocessing,
    Data,
    Feed,
    Preprocessing,
    Samples,
    SplitRecord,
    Splits,
    split,
)
from prunelab.data.image_files import FolderStore
from prunelab.data.tables.columns import ColumnStore, warn_of_unseen
from prunelab.data.tables.leaks import warn_of_giveaways, warn_of_small_classes
from prunelab.data.tables.scaling import TablePreprocessing
from prunelab.errors import PrunelabError, listing, unknown, validated
from prunelab.evaluation import Measurement, measure
from prunelab.evaluation.measurement import predictions
from prunelab.models import ModelSpec, recognise
from prunelab.pipeline.checks import Use, prepare, require_classes
from prunelab.pipeline.gathering import ModelLike
from prunelab.pipeline.opening import fitted, load_model
from prunelab.structure.running import infer
from prunelab.structure.unwrapping import plain_copy
from prunelab.targets.deployed import Deployed

PreprocessingLike: TypeAlias = Preprocessing | Mapping[str, Any] | Literal["fit"]


@dataclass(frozen=True)
class Subject:
    """`model` is a plain copy, in eval mode on `device`. `given` is the caller's, which is never run or changed.

    `modes` says, by module of the copy, whether the caller had it in training mode.
    """

    given: Artifact
    model: nn.Module
    data: Data
    device: torch.device
    bare: bool
    modes: dict[str, bool]

    @classmethod
    def of(
        cls,
        model: ModelLike,
        data: Data,
        preprocessing: PreprocessingLike | None,
        device: torch.device,
        seed: int,
        new_head: bool = False,
        use: Use = "change",
    ) -> "Subject":
        if isinstance(model, str | PathLike):
            model = load_model(model, data, seed=seed, new_head=new_head)
        bare = isinstance(model, nn.Module)
        artifact = _wrapped(model, data, preprocessing) if isinstance(model, nn.Module) else model
        if not isinstance(artifact, Artifact):
            raise PrunelabError(f"A model is an nn.Module, an Artifact or a name, not a {type(model).__name__}.")
        known = artifact.manifest.classes
        if isinstance(preprocessing, str):
            if preprocessing != "fit":
                raise unknown("preprocessing", preprocessing, ["fit"])
            artifact = _updated(artifact, fitted(data.labelled_as(known), seed))
            preprocessing = None
        if isinstance(preprocessing, Mapping):
            preprocessing = validated(ArrayPreprocessing, preprocessing, "preprocessing")
        chosen = preprocessing or artifact.preprocessing
        if chosen.shape is None:
            chosen = chosen.model_copy(update={"shape": data.main.store.shape()})
        artifact, module = _updated(artifact, {"preprocessing": chosen}), plain_copy(artifact.model)
        modes = {name: each.training for name, each in module.named_modules()}
        count = prepare(artifact, module.to(device).eval(), data, device, use)
        data = data.labelled_as(known)
        require_classes(data, count, are_named=known is not None)
        # Beside unlabelled inputs, a test set's names need not cover the model's classes.
        classes = known or (data.classes if len(data.classes or ()) == count else None)
        subject = cls(_updated(artifact, {"classes": classes}), module, data, device, bare, modes)
        return subject if data.labelled else subject._labelled_by_the_model()

    def _labelled_by_the_model(self) -> "Subject":
        data = self.data
        if data.test is None:
            warn(f"{data.source} has no labels, so accuracy here is agreement with the original. See --test.")
        main = replace(data.main, labels=predictions(self.model, self.feed(data.main)).clamp(min=0))
        return replace(self, data=replace(data, main=main))

    def feed(self, samples: Samples) -> Feed:
        return Feed(samples, self.given.preprocessing, self.device)

    def measure(self, model: nn.Module, samples: Samples, shipped: nn.Module | None = None) -> Measurement:
        if isinstance(preprocessing := self.given.preprocessing, TablePreprocessing) and isinstance(
            samples.store, ColumnStore
        ):
            warn_of_unseen(samples.store.select(samples.rows.numpy()).unseen(preprocessing))
        known = self.given.classes or [str(number) for number in range(infer(model, self.example).shape[1])]
        classes = self.data.classes or known
        if strangers := int((samples.labels >= len(known)).sum()):
            warn(f"{strangers:,} test rows count as errors: the model has no class {listing(classes[len(known) :])}.")
        return measure(model, self.feed(samples), classes, shipped)

    def deployed(self, model: nn.Module) -> Deployed:
        """The model for an export. The one that was given keeps its precision."""
        quantization = self.given.manifest.quantization if model is self.model else None
        return Deployed(model, self.given.preprocessing, self.given.classes, quantization)

    @property
    def example(self) -> Tensor:
        return self.feed(self.data.main).example()

    @property
    def is_published(self) -> bool:
        """Whether the model, or its backbone, is one of timm's or torchvision's."""
        libraries = {type(each).__module__.partition(".")[0] for each in self.model.modules()}
        return bool(libraries & {"timm", "torchvision"})

    @property
    def has_new_head(self) -> bool:
        return self.given.model in NEW_HEAD and NEW_HEAD[self.given.model] == sum_of_weights(self.given.model)

    def is_untrained(self, feed: Feed) -> bool:
        """A bare module or a factory does not say, so it counts as untrained if it does little better than chance."""
        if self.given.trained:
            return False
        if self.given.model in UNTRAINED and UNTRAINED[self.given.model] == sum_of_weights(self.given.model):
            return True
        sample = feed.over(feed.samples.balanced(128, seed=0))
        labels = sample.samples.labels
        chance = 1 / len(labels.unique())
        accuracy = float((predictions(self.model, sample) == labels).float().mean())
        untrained = accuracy <= chance + 4 * math.sqrt(chance * (1 - chance) / len(labels))
        if untrained and self.given.manifest.base.custom:
            note(f"The model scores {accuracy:.0%} on training samples, so it is taken to be untrained.")
        return untrained

    def warn_if_test_samples_may_be_known(self) -> None:
        manifest = self.given.manifest
        if manifest.base.custom and not manifest.provenance and self.data.labelled and not self.data.test:
            warn(
                f"The test samples come out of {self.data.source}. If the model was trained on them, the figures are "
                "too good. Name unseen data with --test, or with test= in Python."
            )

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
        for part in self.data.parts():
            if isinstance(part.store, FolderStore):
                part.store.require_readable()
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


def _updated(artifact: Artifact, fields: dict[str, Any]) -> Artifact:
    return replace(artifact, manifest=artifact.manifest.model_copy(update=fields))


def _wrapped(model: nn.Module, data: Data, preprocessing: PreprocessingLike | None) -> Artifact:
    if preprocessing is None and data.kind != "tensors":
        raise PrunelabError(
            f"A bare module does not say how {data.source} should be scaled, and a guess would cost accuracy. "
            "Pass preprocessing=prunelab.ArrayPreprocessing(mean=..., std=...), preprocessing='fit' to take it from "
            "the training split, or an Artifact."
        )
    unscaled = ArrayPreprocessing()
    if model in RETURNED:
        return Artifact(model, RETURNED[model].with_quantization(None).model_copy(update={"preprocessing": unscaled}))
    base = ModelSpec(name=type(model).__name__, custom=True)
    return Artifact(model, Manifest(base=base, preprocessing=unscaled), trained=False)
