"""MODEL, as the command line names it, to an Artifact with its preprocessing settled."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunelab.artifact import Artifact, Manifest, is_artifact, load
from prunelab.artifact.artifact import RandomWeights
from prunelab.console import note
from prunelab.data import (
    ArrayPreprocessing,
    Data,
    DataLike,
    Feed,
    Preprocessing,
    SplitRecord,
    TableOptions,
    as_data,
    split,
)
from prunelab.data.image_files import FolderStore
from prunelab.data.one_size import one_size
from prunelab.data.signature import Signature
from prunelab.data.tables.fitting import fit_rows
from prunelab.data.tables.scaling import TablePreprocessing
from prunelab.data.tokenising import TextPreprocessing
from prunelab.errors import PrunelabError, validated
from prunelab.models import OpenedModel, open_model, read_checkpoint
from prunelab.models.catalogue import has_published_weights, is_factory, is_registered
from prunelab.models.huggingface import PREFIX
from prunelab.pipeline.checks import require_several_classes
from prunelab.pipeline.runtime import runtime
from prunelab.tasks import Embed, Task
from prunelab.tasks.registry import find_task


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

    `data` sizes a model that has no weights, and gives the normalisation if nothing else does.
    `input_shape` is (channels, height, width), or the last one or two of those. Without `normalise`, inputs keep their
    raw values. With `new_head`, published weights get a fresh classifier if the data has other classes.
    For texts, `input_shape` is the number of tokens at which FLOPs and time are measured. With the `task` embed, a
    Hugging Face model is opened without its head.

    >>> load_model("mlp:32", "digits").preprocessing.shape
    (1, 8, 8)
    """
    if (mean is None) != (std is None):
        raise PrunelabError("Give both `--mean` and `--std`, or neither.")
    if not normalise and mean is not None:
        raise PrunelabError("`--no-normalise` contradicts `--mean` and `--std`. Give one or the other.")
    given: dict[str, Any] = {} if mean is None else {"mean": mean, "std": std}
    folder = Path(name).expanduser()
    if is_artifact(folder) or (folder.is_dir() and not is_registered(str(name))):
        if weights is not None or input_shape is not None:
            raise PrunelabError(f"{name} is an artifact, with its own weights and input shape. Leave those out.")
        artifact = load(folder, base)
        if not normalise and any(artifact.preprocessing.mean or ()):
            raise PrunelabError(f"{name} was trained on normalised inputs. Leave out `--no-normalise`.")
        if artifact.preprocessing.kind == "text" and not given:
            return artifact
        stored_kind = type(artifact.preprocessing)
        preprocessing: Any = validated(stored_kind, artifact.preprocessing.model_dump() | given, "normalisation")
        _announce(preprocessing, "the options" if given else "the artifact")
        return replace(artifact, manifest=artifact.manifest.model_copy(update={"preprocessing": preprocessing}))

    is_hub = str(name).startswith(PREFIX)
    dataset = (
        None if data is None else as_data(data, options=TableOptions(seed=seed), text_columns=() if is_hub else None)
    )
    checkpoint = None if weights is None else read_checkpoint(Path(weights).expanduser())
    sized_by_data = new_head or not (
        checkpoint or (pretrained and has_published_weights(str(name))) or is_factory(str(name))
    )
    if dataset and dataset.labelled and sized_by_data:
        require_several_classes(dataset)
    stored = dataset.main.store.shape() if dataset else None
    rows = None
    if dataset and dataset.reading:
        if given or input_shape:
            raise PrunelabError("`--mean`, `--std` and `--input-shape` are for images. A table's scaling is fitted.")
        # Weights that come without an artifact were trained on plain standard scores.
        rows = fit_preprocessing(dataset, seed, tails=not (checkpoint or is_factory(str(name))))
        stored = rows["preprocessing"].shape
    asked = _full_shape(input_shape, stored) if input_shape else None
    from_files = dataset is not None and isinstance(dataset.main.store, FolderStore)
    if from_files and stored and str(name).startswith(("timm:", PREFIX)):
        # Its normalisation is for colour, as which grey files can be decoded too.
        stored = (3, *stored[1:])
    classes = dataset.class_count if dataset and dataset.labelled else None
    with runtime(seed):
        opened = open_model(
            str(name),
            checkpoint,
            shape=asked or stored,
            classes=classes,
            pretrained=pretrained,
            new_head=new_head,
            headless=isinstance(find_task(task), Embed),
        )
    if opened.tokeniser:
        return _with_tokeniser(opened, opened.tokeniser, input_shape, bool(given))
    fields = opened.preprocessing | given
    if asked:
        fields |= {"shape": asked, "resize": len(asked) == 3}
    elif dataset and dataset.kind == "tensors":
        fields = given | {"shape": stored}
    elif dataset and not ((from_files or fields.get("resize")) and "shape" in fields):
        fields["shape"] = stored
    settled = rows or {"preprocessing": _checked(fields, str(name))}
    # A Hugging Face model of anything but images takes its inputs as they are.
    if (
        dataset
        and not rows
        and dataset.kind not in ("tensors", "text")
        and "mean" not in fields
        and (from_files or not is_hub)
    ):
        settled = fit_preprocessing(dataset, seed, settled["preprocessing"])
    if not normalise and dataset and dataset.kind != "tensors":
        settled["preprocessing"] = _raw(settled["preprocessing"], dataset)
    manifest = Manifest(base=opened.spec, classes=opened.classes, **settled)
    source = "the options" if given or not normalise else "the training split" if manifest.splits else "the weights"
    if dataset:
        _announce(manifest.preprocessing, source)
    random_weights = None
    if opened.has_new_head:
        random_weights = RandomWeights.of(opened.model, "head")
        note(f"{name} was published for other classes, so its head is replaced by one for these {classes}.")
    elif not opened.trained and not opened.spec.custom:
        random_weights = RandomWeights.of(opened.model, "all")
    return Artifact(opened.model.eval(), manifest, opened.trained, random_weights)


def _with_tokeniser(
    opened: OpenedModel, texts: TextPreprocessing, shape: Sequence[int] | None, has_mean: bool
) -> Artifact:
    if has_mean or (shape and not (len(shape) == 1 and 2 <= shape[0] <= texts.max_length)):
        raise PrunelabError(
            f"A model of texts takes no `--mean` or `--std`. Its `--input-shape` is 2 to {texts.max_length} tokens."
        )
    texts = texts.model_copy(update={"shape": tuple(shape or texts.shape)})
    signature = Signature.of(opened.model, one_size([texts.encoded(["A text"] * 2)], texts.shape[0]))
    manifest = Manifest(base=opened.spec, preprocessing=texts, classes=opened.classes, signature=signature)
    return Artifact(opened.model.eval(), manifest, trained=opened.trained)


def _full_shape(given: Sequence[int], stored: tuple[int, ...] | None) -> tuple[int, ...]:
    if len(given) >= 3 or (stored and len(stored) != 3):
        return tuple(given)
    return (stored[0] if stored else 3, given[0], given[-1])


def _checked(fields: dict[str, Any], name: str) -> ArrayPreprocessing:
    shape, mean = fields.get("shape"), fields.get("mean")
    if shape and mean and len(mean) not in (1, shape[0]):
        raise PrunelabError(
            f"The normalisation of {name} is for {len(mean)} channels, and the data has inputs of shape "
            f"{tuple(shape)}. Use data that the model was trained for, or set `--mean` and `--std`."
        )
    return validated(ArrayPreprocessing, fields, "preprocessing")


def fit_preprocessing(
    data: Data, seed: int, geometry: ArrayPreprocessing | None = None, tails: bool = False
) -> dict[str, Any]:
    """Manifest fields: preprocessing fitted on the training split, and that split, which it has now seen."""
    record = SplitRecord.plan(data, data.main.fingerprint(), seed)
    train = split(data, record).train
    if reading := data.reading:
        scaling = fit_rows(train, reading.options.ipv4_only, tails)
        return {"preprocessing": scaling, "splits": (record,), "readings": {reading.digest: reading.options}}
    scaled = (geometry or ArrayPreprocessing()).model_copy(update={"mean": (0.0,), "std": (1.0,)})
    mean, std = Feed(train, scaled, torch.device("cpu")).moments()
    return {"preprocessing": scaled.model_copy(update={"mean": mean, "std": std}), "splits": (record,)}


def _raw(preprocessing: Preprocessing, data: Data) -> Preprocessing:
    """The values as they are stored. For 8-bit pixels that undoes the scaling to 0..1."""
    pixels = data.main.store.read(data.main.rows[:1], preprocessing).dtype == torch.uint8
    count = len(preprocessing.mean or ())
    raw = {"mean": (0.0,) * count, "std": (1 / 255 if pixels else 1.0,) * count}
    fields: dict[str, Any] = preprocessing.model_dump() | raw
    if isinstance(preprocessing, TablePreprocessing):
        fields["columns"] = [column | {"knee": None} for column in fields["columns"]]
    return type(preprocessing).model_validate(fields)


def _announce(preprocessing: Preprocessing, source: str) -> None:
    note(f"Normalisation: {preprocessing.describe()} (from {source})")
