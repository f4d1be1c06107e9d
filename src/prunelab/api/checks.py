"""Checks that a model and its data fit each other, which are made before any long work."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

from torch import nn

from prunelab.artifact import Model
from prunelab.data import ArrayPreprocessing, Data, Preprocessing
from prunelab.data.batch_stores import BatchStore
from prunelab.data.dataset import Store
from prunelab.data.image_files import FolderStore
from prunelab.data.tables.scaling import PacketPreprocessing, TablePreprocessing, kept_features
from prunelab.structure.modules.running import outputs_of
from prunelab.support.errors import PrunelabError, explained, listing

# Whether a command changes the model, exports it, measures it, or only describes it.
Use: TypeAlias = Literal["change", "export", "measure", "inspect"]


def require_fit(artifact: Model, data: Data, has_one_shape: bool) -> None:
    """Check that the artifact's preprocessing is for data of this kind, and with `has_one_shape` of this shape."""
    preprocessing = artifact.preprocessing
    require_kind(data.kind, data.source, preprocessing)
    if data.reading and isinstance(preprocessing, PacketPreprocessing | TablePreprocessing):
        _require_dropped(data.reading.options.drop, preprocessing)
        _require_not_left_out(artifact, data.reading.options.left_out, preprocessing)
    if data.kind == "images" and preprocessing.mean is None:
        raise PrunelabError("The model has no stored normalisation for images. Give `--mean` and `--std`.")
    for part in data.parts() if has_one_shape else ():
        require_shape(part.store, data.source, preprocessing)


def require_class_labels(data: Data, why: str) -> None:
    if not data.labelled or data.unlabelled_parts:
        cause = f"The {min(data.unlabelled_parts)} data has no classes." if data.labelled else data.no_classes
        raise PrunelabError(f"{cause} {why}")


def require_class_list(classes: Sequence[str] | None, count: int) -> None:
    if classes is not None and not len(classes) == len(set(classes)) == count:
        raise PrunelabError(
            f"The artifact lists {len(set(classes))} different classes, and its model has {count}. In prunelab.json, "
            "`classes` can be renamed, but needs one name for each of the model's, in their order."
        )


def require_classes(data: Data, count: int, are_named: bool) -> None:
    """Check that the data has the model's `count` classes. If those have names, a table may have any."""
    if data.labelled and not (data.reading and are_named) and not _classes_fit(data, count):
        raise PrunelabError(
            f"The model has {count} classes, and {data.source} has {data.class_count}. "
            "Use data with the model's classes, or train a model on this data first."
        )


def require_several_classes(data: Data) -> None:
    if data.class_count < 2:
        hint = " Check `--label` and `--group`." if data.reading else ""
        name = (data.classes or ["0"])[0]
        raise PrunelabError(f"{data.source} has only one class, {name}. A classifier needs two or more.{hint}")


def require_binary(data: Data, classes: Sequence[str] | None) -> None:
    if data.labelled and not classes:
        require_several_classes(data)
        if data.class_count > 2:
            raise PrunelabError(
                "The model returns one number for each input. That serves a classifier of two classes, and "
                f"{data.source} has {data.class_count}. For a regression, name the task match."
            )


def require_kind(kind: str, source: str, preprocessing: Preprocessing) -> None:
    nouns = {"packets": "packets", "table": "a general table", "text": "texts"}
    held, taken = (nouns.get(each, "images or arrays") for each in (kind, preprocessing.kind))
    if held != taken and kind != "tensors":
        hint = " Texts need a tokeniser: that of an hf: model, or preprocessing= in Python." if kind == "text" else ""
        raise PrunelabError(f"{source} holds {held}, and the model takes {taken}.{hint}")


def require_shape(store: Store, source: str, preprocessing: Preprocessing) -> None:
    if not isinstance(preprocessing, ArrayPreprocessing) or isinstance(store, FolderStore | BatchStore):
        return
    expected = preprocessing.shape
    if expected and (shape := store.shape()) != expected:
        is_resizable = preprocessing.resize and len(shape) == 3 and shape[0] == expected[0]
        if not is_resizable:
            raise PrunelabError(
                f"{source} has inputs of shape {shape}, and the model takes {expected}. Use data of that shape."
            )


def _require_dropped(drop: tuple[str, ...], preprocessing: PacketPreprocessing | TablePreprocessing) -> None:
    if isinstance(preprocessing, PacketPreprocessing):
        read = [name for name in drop if len(kept_features((*preprocessing.drop, name))) < len(preprocessing.mean)]
    else:
        read = [column.name for column in preprocessing.columns if column.name in drop]
    if read:
        raise PrunelabError(f"The model reads {listing(read)}, so `--drop` cannot leave that out. Train a new model.")


def _require_not_left_out(
    artifact: Model, left_out: Mapping[str, str], preprocessing: PacketPreprocessing | TablePreprocessing
) -> None:
    """Refuse a model from elsewhere that was made for columns which are left out by default."""
    if not left_out or artifact.manifest.provenance:
        return
    remedy = f"If it was trained with {listing(left_out)}, add `--use {','.join(left_out)}`."
    if isinstance(preprocessing, TablePreprocessing) and any(each.name in left_out for each in preprocessing.columns):
        raise PrunelabError(f"The model reads a column that is left out by default. {remedy}")
    first = next((layer for layer in artifact.model.modules() if isinstance(layer, nn.Linear)), None)
    (width,) = preprocessing.shape
    if first is not None and first.in_features > width:
        # The first layer to be defined need not be the first to run.
        with explained(f"The model cannot take the data's {width:,} features", remedy):
            outputs_of(artifact.model, first.weight.new_zeros(2, width))


def _classes_fit(data: Data, outputs: int) -> bool:
    if data.class_count >= outputs or data.classes is not None:
        return data.class_count == outputs
    # Numbered labels in a file may lack the last classes by chance, which has probability (found / outputs)^samples.
    samples = sum(map(len, data.parts()))
    return data.kind in ("tensors", "text") or samples * math.log(data.class_count / outputs) > math.log(1e-3)
