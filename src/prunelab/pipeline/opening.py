"""MODEL, as the command line names it, to an Artifact with its preprocessing settled."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunelab.artifact import Artifact, Manifest, load
from prunelab.console import note
from prunelab.data import ArrayPreprocessing, Data, DataLike, Feed, SplitRecord, as_data, split
from prunelab.data.folders import FolderStore
from prunelab.errors import PrunelabError, validated
from prunelab.models import open_model, read_checkpoint
from prunelab.models.catalogue import is_registered
from prunelab.pipeline.runtime import runtime


def load_model(
    name: str | PathLike[str],
    data: DataLike | None = None,
    *,
    weights: str | PathLike[str] | None = None,
    base: nn.Module | str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    input_shape: Sequence[int] | None = None,
    pretrained: bool = True,
    new_head: bool = False,
    seed: int = 0,
) -> Artifact:
    """Open an artifact folder, a built-in, `timm:NAME`, `torchvision:NAME` or `file.py:factory`.

    `data` sizes a model that has no weights, and gives the normalisation if nothing else does.
    `input_shape` is (channels, height, width), or the last one or two of those. With `new_head`, published
    weights get a fresh classifier if the data has other classes.

    >>> load_model("mlp:32", "digits").preprocessing.shape
    (1, 8, 8)
    """
    if (mean is None) != (std is None):
        raise PrunelabError("Give both --mean and --std, or neither.")
    given: dict[str, Any] = {} if mean is None else {"mean": mean, "std": std}
    folder = Path(name).expanduser()
    if (folder / "prunelab.json").is_file() or (folder.is_dir() and not is_registered(str(name))):
        if weights is not None or input_shape is not None:
            raise PrunelabError(f"{name} is an artifact, with its own weights and input shape. Leave those out.")
        artifact = load(folder, base)
        preprocessing = validated(ArrayPreprocessing, artifact.preprocessing.model_dump() | given, "normalisation")
        _announce(preprocessing, "the options" if given else "the artifact")
        return replace(artifact, manifest=artifact.manifest.model_copy(update={"preprocessing": preprocessing}))

    dataset = None if data is None else as_data(data)
    checkpoint = None if weights is None else read_checkpoint(Path(weights).expanduser())
    stored = dataset.main.store.shape() if dataset else None
    asked = _full_shape(input_shape, stored) if input_shape else None
    with runtime(seed):
        opened = open_model(
            str(name),
            checkpoint,
            shape=asked or stored,
            classes=dataset.class_count if dataset else None,
            pretrained=pretrained,
            new_head=new_head,
        )
    fields = opened.preprocessing | given
    from_files = dataset is not None and isinstance(dataset.main.store, FolderStore)
    if asked:
        fields |= {"shape": asked, "resize": len(asked) == 3}
    elif dataset and dataset.kind == "tensors":
        fields = given | {"shape": stored}
    elif dataset and not ((from_files or fields.get("resize")) and "shape" in fields):
        fields["shape"] = stored
    manifest = Manifest(base=opened.spec, preprocessing=_checked(fields, str(name)))
    source = "the options" if given else "the weights"
    if dataset and dataset.kind != "tensors" and "mean" not in fields:
        manifest, source = _fitted(manifest, dataset, seed), "the training split"
    if dataset:
        _announce(manifest.preprocessing, source)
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
            f"{tuple(shape)}. Use data that the model was trained for, or set --mean and --std."
        )
    return validated(ArrayPreprocessing, fields, "preprocessing")


def _fitted(manifest: Manifest, data: Data, seed: int) -> Manifest:
    """The split is remembered, since the statistics have seen its training part."""
    record = SplitRecord.plan(data, data.main.fingerprint(), seed)
    scaled = manifest.preprocessing.model_copy(update={"mean": (0.0,), "std": (1.0,)})
    mean, std = Feed(split(data, record).train, scaled, torch.device("cpu")).moments()
    preprocessing = scaled.model_copy(update={"mean": mean, "std": std})
    return manifest.model_copy(update={"preprocessing": preprocessing, "splits": (record,)})


def _announce(preprocessing: ArrayPreprocessing, source: str) -> None:
    note(f"Normalisation: {preprocessing.describe()} (from {source})")
