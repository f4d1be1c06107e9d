"""Weights from a file, read without running code from it."""

import json
import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from prunelab.data.preprocessing import stored_in_format
from prunelab.support.errors import PrunelabError, explained, listing
from prunelab.support.files import read_json, require_plausible, require_plausible_zip
from prunelab.support.output_paths import MANIFEST, WEIGHTS


@dataclass(frozen=True)
class Checkpoint:
    """A state dict read from a file."""

    source: str
    tensors: dict[str, Tensor]
    preprocessing: dict[str, Any] = field(default_factory=dict)  # fields of ArrayPreprocessing in its metadata

    def named_like(self, model: nn.Module) -> "Checkpoint":
        """Take off the prefix that a wrapper, such as DataParallel or a LightningModule, put on every key."""
        wanted = model.state_dict().keys()
        tensors = self.tensors
        best = tensors
        while len({key.partition(".")[0] for key in tensors}) == 1 and all("." in key for key in tensors):
            tensors = {key.partition(".")[2]: tensor for key, tensor in tensors.items()}
            if len(wanted & tensors.keys()) > len(wanted & best.keys()):
                best = tensors
        return replace(self, tensors=best)


class _Skipped:
    """Stands in for each class or function that a checkpoint names beside its weights, so that none is imported."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _SkippedDict:
    """Stands in for a subclass of dict, which is filled item by item."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise PrunelabError(f"There is no weights file at {path}.")
    normalisation = {}
    with explained(f"Cannot read the weights in {path}", "The file may be truncated; fetch or save it again."):
        if path.suffix.lower() == ".safetensors":
            with safe_open(path, "pt") as file:
                tensors = {key: file.get_tensor(key) for key in list(file.keys())}
                metadata = file.metadata() or {}
            if "mean" in metadata and "std" in metadata:
                normalisation = {k: json.loads(f"[{metadata[k].strip('[]() ')}]") for k in ("mean", "std")}
            else:
                normalisation = _artifacts_preprocessing(path)
        else:
            tensors = _state_dict(path)
        # An expanded or empty tensor has a shape that nothing in the file stands for.
        require_plausible(path, sum(math.prod(max(size, 1) for size in each.shape) for each in tensors.values()))
    return Checkpoint(str(path), tensors, normalisation)


def _artifacts_preprocessing(weights: Path) -> dict[str, Any]:
    """Return how images or arrays are prepared for weights that lie in an artifact's folder. Others give nothing."""
    manifest = weights.with_name(MANIFEST)
    if weights.name != WEIGHTS or not manifest.is_file():
        return {}
    content = read_json(manifest, manifest.parent, "Copy or make the artifact again.")
    stored = content["preprocessing"]
    if stored["kind"] != "array" or not stored.get("mean"):
        return {}
    return stored_in_format(content["format_version"], stored)


def read_torch_file(path: Path, device: torch.device | str = "cpu") -> Any:
    """Read a file from `torch.save`, allowing only tensors and plain data."""
    if zipfile.is_zipfile(path):
        require_plausible_zip(path)
    return torch.load(path, map_location=device, weights_only=True)


def _state_dict(path: Path) -> dict[str, Tensor]:
    remedy = "Save model.state_dict() with torch.save, or use safetensors."
    needs_code = PrunelabError(f"{path} is damaged, or holds objects that only code could load. {remedy}")
    # A trainer stores its settings beside the weights, as a Namespace or in classes of its own.
    foreign = []
    if zipfile.is_zipfile(path):
        require_plausible_zip(path)
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: list[Any] = [(_SkippedDict if name.lower().endswith("dict") else _Skipped, name) for name in foreign]
    try:
        with torch.serialization.safe_globals(stand_ins):
            saved = read_torch_file(path)
    except pickle.UnpicklingError as error:
        raise needs_code from error
    if isinstance(saved, Mapping):
        for candidate in (saved, *map(saved.get, ("state_dict", "model_state_dict", "model", "net"))):
            if isinstance(candidate, Mapping) and candidate and all(map(torch.is_tensor, candidate.values())):
                return dict(candidate)
    raise needs_code if foreign else PrunelabError(f"{path} holds no state_dict. {remedy}")


def mismatches(model: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Describe how stored shapes differ from the model's. The string is empty if they fit."""
    state = model.state_dict(keep_vars=True)
    # A tied weight is often stored under only one of its names.
    covered = {id(state[key]) for key in shapes if key in state}
    missing = [k for k, t in state.items() if id(t) not in covered and not k.endswith("num_batches_tracked")]
    problems = {
        "missing": missing,
        "unexpected": [key for key in shapes if key not in state],
        "of another shape": [
            f"{key} is {shape}, not {tuple(state[key].shape)}"
            for key, shape in shapes.items()
            if key in state and shape != state[key].shape
        ],
    }
    return "; ".join(f"{len(keys)} {kind} ({listing(keys, 3)})" for kind, keys in problems.items() if keys)


def require_matching(model: nn.Module, checkpoint: Checkpoint, name: str) -> None:
    problems = mismatches(model, {key: tuple(tensor.shape) for key, tensor in checkpoint.tensors.items()})
    if problems:
        raise PrunelabError(
            f"The weights in {checkpoint.source} do not fit {name}: {problems}. "
            "Name the model that they were trained for."
        )


def fill(model: nn.Module, checkpoint: Checkpoint, name: str) -> None:
    checkpoint = checkpoint.named_like(model)
    require_matching(model, checkpoint, name)
    model.load_state_dict(checkpoint.tensors, strict=False)
    require_finite(model, checkpoint.source)


def require_finite(model: nn.Module, source: str = "The model") -> None:
    """Refuse NaN or infinite parameters, and NaN running statistics. Other buffers, such as masks, may be infinite."""
    statistics = {name: each for name, each in model.named_buffers() if name.endswith(("running_mean", "running_var"))}
    broken = [name for name, each in model.named_parameters() if not each.isfinite().all()]
    broken += [name for name, each in statistics.items() if each.isnan().any()]
    if broken:
        raise PrunelabError(f"{source} holds NaN or infinite values in {listing(broken, 3)}. Use other weights.")
