"""From a model's name and the data's sizes to a module with its weights."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from prunelab.data.tokenising import TextPreprocessing
from prunelab.libraries import huggingface
from prunelab.libraries.catalogue import (
    Argument,
    ModelSpec,
    build,
    from_factory,
    huggingface_spec,
    is_factory,
    registered,
)
from prunelab.libraries.checkpoints import Checkpoint, fill, require_matching
from prunelab.structure.modules.building import parameters_on_meta
from prunelab.support.errors import explained, validated

# Sizes for a model that is opened without data or weights: MNIST's, and the intrusion paper's.
USUAL_SHAPES = {"mlp": (1, 28, 28), "ids-small": (1515,), "ids-big": (1515,)}
USUAL_CLASSES = {"ids-small": 5}
OFFLINE = "Give a file with `--weights`, or start from random weights with `--no-pretrained`."


@dataclass(frozen=True)
class OpenedModel:
    """A model with its weights, and what they or their library say about its inputs and classes."""

    model: nn.Module
    spec: ModelSpec
    trained: bool
    preprocessing: dict[str, Any] = field(default_factory=dict)  # fields of ArrayPreprocessing
    has_new_head: bool = False
    tokeniser: TextPreprocessing | None = None
    classes: tuple[str, ...] | None = None


def open_model(
    name: str,
    checkpoint: Checkpoint | None,
    *,
    shape: tuple[int, ...] | None,
    classes: int | None,
    pretrained: bool,
    new_head: bool = False,
    headless: bool = False,
) -> OpenedModel:
    """Build the named model and load its weights. Those fix its sizes; without them, `shape` and `classes` do.

    With `new_head`, pretrained weights for other classes get a fresh classifier. With `headless`, a Hugging Face model
    is its encoder alone.
    """
    if name.startswith(huggingface.PREFIX):
        return _huggingface(name, checkpoint, pretrained, headless, new_head)
    if is_factory(name):
        # A factory may load weights itself; the label leaves out the user's folders.
        spec = ModelSpec(name=name.replace("\\", "/").rpartition("/")[2], custom=True)
        return _with_weights(from_factory(name), spec, checkpoint, {}, trained=False)
    library, _, rest = registered(name).partition(":")
    if library in ("timm", "torchvision") and pretrained and checkpoint is None:
        open_pretrained = _pretrained_timm if library == "timm" else _pretrained_torchvision
        with explained(f"Cannot get the pretrained weights of {name}", OFFLINE):
            return open_pretrained(rest, classes if new_head else None)
    libraries = {"timm": _timm_config, "torchvision": _torchvision_config}
    config = libraries[library](rest) if library in libraries else {"shape": USUAL_SHAPES.get(library, (3, 32, 32))}
    shape = shape or config["shape"]
    usual_classes = 1000 if library in libraries else USUAL_CLASSES.get(name, 10)
    arguments: dict[Argument, int] = {"num_classes": classes or usual_classes}
    if library in USUAL_SHAPES:
        arguments["in_features"] = math.prod(shape)
    elif library != "torchvision":
        arguments["in_chans"] = shape[0] if len(shape) == 3 else 3
    spec = validated(ModelSpec, {"name": name, "arguments": arguments}, "model")
    if checkpoint or library in USUAL_SHAPES:
        # Nothing is allocated for a model that is too large, or that the weights do not fit.
        with torch.random.fork_rng([]), parameters_on_meta():
            skeleton = build(spec)
            checkpoint = checkpoint and checkpoint.named_like(skeleton)
            if checkpoint and (sizes := _sizes_in(checkpoint, skeleton, arguments)) != arguments:
                skeleton = build(spec := validated(ModelSpec, {"name": name, "arguments": sizes}, "model"))
        if checkpoint:
            require_matching(skeleton, checkpoint, name)
    if spec.arguments.get("in_features") == math.prod(shape):
        config["shape"] = shape
    elif "in_chans" in spec.arguments:
        config["shape"] = (spec.arguments["in_chans"], *config["shape"][1:])
    return _with_weights(build(spec), spec, checkpoint, config, trained=False)


def has_random_weights(factory: str, model: nn.Module, seed: int, unseeded: bool) -> bool:
    """Return whether `model`, which the factory made under `seed`, shares no weights with one under another seed.

    With `unseeded`, the factory's own calls of `torch.manual_seed` do nothing the second time.
    """
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed + 1)
        with mock.patch("torch.manual_seed") if unseeded else nullcontext():
            again = dict(from_factory(factory).named_parameters())
    # Biases, norms and gates often start as constants.
    matrices = {name: each for name, each in model.named_parameters() if not is_lazy(each) and each.ndim > 1}
    return not any(each.min() < each.max() and each.equal(again[name]) for name, each in matrices.items())


def _huggingface(
    name: str, checkpoint: Checkpoint | None, pretrained: bool, headless: bool, new_head: bool
) -> OpenedModel:
    published = huggingface.open_published(name, pretrained and checkpoint is None, headless, new_head)
    spec = huggingface_spec(published.model).model_copy(update={"processors": published.processors})
    opened = _with_weights(published.model, spec, checkpoint, published.image_fields, pretrained)
    classes = huggingface.class_names(published.model)
    return replace(opened, tokeniser=published.tokeniser, classes=classes, has_new_head=published.has_new_head)


def _with_weights(
    model: nn.Module, spec: ModelSpec, checkpoint: Checkpoint | None, config: dict[str, Any], trained: bool
) -> OpenedModel:
    if checkpoint is None:
        return OpenedModel(model, spec, trained, config)
    fill(model, checkpoint, spec.name)
    return OpenedModel(model, spec, True, config | checkpoint.preprocessing)


def _sizes_in(checkpoint: Checkpoint, model: nn.Module, arguments: dict[Argument, int]) -> dict[Argument, int]:
    """Read the sizes off the checkpoint's first and last layers, so that a mismatch is reported as the data's."""
    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    sizes = dict(arguments)
    for argument, size in arguments.items():
        layer, axis = (layers[-1], 0) if argument == "num_classes" else (layers[0], 1)
        built, stored = model.get_parameter(f"{layer}.weight"), checkpoint.tensors.get(f"{layer}.weight")
        if stored is not None and stored.ndim == built.ndim and built.shape[axis] == size:
            sizes[argument] = stored.shape[axis]
    return sizes


def _timm_config(name: str) -> dict[str, Any]:
    from timm.models import PretrainedCfg, get_pretrained_cfg

    config = get_pretrained_cfg(name) or PretrainedCfg()
    return {
        "shape": config.input_size,
        "mean": config.mean,
        "std": config.std,
        "crop": config.crop_pct,
        "crop_mode": config.crop_mode if config.crop_mode in ("squash", "border") else "center",
        "interpolation": "bicubic" if config.interpolation == "bicubic" else "bilinear",
    }


def _torchvision_config(name: str) -> dict[str, Any]:
    from torchvision.models import get_model_weights

    preset = get_model_weights(name).DEFAULT.transforms()
    side = preset.crop_size[0]
    return {
        "shape": (3, side, side),
        "mean": preset.mean,
        "std": preset.std,
        "crop": side / preset.resize_size[0],
        "interpolation": preset.interpolation.value,
    }


def _pretrained_timm(name: str, classes: int | None) -> OpenedModel:
    import timm

    model: Any = timm.create_model(name, pretrained=True, num_classes=classes)
    spec = ModelSpec(name=f"timm:{name}", arguments={"num_classes": model.num_classes})
    has_new_head = model.num_classes != model.pretrained_cfg["num_classes"]
    return OpenedModel(model, spec, True, _timm_config(name) | {"resize": True}, has_new_head)


def _pretrained_torchvision(name: str, classes: int | None) -> OpenedModel:
    from torchvision.models import get_model

    published = get_model(name, weights="DEFAULT")
    arguments: dict[Argument, int] = {"num_classes": classes or 1000}
    # Loading weights switches these on or off in the Inception family.
    flags: tuple[Argument, ...] = ("aux_logits", "transform_input")
    arguments |= {flag: int(getattr(published, flag)) for flag in flags if hasattr(published, flag)}
    spec = ModelSpec(name=f"torchvision:{name}", arguments=arguments)
    model = build(spec)
    state = model.state_dict()
    fitting = {key: value for key, value in published.state_dict().items() if value.shape == state[key].shape}
    model.load_state_dict(state | fitting)
    return OpenedModel(model, spec, True, _torchvision_config(name) | {"resize": True}, len(fitting) < len(state))
