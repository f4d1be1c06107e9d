"""A model bound to its data, which every command starts from: the splits, and measuring on them."""

import math
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import torch
from torch import nn

from prunelab.api.checks import Use, require_fit
from prunelab.api.leaks import check_validation, unseen_test, warn_of_leaks, warn_of_small_classes
from prunelab.api.load_model import load_for, taken_apart
from prunelab.api.preprocessing import PreprocessingLike, align_classes, as_artifact, with_preprocessing
from prunelab.api.reading import ModelLike
from prunelab.api.task_detection import detect_interface
from prunelab.artifact import Artifact, Manifest, Model
from prunelab.artifact.artifact import RandomWeights
from prunelab.data import Data, Feed, Samples, SplitRecord, Splits, split
from prunelab.data.boxes import with_model_classes
from prunelab.data.image_files import FolderStore
from prunelab.data.splitting import MOST_VAL_SAMPLES, VAL_SHARE
from prunelab.data.tables.columns import ColumnStore, warn_of_unseen
from prunelab.data.tables.scaling import TablePreprocessing
from prunelab.data.texts import texts_for
from prunelab.data.tokenising import TextPreprocessing
from prunelab.evaluation import Measurement, measure
from prunelab.evaluation.measurement import predictions
from prunelab.intrusion.figures import detector_figures
from prunelab.libraries.checkpoints import require_finite
from prunelab.libraries.registry import library_of, library_of_spec, needs_gentle_training, unfiltered
from prunelab.structure.modules.unwrapping import plain_copy
from prunelab.support.console import note, warn
from prunelab.support.errors import PrunelabError, listing
from prunelab.targets.deployed import Deployed
from prunelab.tasks import Detect, Embed, Task
from prunelab.tasks.registry import find_task


@dataclass(frozen=True)
class Subject(Model):
    """The model that a command works on, with its data and task, checked against each other."""

    # A copy of the caller's module without wrappers, in eval mode on `device`.
    model: nn.Module
    manifest: Manifest
    # The caller's module, which is never run or changed, and what its artifact said about its weights.
    given: nn.Module
    trained: bool
    random_weights: RandomWeights | None
    data: Data
    device: torch.device
    # Whether the caller gave an nn.Module; and by name, whether each module was in training mode.
    bare: bool
    modes: dict[str, bool]
    task: Task
    # None unless the model scores each input's classes.
    class_count: int | None
    # Whether the model takes one tensor, and its class scores are all that count. Some methods and figures need that.
    is_plain: bool
    # Whether the main part of the data is labelled by the model's predictions.
    has_pseudo_labels: bool = False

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
        task: str | Task | None = None,
    ) -> "Subject":
        """Open the model, find how it is called, and refuse data that does not fit it."""
        asked = find_task(task)
        if isinstance(model, str | PathLike):
            model = load_for(model, data, preprocessing, seed=seed, new_head=new_head, task=asked)
        model = taken_apart(model, data)
        bare = isinstance(model, nn.Module)
        artifact = as_artifact(model, data, preprocessing) if isinstance(model, nn.Module) else model
        if not isinstance(artifact, Artifact):
            raise PrunelabError(f"A model is an nn.Module, an Artifact or a name, not a {type(model).__name__}.")
        artifact, module = with_preprocessing(artifact, data, preprocessing, seed), plain_copy(artifact.model)
        module = unfiltered(module)
        modes = {name: each.training for name, each in module.named_modules()}
        require_fit(artifact, replace(data, val=None, test=None), has_one_shape=not artifact.manifest.signature)
        require_finite(module.to(device).eval())
        feed = Feed(data.main, artifact.preprocessing, device)
        keeps_names = not bare and library_of_spec(artifact.manifest.base).names_ports
        found = detect_interface(module, artifact.manifest, data, feed, asked, use in ("change", "export"), keeps_names)
        is_plain = found.is_plain
        if is_plain:
            require_fit(artifact, data, has_one_shape=True)
        if found.ignored and use == "change":
            ignored = listing(found.ignored)
            warn(f"The task {found.task.name} ignores the outputs {ignored}, so their values may change.")
        texts = artifact.preprocessing
        if isinstance(texts, TextPreprocessing):
            data = texts_for(data, texts, apart=isinstance(found.task, Embed))
        fields: dict[str, Any] = {"task": None if is_plain else found.task.name, "signature": found.signature}
        if found.classes:
            data, fields["classes"] = align_classes(artifact, module, data, found.task, found.classes)
        if isinstance(found.task, Detect):
            data, classes = with_model_classes(data, found.task.classes or (), found.task.first)
            found = replace(found, task=replace(found.task, classes=classes))
            if use == "change" and not (data.test or data.main).has_targets:
                warn(f"{data.source} has no boxes to test on, so the original's stand in, and give `map_agreement`.")
        subject = cls(
            model=module,
            manifest=artifact.manifest.with_fields(**fields),
            given=artifact.model,
            trained=artifact.trained,
            random_weights=artifact.random_weights,
            data=data,
            device=device,
            bare=bare,
            modes=modes,
            task=found.task,
            class_count=found.classes,
            is_plain=is_plain,
        )
        return subject._with_pseudo_labels() if is_plain and not data.labelled and use == "change" else subject

    def _with_pseudo_labels(self) -> "Subject":
        data = self.data
        if data.test is None:
            warn(f"{data.source} has no labels, so accuracy here is agreement with the original. See `--test`.")
        main = replace(data.main, labels=predictions(self.model, self.feed(data.main)).clamp(min=0))
        return replace(self, data=replace(data, main=main), has_pseudo_labels=True)

    @property
    def has_boxes(self) -> bool:
        """Whether the model is an object detector, and the main part of the data has boxes."""
        return isinstance(self.task, Detect) and self.data.main.has_targets

    def has_classes(self, samples: Samples) -> bool:
        """Return whether these samples' labels are classes that the model scores."""
        is_pseudo = self.has_pseudo_labels and samples.store is self.data.main.store
        return self.class_count is not None and (is_pseudo or self.data.has_classes(samples))

    def labelled(self, samples: Samples) -> Samples:
        """Return the samples, labelled by a classifier's own predictions if they have no labels."""
        if self.class_count is None or self.has_classes(samples):
            return samples
        warn("The held-out data has no labels, so accuracy here is agreement with the original.")
        return replace(samples, labels=predictions(self.model, self.feed(samples)).clamp(min=0))

    def feed(self, samples: Samples) -> Feed:
        return Feed(samples, self.preprocessing, self.device, self.manifest.signature)

    def measure(
        self, model: nn.Module, samples: Samples, shipped: nn.Module | None = None, by_class: bool = True
    ) -> Measurement:
        """Measure a model, as `shipped` runs it if that is given. Unless `by_class`, labels are not classes."""
        preprocessing = self.preprocessing
        if isinstance(preprocessing, TablePreprocessing) and isinstance(samples.store, ColumnStore):
            warn_of_unseen(samples.store.select(samples.rows.numpy()).unseen_counts(preprocessing))
        if self.class_count is None or not by_class:
            return measure(model, self.feed(samples), None, shipped, self.task)
        known = self.class_names
        classes = self.data.classes or known
        count = int((samples.labels >= len(known)).sum())
        if count:
            warn(f"{count:,} test rows count as errors: the model has no class {listing(classes[len(known) :])}.")
        added = detector_figures(classes, self.manifest.detector)
        return measure(model, self.feed(samples), classes, shipped, added=added)

    @property
    def class_names(self) -> list[str]:
        """The names of the model's classes, or else their numbers."""
        return self.classes or list(map(str, range(self.class_count or 0)))

    def with_sizes_of(self, other: "Subject") -> "Subject":
        """Take over the input sizes at which the other's FLOPs and time are measured, if the two are called alike."""
        own, its = self.manifest.signature, other.manifest.signature
        same_inputs = own and its and list(own.tensors) == list(its.tensors)
        is_alike = same_inputs and self._takes_any_size and other._takes_any_size
        # A smaller vocabulary has fewer ids, which a signature's made-up inputs must keep to.
        is_alike = is_alike and self._token_count >= other._token_count
        return self.with_fields(signature=its) if is_alike else self

    def takes_inputs_like(self, other: "Subject") -> bool:
        # These differ between an artifact of an older format and its original, opened anew.
        apart = {"legacy_decoding", "processor", "max_length", "pad_id"}
        apart |= {"columns", "shape"} if self._takes_any_size else set()
        own, its = (each.preprocessing.model_dump(exclude=apart) for each in (self, other))
        return own == its and (self.classes, self.class_count) == (other.classes, other.class_count)

    @property
    def _token_count(self) -> int:
        return self.preprocessing.token_count if self.preprocessing.kind == "text" else 0

    @property
    def _takes_any_size(self) -> bool:
        """Whether inputs reach the model at the size that they have in the data."""
        return self.data.kind in ("tensors", "text") and not getattr(self.preprocessing, "resize", False)

    def deployed(self, model: nn.Module) -> Deployed:
        """Wrap a model for export. Only the subject's own keeps its int8 scales and its familiar values."""
        manifest = self.manifest
        if model is not self.model:
            manifest = manifest.with_fields(quantization=None, detector=None)
        return Deployed(model, manifest)

    @property
    def example(self) -> Any:
        return self.feed(self.data.main).example()

    @property
    def is_published(self) -> bool:
        """Whether the model, or its backbone, has published weights that a high learning rate would wreck."""
        return needs_gentle_training(self.model)

    @property
    def has_new_head(self) -> bool:
        random = self.random_weights
        return random is not None and random.is_still_random(self.given, "head")

    def is_untrained(self, feed: Feed) -> bool:
        """Return whether the weights are random. Where that is not known, accuracy near chance counts as such."""
        if self.trained or not self.has_classes(feed.samples):
            return False
        random = self.random_weights
        if random and random.is_still_random(self.given, "all"):
            return True
        sample = feed.over(feed.samples.balanced(128, seed=0))
        labels = sample.samples.labels
        chance = 1 / len(labels.unique())
        accuracy = float((predictions(self.model, sample) == labels).float().mean())
        untrained = accuracy <= chance + 4 * math.sqrt(chance * (1 - chance) / len(labels))
        if untrained and self.manifest.base.custom:
            note(f"The model scores {accuracy:.0%} on training samples, so it is taken to be untrained.")
        return untrained

    def warn_if_test_samples_may_be_known(self) -> None:
        """Warn if the weights were trained elsewhere, on what may be the labelled samples that are held out here."""
        manifest = self.manifest
        is_trained_here = any(step.get("steps") for step in manifest.provenance)
        is_trained_elsewhere = (self.trained or manifest.base.custom) and not is_trained_here
        has_labels = self.data.labelled or self.data.main.has_targets
        if is_trained_elsewhere and has_labels and not self.data.test:
            warn(
                f"The test samples come out of {self.data.source}. If the model was trained on them, the figures are "
                "too good. Name unseen data with `--test`."
            )

    def remembered_split(self, fingerprint: str) -> SplitRecord | None:
        return next((record for record in self.manifest.splits if record.fingerprint == fingerprint), None)

    @property
    def validates_on_training_rows(self) -> bool:
        """Whether the model was trained with separate validation or test data that this call lacks."""
        data, record = self.data, self.remembered_split(self.data.main.fingerprint())
        is_trained = record and self.manifest.provenance and not data.val
        return bool(record and is_trained and not (record.val and (record.test or data.test)))

    def _planned_split(self, seed: int, calibrates: bool) -> SplitRecord:
        """Return the model's own record for this data, or else a new one."""
        data, manifest, fingerprint = self.data, self.manifest, self.data.main.fingerprint()
        record = self.remembered_split(fingerprint)
        if record is None:
            record = SplitRecord.plan(data, fingerprint, seed, calibrates)
            if manifest.splits and record.test:
                warn("This is not the data that the model was trained on. Samples in both may be tested on.")
        elif manifest.provenance:
            return record
        elif calibrates and record.val == MOST_VAL_SAMPLES:
            # So far only its scaling has seen the data, so the validation split can still grow.
            record = record.model_copy(update={"val": round(VAL_SHARE * (len(data.main) - record.test))})
            record = record.with_copies_together(data)
        return record.without_copies_of_held_parts(data)

    def splits(self, seed: int, calibrates: bool = False, learns: bool = False) -> tuple[Splits, Manifest]:
        """Return the splits, and the manifest that a result of training on them starts from.

        `calibrates` says that the run sets a detector's rate, and `learns` that it trains on the labels.
        """
        manifest, own = self.manifest, self.manifest.detector
        record = self._planned_split(seed, calibrates or bool(own and own.has_rate))
        splits = split(self.data, record)
        splits = replace(splits, test=unseen_test(self.data, splits, record, learns))
        check_validation(self.data, splits, learns)
        records = {each.fingerprint: each for each in (*manifest.splits, record)}
        manifest = manifest.with_fields(splits=tuple(records.values()))
        if self.bare and manifest.base.custom and not manifest.edits:
            example = self.example
            base = library_of(self.model).recognise(self.model, manifest.base, example if self.is_plain else None)
            manifest = manifest.with_fields(base=base)
        for part in self.data.parts():
            if isinstance(part.store, FolderStore):
                part.store.require_readable()
        reading = self.data.reading
        classes = self.data.classes
        if reading and self.data.labelled and classes:
            known = len(manifest.classes or classes)
            if self.class_count and splits.train.labels.max() >= known:
                raise PrunelabError(
                    f"The model cannot learn from {self.data.source}: it has no class {listing(classes[known:])}. "
                    "Merge those labels into its classes with `--group`, or train a new model."
                )
            manifest = manifest.model_copy(update={"readings": manifest.readings | {reading.digest: reading.options}})
            warn_of_leaks(splits)
            warn_of_small_classes(splits, classes)
        return splits, manifest

    def test_samples(self) -> Samples:
        """Return the data's test part; else what the model's training held out; else all of the data."""
        data, records = self.data, self.manifest.splits
        record = self.remembered_split(data.main.fingerprint())
        if record and (self.manifest.provenance or not data.test):
            self.warn_if_test_samples_may_be_known()
            return unseen_test(data, split(data, record), record)
        if not data.test:
            everything = f"{data.source} has no test split, so all of it is used."
            if records and data.kind != "tensors":
                warn(f"{everything} If it shares samples with the model's training data, the figures are too good.")
            else:
                note(everything)
        return data.test or data.main
