"""The Artifact, saving it and opening it. Nothing that it names is imported or run."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import nn

from prunelab.artifact.folder import (
    MANIFEST,
    WEIGHTS,
    checksum,
    is_artifact,
    read_tensors,
    stored_keys,
    write_folder,
    write_tensors,
)
from prunelab.artifact.manifest import Manifest, read_manifest
from prunelab.artifact.model import Model
from prunelab.data.tokenising import TextPreprocessing
from prunelab.libraries.checkpoints import mismatches, require_finite
from prunelab.libraries.factory import from_factory
from prunelab.libraries.library import PREPROCESSOR_CONFIG, TOKENIZER
from prunelab.libraries.registry import find_library, library_of
from prunelab.structure.edits.kept_channels import KeptChannels, kept_channels
from prunelab.structure.modules.building import LARGEST_DECODER, MOST_PARAMETERS, parameters_on_meta
from prunelab.structure.modules.feature_info import feature_entries, refresh_feature_info
from prunelab.structure.modules.running import clone
from prunelab.structure.modules.tensors import replace_tensors
from prunelab.structure.modules.unwrapping import plain_copy
from prunelab.support.errors import PrunelabError, explained, first_line
from prunelab.support.files import read_json, require_inside

# A pruned model that lists its features' widths is run once as it opens, unless its input is larger than this.
MOST_VALUES_RUN = 2**22
# The manifests of the modules that prunelab has handed out. A user who passes `result.model` or `load(...).model`
# back as a bare module keeps its edits and its splits.
RETURNED: WeakKeyDictionary[nn.Module, Manifest] = WeakKeyDictionary()


@dataclass(frozen=True)
class RandomWeights:
    """Which `part` of a model was random when it was opened, and the sum of all its weights then."""

    part: Literal["all", "head"]
    weight_sum: float

    @classmethod
    def of(cls, model: nn.Module, part: Literal["all", "head"]) -> "RandomWeights":
        return cls(part, sum(float(each.detach().cpu().double().numpy().sum()) for each in model.parameters()))

    def is_still_random(self, model: nn.Module, part: Literal["all", "head"]) -> bool:
        """Return whether that is the random part, and the model has not been trained in place since."""
        return part == self.part and self == RandomWeights.of(model, part)


@dataclass(frozen=True)
class Artifact(Model):
    """A model, with how its inputs are prepared, what its outputs mean and how it came about.

    Attributes:
        model: The PyTorch module.
        manifest: What prunelab.json holds: the base model, its edits, preprocessing, classes, splits and measurements.
        trained: False only for an architecture that was opened without weights.
        random_weights: Which part `load_model` left random, if any. `train` and `prune` choose their start by it.

    Examples:
        >>> import prunelab, tempfile
        >>> artifact = prunelab.load_model("mlp:16", "digits")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     prunelab.load(artifact.save(f"{folder}/model")).precision
        'float32'
    """

    model: nn.Module
    manifest: Manifest
    trained: bool = True
    random_weights: RandomWeights | None = None

    @property
    def precision(self) -> str:
        """The precision of the exports, such as "float32", "int8" or "q4_0". `model` is a float module either way."""
        if self.manifest.generates and not self.quantization:
            return str(next(self.model.parameters()).dtype).removeprefix("torch.")
        return self.number_format.value

    def kept_channels(self) -> dict[str, KeptChannels]:
        """Return, by layer, its `original` name and the unpruned model's `inputs` and `outputs` that it still has."""
        return kept_channels(self.model, (*self.manifest.built_in, *self.edits))

    def save(self, path: str | PathLike[str], *, force: bool = False) -> Path:
        """Write the artifact atomically, and return its folder.

        Args:
            path: The folder to make.
            force: Replace an artifact that is there already.
        """

        def write(folder: Path) -> None:
            state = self.model.state_dict()
            if self.manifest.generates:
                # A head that is the embedding table would be a large part of the file, twice.
                tied = dict(self.model.named_parameters(remove_duplicate=False)).keys() - dict(
                    self.model.named_parameters()
                )
                state = {name: tensor for name, tensor in state.items() if name not in tied}
            write_tensors(state, folder / WEIGHTS)
            for name, settings in processor_files(self.manifest).items():
                (folder / name).write_text(json.dumps(settings, indent=1), encoding="utf-8")
            if isinstance(self.preprocessing, TextPreprocessing):
                (folder / TOKENIZER).write_text(self.preprocessing.tokenizer, encoding="utf-8")
            checksums = {name: checksum(folder / name) for name in (WEIGHTS, TOKENIZER) if (folder / name).exists()}
            (folder / MANIFEST).write_text(self.manifest.to_json(checksums), encoding="utf-8")
            (folder / WEIGHTS).chmod((folder / MANIFEST).stat().st_mode)

        destination = Path(path).expanduser()
        write_folder(destination, write, force)
        return destination


def processor_files(manifest: Manifest) -> dict[str, dict[str, Any]]:
    """Return the settings of a Hugging Face tokeniser or processor, for the input size that the model now takes."""
    files: dict[str, dict[str, Any]] = dict(manifest.base.processors.items())
    images = manifest.preprocessing
    processor = images.image_processor() if images.kind == "array" and images.mean else None
    if processor:
        files[PREPROCESSOR_CONFIG] = processor.settings
    return files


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
    texts = manifest.preprocessing
    if isinstance(texts, TextPreprocessing):
        tokenizer = json.dumps(read_json(folder / TOKENIZER, folder, "Copy or make the artifact again."))
        manifest = manifest.model_copy(update={"preprocessing": texts.model_copy(update={"tokenizer": tokenizer})})
    with torch.inference_mode(False):
        if base is None:
            library = find_library(manifest.base.name)
            with parameters_on_meta(LARGEST_DECODER if manifest.generates else MOST_PARAMETERS):
                model = library.build(manifest.base)
        else:
            model = _as_stored(from_factory(base) if isinstance(base, str) else base, folder).cpu()
        model = _restored(model, manifest, folder, "its own manifest" if base is None else "the base model given")
        shape = manifest.preprocessing.shape
        if manifest.edits and feature_entries(model) and shape and math.prod(shape) <= MOST_VALUES_RUN:
            with explained(f"The model in {folder} cannot run on inputs of its own shape {shape}"):
                refresh_feature_info(model, next(model.parameters()).new_zeros(2, *shape))
    if shape:
        library_of(model).set_input_size(model, shape)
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
        problems = mismatches(model, shapes)
        if problems:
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
