"""A Hugging Face checkpoint: the class that it names, its weights, and those that it lacks."""

import inspect
import os
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from prunelab.libraries.configurations import POOLER
from prunelab.libraries.processors import image_shape
from prunelab.support.errors import PrunelabError, from_extra, listing

PROBE_SAMPLES_OF_SOUND = 16_000


def stored_class_name(name: str, source: str) -> str | None:
    """Return the first class in config.json that `transformers` has. Refuse a model that needs remote code."""
    transformers = from_extra("transformers", "hf")
    stored = transformers.PretrainedConfig.get_config_dict(source)[0]
    if not stored:
        raise PrunelabError(f"{name} has no config.json. Give the folder that save_pretrained wrote.")
    names = [each for each in stored.get("architectures") or () if hasattr(transformers, each)]
    if stored.get("auto_map") and (not names or stored.get("model_type") not in transformers.CONFIG_MAPPING):
        raise PrunelabError(
            f"{name} needs remote code, which prunelab never runs. If you trust it, load the model yourself "
            "with trust_remote_code=True, and pass it from Python."
        )
    return names[0] if names else None


def require_only_new_head(name: str, model: Any, missing: list[str], new_head: bool) -> None:
    """Refuse weights that the checkpoint lacks, except with `new_head` those of a classifier that is to be trained."""
    class_name = type(model).__name__
    encoder_lacks_some = any(key.startswith(f"{model.base_model_prefix}.") for key in missing)
    is_head = model.base_model is not model and not encoder_lacks_some
    if is_head and new_head and class_name.endswith("Classification"):
        return
    if is_head:
        remedy = "Use `--task embed` for its encoder alone, or a checkpoint whose head is trained."
    else:
        remedy = "Use a checkpoint that fits its config.json."
    raise PrunelabError(
        f"{name} has no weights for {listing(missing, 3)}, so a {class_name} would give random answers. {remedy}"
    )


def download(kind: Any, source: str, config: Any, dtype: torch.dtype | str = torch.float32) -> tuple[Any, list[str]]:
    """Return the model with its published weights, and the names of the tensors that the checkpoint lacks."""
    # For a model with only .bin weights, transformers would have a service open a pull request on its repository.
    with mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="true"):
        model, found = kind.from_pretrained(source, config=config, dtype=dtype, output_loading_info=True)
    missing = sorted(found["missing_keys"])
    # The checkpoint of a model with a head often has no pooler, and the encoder then does without that output.
    if any(key.startswith("pooler.") for key in missing) and POOLER in inspect.signature(kind).parameters:
        model.pooler = None
        setattr(model.config, POOLER, False)
        missing = [key for key in missing if not key.startswith("pooler.")]
    return model, missing


def used_weights(model: Any, names: list[str]) -> list[str]:
    """Return those of the named weights and running statistics that reach the outputs, or all if that is not known."""
    statistics = [name for name in names if name.endswith(("running_mean", "running_var"))]
    weights = {name: each for name, each in model.named_parameters(remove_duplicate=False) if name in names}
    if not weights:
        return statistics
    try:
        with torch.enable_grad():
            outputs = [each for each in pytree.tree_leaves(model(_probe_input(model))) if torch.is_tensor(each)]
            total = torch.stack([each.sum() for each in outputs if each.requires_grad]).sum()
            gradients = torch.autograd.grad(total, list(weights.values()), allow_unused=True)
    except (RuntimeError, TypeError, ValueError):
        return [*weights, *statistics]
    return [name for name, gradient in zip(weights, gradients, strict=True) if gradient is not None] + statistics


def _probe_input(model: Any) -> torch.Tensor:
    if model.main_input_name == "pixel_values":
        return torch.zeros(1, *image_shape(model.config))
    if model.main_input_name == "input_ids":
        return torch.zeros(1, 4, dtype=torch.long)
    return torch.zeros(1, PROBE_SAMPLES_OF_SOUND)
