"""Whether a model and its data fit each other, which is settled before any long work."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import torch
from torch import nn

from prunelab.artifact import Artifact
from prunelab.data import (
    ArrayPreprocessing,
    Data,
    Feed,
    Preprocessing,
)
from prunelab.data.image_files import FolderStore
from prunelab.data.samples import Store
from prunelab.data.tables.scaling import PacketPreprocessing, TablePreprocessing, kept_features
from prunelab.errors import PrunelabError, explained, listing
from prunelab.models.checkpoints import require_finite
from prunelab.structure.running import infer
from prunelab.structure.scores import OneScore, attach_class_scores, require_one_output

# Whether a command changes or exports the model, measures it, or only describes it.
Use: TypeAlias = Literal["change", "measure", "inspect"]


def prepare(artifact: Artifact, model: nn.Module, data: Data, device: torch.device, use: Use) -> int:
    """Check that the model classifies these inputs, and give its number of classes.

    `model` is a copy of the artifact's, on `device`. If it has one score, it has two from here on.
    """
    preprocessing = artifact.preprocessing
    require_kind(data.kind, data.source, preprocessing)
    if data.reading and isinstance(preprocessing, PacketPreprocessing | TablePreprocessing):
        _require_dropped(data.reading.options.drop, preprocessing)
    if data.kind == "images" and preprocessing.mean is None:
        raise PrunelabError("The model has no stored normalisation for images. Give --mean and --std.")
    require_finite(model)
    for part in data.parts():
        require_shape(part.store, data.source, preprocessing)
    inputs = Feed(data.main, preprocessing, device).example()
    remedy = "Use data that the model was made for; --input-shape resizes images."
    with explained(f"The model cannot run on the inputs of {data.source}, of shape {tuple(inputs.shape[1:])}", remedy):
        if use != "inspect":
            require_one_output(model, inputs, changes=use == "change")
        if one_score := attach_class_scores(model, inputs):
            _require_binary(data, one_score, artifact.classes)
        logits = infer(model, inputs)
    if logits.ndim != 2 or len(logits) != len(inputs) or logits.shape[1] < 2:
        raise PrunelabError(
            f"For {len(inputs)} inputs of shape {tuple(inputs.shape[1:])} the model returns shape "
            f"{tuple(logits.shape)}. A classifier returns one row for each input, with a score for each class."
        )
    require_class_list(artifact.classes, logits.shape[1])
    return logits.shape[1]


def require_class_list(classes: Sequence[str] | None, count: int) -> None:
    if classes is not None and not len(classes) == len(set(classes)) == count:
        raise PrunelabError(
            f"The artifact lists {len(set(classes))} different classes, and its model has {count}. In prunelab.json, "
            "`classes` can be renamed, but needs one name for each of the model's, in their order."
        )


def require_classes(data: Data, count: int, are_named: bool) -> None:
    """`count` is the model's number of classes. Against named ones, a table may have any."""
    if data.labelled and not (data.reading and are_named) and not _classes_fit(data, count):
        raise PrunelabError(
            f"The model has {count} classes, and {data.source} has {data.class_count}. "
            "Use data with the model's classes, or train a model on this data first."
        )


def require_several_classes(data: Data) -> None:
    if data.class_count < 2:
        hint = " Check --label and --group." if data.reading else ""
        name = (data.classes or ["0"])[0]
        raise PrunelabError(f"{data.source} has only one class, {name}. A classifier needs two or more.{hint}")


def _require_binary(data: Data, one_score: OneScore, classes: Sequence[str] | None) -> None:
    if data.labelled and not classes:
        require_several_classes(data)
    if not classes and (data.class_count > 2 if data.labelled else not one_score.is_probability):
        found = f"has {data.class_count}" if data.labelled else "has no labels to show that it is one"
        raise PrunelabError(
            f"The model returns one number for each input. That serves a classifier of two classes, and {data.source} "
            f"{found}."
        )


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
