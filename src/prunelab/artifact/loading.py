"""Opening an artifact. Nothing that it names is imported or run."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import torch
from torch import nn

from prunelab.artifact.artifact import Artifact
from prunelab.artifact.folder import MANIFEST, WEIGHTS, checksum, is_artifact
from prunelab.artifact.lineage import RETURNED
from prunelab.artifact.manifest import Manifest, read_manifest
from prunelab.artifact.tensor_file import read_tensors, stored_keys
from prunelab.data.tokenising import TextPreprocessing
from prunelab.errors import PrunelabError, explained, first_line
from prunelab.files import read_json, require_inside
from prunelab.models.catalogue import build, from_factory
from prunelab.models.checkpoints import mismatches, require_finite
from prunelab.models.huggingface import TOKENIZER
from prunelab.models.skeleton import parameters_on_meta
from prunelab.structure.modules.feature_info import feature_entries, refresh_feature_info
from prunelab.structure.modules.running import clone
from prunelab.structure.modules.tensors import replace_tensors
from prunelab.structure.modules.unwrapping import plain_copy

# A pruned timm model is run once as it opens, unless its input is larger than this.
MOST_VALUES_RUN = 2**22


def load(path: str | PathLike[str], base: nn.Module | str | None = None) -> Artifact:
    """Open an artifact folder.

    Args:
        path: The folder that `save` or a command wrote.
        base: The unpruned model, which only an artifact of your own class needs: an instance, which is copied, or
            `"file.py:factory"`.

    Returns:
        The artifact, with its model on the CPU and in eval mode.

    Examples:
        >>> import tempfile, prunelab
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = prunelab.train("mlp:16", "digits", steps=5, quiet=True).save(f"{folder}/model")
        ...     prunelab.load(path).classes[:3]
        ['0', '1', '2']
    """
    folder = Path(path).expanduser()
    if not is_artifact(folder):
        raise PrunelabError(f"{folder} is not an artifact: there is no {MANIFEST} in it.")
    manifest = read_manifest(folder / MANIFEST)
    if base is None and manifest.base.custom:
        raise PrunelabError(
            f"{folder} was made from your own model ({manifest.base.name}), and an artifact never runs code. "
            "Name the unpruned model with `--base file.py:factory`."
        )
    _require_undamaged(folder, manifest)
    if isinstance(texts := manifest.preprocessing, TextPreprocessing):
        tokenizer = json.dumps(read_json(folder / TOKENIZER, folder, "Copy or make the artifact again."))
        manifest = manifest.model_copy(update={"preprocessing": texts.model_copy(update={"tokenizer": tokenizer})})
    with torch.inference_mode(False):
        if base is None:
            with parameters_on_meta():
                model = build(manifest.base)
                model = model if manifest.base.config is None else plain_copy(model)
        else:
            model = _as_stored(from_factory(base) if isinstance(base, str) else base, folder).cpu()
        model = _restored(model, manifest, folder, "its own manifest" if base is None else "the base model given")
        shape = manifest.preprocessing.shape
        if manifest.edits and feature_entries(model) and shape and math.prod(shape) <= MOST_VALUES_RUN:
            with explained(f"The model in {folder} cannot run on inputs of its own shape {shape}"):
                refresh_feature_info(model, next(model.parameters()).new_zeros(2, *shape))
    RETURNED[model] = manifest
    return Artifact(model.eval(), manifest)


def _require_undamaged(folder: Path, manifest: Manifest) -> None:
    for name, expected in manifest.checksums.items():
        with _reading(folder, name):
            found = checksum(folder / name)
        if found != expected:
            raise PrunelabError(
                f"{folder / name} is damaged: its checksum is not the one in {MANIFEST}. Copy or make the artifact "
                f"again. If you changed the file on purpose, delete `checksums` from {MANIFEST}."
            )


def _as_stored(base: nn.Module, folder: Path) -> nn.Module:
    """Copy the base model without its wrappers, unless the artifact has their keys, as one of format 1 can."""
    plain = plain_copy(base)
    wrapped = base.state_dict().keys() - plain.state_dict().keys()
    with _reading(folder):
        return clone(base) if wrapped & stored_keys(folder / WEIGHTS) else plain


def _restored(model: nn.Module, manifest: Manifest, folder: Path, origin: str) -> nn.Module:
    """Replay the manifest's edits on the unpruned model, and load the stored weights into it."""
    misfit = f"{folder} does not fit {origin}"
    try:
        with parameters_on_meta():
            for edit in manifest.edits:
                model = edit.apply(model)
    except (PrunelabError, RuntimeError) as error:  # the second, for a layer too large to exist
        raise PrunelabError(f"{misfit}: {first_line(error)}.") from error

    def check(shapes: dict[str, tuple[int, ...]]) -> None:
        if problems := mismatches(model, shapes):
            raise PrunelabError(f"{misfit}: {problems}.")

    with _reading(folder):
        replace_tensors(model, read_tensors(folder / WEIGHTS, check))
    require_finite(model, str(folder / WEIGHTS))
    return model


@contextmanager
def _reading(folder: Path, name: str = WEIGHTS) -> Iterator[None]:
    with explained(f"Cannot read {folder / name}", "It is missing or damaged; copy or make the artifact again."):
        require_inside(folder / name, folder)
        yield
