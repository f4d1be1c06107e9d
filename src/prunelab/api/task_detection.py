"""The first call of a model on its data, which shows how it is called and what its task is."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from prunelab.artifact import Manifest
from prunelab.data import Batch, Data, Feed
from prunelab.data.batch import FORMS, Inputs, called, describe, first_tensor
from prunelab.data.batch_stores import BatchStore
from prunelab.data.boxes import BoxStore
from prunelab.data.signature import Signature
from prunelab.data.texts import TextStore
from prunelab.libraries.registry import library_of, library_of_spec, usual_task
from prunelab.structure.modules.outputs import Outputs, map_outputs, named_outputs
from prunelab.structure.modules.running import WEIGHT_LAYERS, evaluating, outputs_of, record_calls
from prunelab.structure.modules.scores import OneScore, attach_class_scores
from prunelab.structure.modules.unfiltered import Unfiltered
from prunelab.support.console import note
from prunelab.support.errors import PrunelabError, explained, listing
from prunelab.tasks import Classify, Detect, Match, Task
from prunelab.tasks.classify import labelled_axis
from prunelab.tasks.registry import TASKS
from prunelab.tasks.variation import FEWEST_INPUTS, MOST_VALUES

# So many inputs show the inputs' sizes and ranges, and how the outputs vary.
SAMPLES = 32
MOST_PARAMETERS_SHOWN = 8


@dataclass(frozen=True)
class ModelInterface:
    """How a model is called, and what its outputs mean."""

    task: Task
    # Whether the model takes one tensor, and its class scores are all that count.
    is_plain: bool
    # None where `simplest_signature` says all.
    signature: Signature | None
    # The number of classes, if the model scores each input.
    classes: int | None
    # The outputs that the task does not count.
    ignored: list[str]


def detect_interface(
    model: nn.Module, manifest: Manifest, data: Data, feed: Feed, asked: Task | None, changes: bool, keeps_names: bool
) -> ModelInterface:
    """Run the model on a few inputs to find its task and signature. A classifier with one score is given two.

    `changes` says that the model will be pruned, trained or exported, so that all its outputs matter. `keeps_names`
    says that even a classifier's exports name their input and output as the model does.
    """
    require_one_pass(model)
    is_tensor = not isinstance(feed.samples.store, BatchStore)
    for name, part in ((data.source, data.main), ("the validation data", data.val), ("the test data", data.test)):
        if part is not None and isinstance(part.store, BatchStore):
            _check_first_batch(model, feed.over(part), name)
    example: Inputs
    if is_tensor:
        example = feed.example()
    else:
        sample = _sample_batch(feed)
        example = sample[torch.arange(2) % len(sample)]
    outputs = _checked_outputs(model, example, data.source)
    task = asked or _default_task(model, manifest, data, feed, example, outputs, changes)
    task = _fitted_to(task, model, example, outputs)
    if isinstance(task, Classify) and len(outputs) == 1 and attach_class_scores(model, example):
        outputs = outputs_of(model, example)
    is_plain = isinstance(task, Classify) and is_tensor and outputs[task.counted(outputs)[0]].ndim <= 2
    is_plain = is_plain and (len(outputs) == 1 or not (changes or manifest.signature))
    signature = None
    if keeps_names or manifest.signature or not is_plain:
        if is_tensor:
            sample = _sample_batch(feed)
        signature = _signature(model, manifest, sample)
        if is_plain:
            # It has the one size of its preprocessing, which may be new.
            signature = signature.with_shape(tuple(first_tensor(example).shape[1:]))
        if not isinstance(task, Classify):
            example, outputs = _sample_outputs(model, sample, outputs)
    batch = Batch.of(example)
    with explained(f"The task {task.name} fails on this model's outputs ({listing(outputs)})"):
        task = task.prepared(outputs, batch)
        counted = task.counted(outputs)
        if not counted:
            raise PrunelabError(f"The task {task.name} finds nothing to keep among the outputs {listing(outputs)}.")
        task.divergence(outputs, outputs, batch).item()
    for name, part in (("the validation data", data.val), ("the test data", data.test)):
        # A plain classifier's shapes are checked against its preprocessing.
        if part is not None and not is_plain and not isinstance(part.store, BatchStore):
            _check_first_batch(model, feed.over(part), name)
    scores = task.scores(outputs, batch)
    classes = scores.shape[1] if scores is not None and scores.ndim == 2 else None
    return ModelInterface(task, is_plain, signature, classes, [name for name in outputs if name not in counted])


def _sample_outputs(model: nn.Module, sample: Batch, of_two: Outputs) -> tuple[Batch, dict[str, Tensor]]:
    """Return as much of the sample as memory allows, and its outputs. `of_two` are those for two inputs."""
    values = max(each.numel() for each in [*of_two.values(), *sample[:2].tensors]) // 2
    sample = sample[: max(MOST_VALUES // max(values, 1), FEWEST_INPUTS)]
    return sample, outputs_of(model, sample)


def _first_batch(feed: Feed) -> Batch:
    with torch.random.fork_rng([]):
        return Batch.of(feed.take(max(feed.parts(2), key=len)[:2])[0])


def _check_first_batch(model: nn.Module, feed: Feed, source: str) -> None:
    """Check that the model runs on a batch, and that its labels are not a padding mask."""
    batch = _first_batch(feed)
    ids = batch.tensors[0]
    labels = batch.labels
    if len(batch.tensors) == 1 and not ids.is_floating_point() and isinstance(labels, Tensor):
        mask = Batch((ids, labels)).mask
        if mask is not None and len(ids[~mask].unique()) == 1:
            raise PrunelabError(
                f"In {source}, what stands in the place of the labels is a padding mask. Give a batch as "
                "((ids, mask), labels), or as a mapping with input_ids, attention_mask and labels."
            )
    _checked_outputs(model, batch, source)


def require_one_pass(model: nn.Module) -> None:
    """Refuse a model that generates, and a detector of two stages in torchvision's style, which filters its boxes."""
    if library_of(model).generates(model):
        raise PrunelabError(
            f"{type(model).__name__} generates text, and this is for models that give their outputs in one pass. "
            "With the task generate, it can be inspected, pruned, evaluated and exported."
        )
    if hasattr(type(model), "eager_outputs") and not isinstance(model, Unfiltered):
        raise _box_filtering_error(model)


def _checked_outputs(model: nn.Module, inputs: Inputs, source: str) -> dict[str, Tensor]:
    """Return the model's outputs, or raise an error that shows both its signature and the batch."""
    library = library_of(model)
    batch = Batch.of(inputs)
    parameters = list(inspect.signature(model.forward).parameters.values())
    shown = [str(each.replace(annotation=each.empty)) for each in parameters]
    both = f"Its forward takes ({listing(shown, MOST_PARAMETERS_SHOWN)}), and a batch gives ({describe(batch)})."
    with explained(f"The batches of {source} do not fit the model", f"{both} {FORMS}"):
        inspect.Signature(parameters).bind(*batch.args, **batch.kwargs)
        ignored = library.ignored_inputs(model, batch)
        if ignored:
            raise TypeError(f"it would ignore {listing(ignored)}")
    shape = tuple(batch.tensors[0].shape[1:])
    remedy = "Use data that the model was made for; `--input-shape` resizes images."
    with (
        explained(f"The model cannot run on the inputs of {source}, of shape {shape}", f"{both} {remedy}"),
        evaluating(model),
    ):
        output = called(model, inputs.clone())
    outputs = _tensor_outputs(model, output)
    if library.returns_loss(model, outputs):
        raise PrunelabError(f"The batches of {source} make the model return its loss. Leave out their targets. {both}")
    return outputs


def _tensor_outputs(model: nn.Module, output: Any) -> dict[str, Tensor]:
    """Return the output's tensors by name. Refuse a key-value cache, filtered boxes and other objects."""
    leaves = pytree.tree_leaves(map_outputs(output, lambda _, tensor: tensor))
    outputs = named_outputs(output)
    others = [leaf for leaf in leaves if not isinstance(leaf, Tensor | int | float | str | None)]
    if any("Cache" in type(each).__name__ for each in others) or any("past_key_values" in name for name in outputs):
        raise PrunelabError(
            "The model returns a key-value cache, and prunelab does not prune generation. Switch it off."
        )
    if isinstance(output, list) and output and all(isinstance(each, Mapping) and "boxes" in each for each in output):
        raise _box_filtering_error(model)
    # Beside a classifier's scores, anything may stand.
    is_classifier = "logits" in outputs or [each.ndim for each in outputs.values()] == [2]
    if (others and not is_classifier) or not outputs:
        raise PrunelabError(
            f"The model returned a {type(others[0] if others else output).__name__}. prunelab takes tensors, alone or "
            "in tuples, lists and dicts."
        )
    return outputs


def _box_filtering_error(model: nn.Module) -> PrunelabError:
    parts = [name for name, child in model.named_children() if list(child.parameters())]
    choice = f"its submodule `{parts[0]}`" if parts else "the part before that"
    return PrunelabError(
        f"{type(model).__name__} filters its own boxes, and prunelab needs raw outputs. Pass {choice}."
    )


def _sample_batch(feed: Feed) -> Batch:
    length = None
    if isinstance(feed.samples.store, TextStore):
        (length,) = feed.preprocessing.shape or ()
    with torch.random.fork_rng([]):
        few = feed.over(feed.samples.limited(SAMPLES, seed=0)).at_one_size(length)
        return Batch.of(few.take(torch.arange(max(len(few), 2)) % len(few))[0])


def names_classes(manifest: Manifest) -> bool:
    """Tell whether a manifest is a classifier's. A trained or pruned classifier of one tensor stores no task."""
    return bool(manifest.classes or manifest.provenance) or library_of_spec(manifest.base).only_classifiers


def _default_task(
    model: nn.Module, manifest: Manifest, data: Data, feed: Feed, example: Inputs, outputs: Outputs, changes: bool
) -> Task:
    if manifest.task:
        usual = usual_task(model, outputs)
        # A task of the user's own is code, which an artifact does not hold.
        return usual if usual.name == manifest.task else TASKS.get(manifest.task, Match())
    library = library_of(model)
    has_classes = any(map(data.has_classes, data.parts()))
    if len(outputs) == 1 and OneScore.of(model, example):
        is_binary = has_classes or manifest.classes or manifest.provenance
        # A head of one score that its library sets up for regression is one, unless its labels say otherwise.
        return Classify() if is_binary and (library.has_softmax(model) or data.class_count == 2) else Match()
    if library.task(model) is None:
        if any(isinstance(part.store, BoxStore) and part.has_targets for part in data.parts()):
            return Detect()
        if not changes and "logits" in outputs and outputs["logits"].ndim == 2:
            return Classify()
        by_labels = _task_by_labels(model, feed) if len(outputs) == 1 else None
        if by_labels:
            return by_labels
    task = usual_task(model, outputs, has_classes or names_classes(manifest))
    if changes and task.name != usual_task(model, outputs, classifies=True).name:
        note("Nothing says that the outputs are class scores, so their values are kept. See `--task classify`.")
    return task


def _task_by_labels(model: nn.Module, feed: Feed) -> Task | None:
    """Return the task of a model with one output, if labels that come within its batches show it."""
    store = feed.samples.store
    if not isinstance(store, BatchStore) or not store.has_labels:
        return None
    batch = _first_batch(feed)
    outputs = outputs_of(model, batch)
    (output,) = outputs.values()
    if Match().counted(outputs) and Match().with_targets(outputs, batch):
        return Match()
    axis = labelled_axis(output, batch.labels) if isinstance(batch.labels, Tensor) else None
    if axis is not None:
        return Classify(axis=axis)
    # One label for each input is meant as a class. If it is none, the classifier's checks say why.
    return usual_task(model, outputs, classifies=True)


def _fitted_to(task: Task, model: nn.Module, inputs: Inputs, outputs: Outputs) -> Task:
    """Return the task with what the model says about its outputs, and they themselves do not."""
    stated = library_of(model).task(model)
    if isinstance(task, Detect) and isinstance(stated, Detect):
        return stated
    if isinstance(task, Match) and not library_of(model).has_softmax(model):
        return replace(task, classifies=False)
    if isinstance(task, Classify) and not task.axis:
        scores = outputs[task.counted(outputs)[0]]
        if scores.ndim > 2:
            return replace(task, axis=_class_axis(model, inputs, scores))
    return task


def _class_axis(model: nn.Module, inputs: Inputs, scores: Tensor) -> int | None:
    """Return the axis of the scores that has as many entries as the model's last layer has outputs."""
    layers = [call.module for call in record_calls(model, inputs) if isinstance(call.module, WEIGHT_LAYERS)]
    if not layers:
        return None
    last = layers[-1]
    classes = getattr(last, "out_channels", len(last.weight))
    # The layer's own axis, or the other if the model then transposes.
    axes = (-1, 1) if scores.ndim == 3 and isinstance(last, nn.Linear) else (1, -1)
    return next((axis for axis in axes if scores.shape[axis] == classes), None)


def _signature(model: nn.Module, manifest: Manifest, sample: Batch) -> Signature:
    """Return the sample's signature. A model that has been measured keeps its own, so that its figures compare."""
    new = Signature.of(model, sample)
    old = manifest.signature
    return old if old and manifest.provenance and list(old.tensors) == list(new.tensors) else new
