"""Opening a model by its name, as an Artifact whose preprocessing is settled."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import nn

from prunelab.api.checks import require_several_classes
from prunelab.api.preprocessing import fit_preprocessing
from prunelab.api.seeding import seeded
from prunelab.artifact import Artifact, Manifest, is_artifact, load
from prunelab.artifact.artifact import RETURNED, RandomWeights
from prunelab.data import ArrayPreprocessing, Data, DataLike, Preprocessing, TableOptions, as_data
from prunelab.data.batch_stores import one_size
from prunelab.data.image_files import FolderStore
from prunelab.data.image_processors import PROBE_SIDE
from prunelab.data.signature import Signature
from prunelab.data.tables.scaling import TablePreprocessing
from prunelab.data.tokenising import TextPreprocessing
from prunelab.libraries.checkpoints import read_checkpoint
from prunelab.libraries.library import Library, OpenedModel, Opening
from prunelab.libraries.registry import find_library, library_named, library_of, names_generator, opener_of
from prunelab.support.console import note, quietly
from prunelab.support.errors import PrunelabError, validated
from prunelab.tasks import Generate, Task
from prunelab.tasks.registry import find_task

Given = TypeVar("Given")


def load_model(
    name: str | PathLike[str],
    data: DataLike | None = None,
    *,
    weights: str | PathLike[str] | None = None,
    base: nn.Module | str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    input_shape: Sequence[int] | None = None,
    normalise: bool = True,
    pretrained: bool = True,
    new_head: bool = False,
    task: str | Task | None = None,
    seed: int = 0,
) -> Artifact:
    """Open an artifact folder, a built-in, `timm:NAME`, `torchvision:NAME`, `hf:NAME` or `file.py:factory`.

    `ultralytics:FILE.pt` opens a YOLO, and runs the code in that file.

    Args:
        name: The folder, or the model's name.
        data: Sizes a model that has no weights, and gives it its normalisation.
        weights: A safetensors file or a PyTorch checkpoint.
        base: For an artifact of your own class, an unpruned instance or "file.py:factory".
        mean: Each channel's mean, for pixels in 0..1.
        std: Each channel's standard deviation. Give it together with `mean`.
        input_shape: (channels, height, width), or the last one or two of those. For texts, the number of tokens at
            which FLOPs and time are measured.
        normalise: If False, inputs keep their raw values, which for pixels are 0 to 255.
        pretrained: Download the published weights if `weights` is not given. False says that a factory's are random.
        new_head: Give published weights a fresh classifier if the data has other classes.
        task: With "embed", a Hugging Face model is opened without its head.
        seed: Seeds random weights, and the split that the normalisation is fitted on.

    Returns:
        The model in eval mode, with its preprocessing. Pass all of it on: `model` alone does not say what is random.

    Examples:
        >>> load_model("mlp:32", "digits").preprocessing.shape
        (1, 8, 8)
    """
    if (mean is None) != (std is None):
        raise PrunelabError("Give both `--mean` and `--std`, or neither.")
    if not normalise and mean is not None:
        raise PrunelabError("`--no-normalise` contradicts `--mean` and `--std`. Give one or the other.")
    mean_std: dict[str, Any] = {} if mean is None else {"mean": mean, "std": std}

    name = str(name)
    folder = Path(name).expanduser()
    if is_artifact(folder) or (folder.is_dir() and library_named(name) is None):
        if weights is not None or input_shape is not None:
            raise PrunelabError(f"{name} is an artifact, with its own weights and input shape. Leave those out.")
        return _open_artifact(name, base, mean_std, normalise)

    library = find_library(name)
    dataset = None
    # The data says nothing about how to open a model that generates.
    if data is not None and not (names_generator(name) and isinstance(find_task(task), Generate | None)):
        dataset = as_data(data, options=TableOptions(seed=seed), text_columns=() if library.reads_texts else None)
    checkpoint = None if weights is None else read_checkpoint(Path(weights).expanduser())
    may_have_own_weights = checkpoint is not None or library.runs_code
    may_have_weights = may_have_own_weights or (pretrained and library.has_published_weights)

    # What the data says about the model's sizes.
    classes = None
    if dataset and dataset.labelled:
        if new_head or not may_have_weights:
            require_several_classes(dataset)
        classes = dataset.class_count
    data_shape = dataset.main.store.shape() if dataset else None
    table_scaling = None
    if dataset and dataset.reading:
        if mean_std or input_shape:
            raise PrunelabError("`--mean`, `--std` and `--input-shape` are for images. A table's scaling is fitted.")
        # Weights that come without an artifact were trained on plain standard scores.
        table_scaling = fit_preprocessing(dataset, seed, tails=not may_have_own_weights)
        data_shape = table_scaling["preprocessing"].shape
    has_image_files = dataset is not None and isinstance(dataset.main.store, FolderStore)
    if data_shape and has_image_files and library.reads_colour:
        data_shape = (3, *data_shape[1:])
    asked_shape = _full_shape(input_shape, data_shape) if input_shape else None

    opening = Opening(checkpoint, asked_shape or data_shape, classes, pretrained, new_head, find_task(task))
    with seeded(seed):
        opened = opener_of(name).open(name, opening)
    if opened.tokeniser:
        manifest = _text_manifest(opened, opened.tokeniser, input_shape, bool(mean_std))
        return _as_artifact(name, opened, manifest, classes)

    # The scaling comes from the options, or else from the weights, or else from the training split.
    fields = _scaling_fields(opened, mean_std, normalise)
    if input_shape and has_image_files:
        # Files are decoded to as many channels as the weights take.
        asked_shape = _full_shape(input_shape, fields.get("shape", data_shape))
    if asked_shape:
        fields |= {"shape": asked_shape, "resize": len(asked_shape) == 3}
    elif dataset and dataset.kind == "tensors":
        fields = mean_std | {"shape": data_shape}
    elif dataset and not _has_own_size(fields, dataset):
        fields["shape"] = data_shape
    settled = table_scaling or {"preprocessing": _array_preprocessing(fields, name)}
    if dataset and dataset.kind in ("images", "arrays") and "processor" in fields:
        # A processor that cannot prepare images is refused now, before any work.
        settled["preprocessing"].processed(Image.new("RGB", (PROBE_SIDE, PROBE_SIDE)))
    if dataset and "mean" not in fields and _needs_scaling(dataset, library):
        if normalise and library.is_trained(name, opened, opening, seed):
            raise _unknown_scaling(name, dataset, library)
        settled = fit_preprocessing(dataset, seed, settled["preprocessing"])
    is_scaled = dataset.kind != "tensors" if dataset else "mean" in fields
    if is_scaled and not normalise:
        settled["preprocessing"] = _without_normalisation(settled["preprocessing"], dataset)

    manifest = Manifest(base=opened.spec, classes=opened.classes, **settled)
    if dataset and (mean_std or not normalise):
        _announce(manifest.preprocessing, "the options")
    elif dataset:
        _announce(manifest.preprocessing, "the training split" if manifest.splits else "the weights")
    return _as_artifact(name, opened, manifest, classes)


def load_for(name: str | PathLike[str], data: Data, preprocessing: Any, **options: Any) -> Artifact:
    """Open a model for a command that may bring its own `preprocessing`. The weights then need not know a scaling."""
    if preprocessing is None or data.kind not in ("images", "arrays"):
        return load_model(name, data, **options)
    # The caller replaces this scaling, so it is not announced.
    with quietly():
        return load_model(name, data, mean=[0.0], std=[1.0], **options)


def taken_apart(model: Given, data: Data | None = None) -> Given | Artifact:
    """Return an object that knows its own inputs, such as a `SentenceTransformer` or a `YOLO`, as an artifact."""
    if not (isinstance(model, nn.Module) and library_of(model).takes_apart(model)):
        return model
    if model in RETURNED:
        return Artifact(model, RETURNED[model].with_fields(quantization=None))
    shape = data.main.store.shape() if data and data.kind == "tensors" else None
    opened = library_of(model).open_object(model, shape)
    if opened.tokeniser:
        return Artifact(opened.model, _text_manifest(opened, opened.tokeniser, None, has_mean=False))
    preprocessing = _array_preprocessing(opened.preprocessing, opened.spec.name)
    return Artifact(opened.model, Manifest(base=opened.spec, classes=opened.classes, preprocessing=preprocessing))


def _open_artifact(name: str, base: nn.Module | str | None, mean_std: dict[str, Any], normalise: bool) -> Artifact:
    artifact = load(name, base)
    own = artifact.preprocessing
    if not normalise and any(own.mean or ()):
        raise PrunelabError(f"{name} was trained on normalised inputs. Leave out `--no-normalise`.")
    if own.kind == "text" and not mean_std:
        return artifact
    preprocessing: Any = validated(type(own), own.model_dump() | mean_std, "normalisation")
    _announce(preprocessing, "the options" if mean_std else "the artifact")
    return artifact.with_fields(preprocessing=preprocessing)


def _full_shape(given: Sequence[int], data_shape: tuple[int, ...] | None) -> tuple[int, ...]:
    """Complete an image's (side,) or (height, width) to (channels, height, width)."""
    if len(given) >= 3 or (data_shape and len(data_shape) != 3):
        return tuple(given)
    return (data_shape[0] if data_shape else 3, given[0], given[-1])


def _text_manifest(
    opened: OpenedModel, texts: TextPreprocessing, shape: Sequence[int] | None, has_mean: bool
) -> Manifest:
    if has_mean or (shape and not (len(shape) == 1 and 2 <= shape[0] <= texts.max_length)):
        raise PrunelabError(
            f"A model of texts takes no `--mean` or `--std`. Its `--input-shape` is 2 to {texts.max_length} tokens."
        )
    texts = texts.model_copy(update={"shape": tuple(shape or texts.shape)})
    if library_of(opened.model).generates(opened.model):
        return Manifest(base=opened.spec, preprocessing=texts, task=Generate.name)
    signature = Signature.of(opened.model, one_size([texts.encoded(["A text"] * 2)], texts.shape[0]))
    return Manifest(base=opened.spec, preprocessing=texts, classes=opened.classes, signature=signature)


def _scaling_fields(opened: OpenedModel, mean_std: dict[str, Any], normalise: bool) -> dict[str, Any]:
    """Return the fields of ArrayPreprocessing that the library and the weights give, with the options on top."""
    fields = opened.preprocessing | mean_std
    if "mean" not in opened.preprocessing and (mean_std or not normalise):
        # The options stand in for an image processor that would be refused.
        fields.pop("processor", None)
    return fields


def _has_own_size(fields: dict[str, Any], data: Data) -> bool:
    """Return whether the inputs are brought to the model's size, as image files always are."""
    is_resized = isinstance(data.main.store, FolderStore) or bool(fields.get("resize"))
    return is_resized and "shape" in fields


def _array_preprocessing(fields: dict[str, Any], name: str) -> ArrayPreprocessing:
    shape = fields.get("shape")
    mean = fields.get("mean")
    if shape and mean and len(mean) not in (1, shape[0]):
        raise PrunelabError(
            f"The normalisation of {name} is for {len(mean)} channels, and the data has inputs of shape "
            f"{tuple(shape)}. Use data that the model was trained for, or set `--mean` and `--std`."
        )
    return validated(ArrayPreprocessing, fields, "preprocessing")


def _needs_scaling(data: Data, library: Library) -> bool:
    return data.kind == "images" or (data.kind == "arrays" and not library.reads_raw_arrays)


def _unknown_scaling(name: str, data: Data, library: Library) -> PrunelabError:
    if data.kind == "images":
        choices = (
            "Give the `--mean` and `--std` that it was trained with, for pixels in 0..1. For plain pixels in 0..1, "
            "those are 0 and 1. `--no-normalise` gives it raw values, which for 8-bit pixels are 0 to 255."
        )
    else:
        choices = "Give the `--mean` and `--std` that it was trained with, or `--no-normalise` for the raw values."
    random = " If its weights are random, say so with `--no-pretrained`." if library.runs_code else ""
    return PrunelabError(f"The weights of {name} do not say how {data.source} should be scaled. {choices}{random}")


def _without_normalisation(preprocessing: Preprocessing, data: Data | None) -> Preprocessing:
    """Return a preprocessing that leaves values as they are stored. For 8-bit pixels it undoes the scaling to 0..1."""
    if data is None or isinstance(data.main.store, FolderStore):
        pixels = True
    else:
        pixels = data.main.store.read(data.main.rows[:1], preprocessing).dtype == torch.uint8
    count = len(preprocessing.mean or ())
    raw = {"mean": (0.0,) * count, "std": (1 / 255 if pixels else 1.0,) * count}
    fields: dict[str, Any] = preprocessing.model_dump() | raw
    if isinstance(preprocessing, TablePreprocessing):
        fields["columns"] = [column | {"knee": None} for column in fields["columns"]]
    return type(preprocessing).model_validate(fields)


def _as_artifact(name: str, opened: OpenedModel, manifest: Manifest, classes: int | None) -> Artifact:
    random_weights = None
    if opened.has_new_head:
        random_weights = RandomWeights.of(opened.model, "head")
        note(f"{name} lacks these classes, so its head is replaced by one for these {classes or 'classes'}.")
    elif not opened.trained and not opened.spec.custom:
        random_weights = RandomWeights.of(opened.model, "all")
    return Artifact(opened.model.eval(), manifest, opened.trained, random_weights)


def _announce(preprocessing: Preprocessing, source: str) -> None:
    note(f"Normalisation: {preprocessing.describe()} (from {source})")
