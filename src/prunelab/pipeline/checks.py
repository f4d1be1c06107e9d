"""Whether a model and its data fit each other, which is settled before any long work."""

import math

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
from prunelab.structure.running import infer


def require_fit(artifact: Artifact, model: nn.Module, data: Data, device: torch.device) -> None:
    """`model` is the artifact's, on `device`."""
    preprocessing = artifact.preprocessing
    require_kind(data.kind, data.source, preprocessing)
    if data.reading and isinstance(preprocessing, PacketPreprocessing | TablePreprocessing):
        _require_dropped(data.reading.options.drop, preprocessing)
    if data.kind == "images" and preprocessing.mean is None:
        raise PrunelabError("The model has no stored normalisation for images. Give --mean and --std.")
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise PrunelabError(f"The model's weight {name} holds NaN or infinite values. Use other weights.")
    for part in data.parts():
        require_shape(part.store, data.source, preprocessing)
    inputs = Feed(data.main, preprocessing, device).example()
    remedy = "Use data that the model was made for; --input-shape resizes images."
    with explained(f"The model cannot run on the inputs of {data.source}, of shape {tuple(inputs.shape[1:])}", remedy):
        logits = infer(model, inputs)
    if logits.ndim != 2 or len(logits) != len(inputs) or logits.shape[1] < 2:
        raise PrunelabError(
            f"For {len(inputs)} inputs of shape {tuple(inputs.shape[1:])} the model returns shape "
            f"{tuple(logits.shape)}. A classifier returns one row for each input, with a score for each class."
        )
    known = artifact.classes
    if data.labelled and not (
        len(known) == logits.shape[1] if data.reading and known else _classes_fit(data, logits.shape[1])
    ):
        raise PrunelabError(
            f"The model has {logits.shape[1]} classes, and {data.source} has {data.class_count}. "
            "Use data with the model's classes, or train a model on this data first."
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
