"""Hugging Face models: opened from the hub or a folder, and built again from a stored configuration."""

import inspect
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils import _pytree as pytree

from prunelab.data.image_processors import CLASS_KEY, PROBE_SIDE, image_processor
from prunelab.data.tokenising import TextPreprocessing
from prunelab.libraries.sentence_transformers import read_embedder
from prunelab.support.console import note, silenced
from prunelab.support.errors import PrunelabError, explained, from_extra, listing
from prunelab.support.files import scratch_folder

PREFIX = "hf:"
TOKENIZER, TOKENIZER_CONFIG, PREPROCESSOR_CONFIG = "tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"
# Settings by which a configuration can name code or weights to fetch. So can some that begin with an underscore.
REMOTE_SETTINGS = {"auto_map", "custom_pipelines", "quantization_config", "use_pretrained_backbone"}
MOST_LAYERS = 1024
# An argument of an encoder's class, which is stored with its configuration.
POOLER = "add_pooling_layer"
PROBE_SAMPLES_OF_SOUND = 16_000


@dataclass(frozen=True)
class Published:
    """A Hugging Face model, with the preprocessing that it was published with."""

    model: nn.Module
    tokeniser: TextPreprocessing | None = None
    image_fields: dict[str, Any] = field(default_factory=dict)  # fields of ArrayPreprocessing
    processors: dict[Any, dict[str, Any]] = field(default_factory=dict)  # files of settings, by name
    has_new_head: bool = False


def is_huggingface(model: nn.Module) -> bool:
    return any(
        kind.__name__ == "PreTrainedModel" and kind.__module__.startswith("transformers.")
        for kind in type(model).__mro__
    )


def head_of(model: nn.Module) -> str | None:
    """Return what follows "For" in the name of a `transformers` model's class, or None for any other model."""
    own = type(model).__module__.startswith("transformers.models.")
    return type(model).__name__.partition("For")[2] if own and is_huggingface(model) else None


def has_softmax(model: nn.Module) -> bool:
    """Return False for a classification head that is set up for regression or for multiple labels, else True."""
    if not (head_of(model) or "").endswith("Classification"):
        return True
    config: Any = model.config
    return config.problem_type in (None, "single_label_classification") and config.num_labels > 1


def require_no_generation(model: Any, name: str) -> None:
    """Refuse a model, or a class of models, that generates text."""
    if model.can_generate():
        raise PrunelabError(
            f"{name} generates text with a key-value cache, which prunelab does not prune. It takes encoders, and "
            "models that give their outputs in one pass."
        )


def class_names(model: nn.Module) -> tuple[str, ...] | None:
    """Return the class names of a classifier of whole inputs, or None if they repeat or are LABEL_0, LABEL_1, ..."""
    if not (head_of(model) or "").endswith(("SequenceClassification", "ImageClassification", "AudioClassification")):
        return None
    labels = getattr(model.config, "id2label", None) or {}
    names = tuple(str(labels[number]) for number in sorted(labels))
    return names if len(set(names)) == len(names) > 1 and names[0] != "LABEL_0" else None


def open_published(name: str, pretrained: bool, headless: bool = False, new_head: bool = False) -> Published:
    """Open `hf:NAME` from the hub or a folder. With `headless`, return the encoder alone, whatever its head.

    Weights that the checkpoint lacks are refused, except with `new_head` those of a classifier that is to be trained.
    """
    library, source = from_extra("transformers", "hf"), name[len(PREFIX) :]
    source = str(folder) if (folder := Path(source).expanduser()).exists() else source
    find = partial(library.utils.cached_file, source, _raise_exceptions_for_missing_entries=False)
    with explained(f"Cannot open {name}", "Give a model's name on the Hugging Face hub, or its folder."), silenced():
        embedder = read_embedder(name, find)
        stored = library.PretrainedConfig.get_config_dict(source)[0]
        if not stored:
            raise PrunelabError(f"{name} has no config.json. Give the folder that save_pretrained wrote.")
        names = [each for each in stored.get("architectures") or () if hasattr(library, each)]
        if stored.get("auto_map") and (not names or stored.get("model_type") not in library.CONFIG_MAPPING):
            raise PrunelabError(
                f"{name} needs remote code, which prunelab never runs. If you trust it, load the model yourself "
                "with trust_remote_code=True, and pass it from Python."
            )
        config = library.AutoConfig.from_pretrained(source, trust_remote_code=False)
        # An embedder's configuration may still name the head that its encoder was first trained with.
        if headless or not names or (embedder and "For" in names[0]):
            kind = library.MODEL_MAPPING[type(config)]
        else:
            kind = getattr(library, names[0])
        require_no_generation(kind, f"{name}, a {kind.__name__},")
        model, missing = _download(kind, source, config) if pretrained else (_build(kind, storable_config(config)), [])
        published = _with_preprocessing(library, model, source, find, embedder and embedder.max_length)
        missing = _used(model, missing)
    if embedder:
        note(f"{name} gives a vector for each token. Its embedding is their mean, as in sentence-transformers.")
    if not missing:
        return published
    is_head = model.base_model is not model and not any(
        key.startswith(f"{model.base_model_prefix}.") for key in missing
    )
    if is_head and new_head and kind.__name__.endswith("Classification"):
        return replace(published, has_new_head=True)
    remedy = "Use `--task embed` for its encoder alone, or a checkpoint whose head is trained."
    raise PrunelabError(
        f"{name} has no weights for {listing(missing, 3)}, so a {kind.__name__} would give random answers. "
        + (remedy if is_head else "Use a checkpoint that fits its config.json.")
    )


def _download(kind: Any, source: str, config: Any) -> tuple[Any, list[str]]:
    """Return the model with its published weights, and the names of the tensors that the checkpoint lacks."""
    # For a model with only .bin weights, transformers would have a service open a pull request on its repository.
    with mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="true"):
        model, found = kind.from_pretrained(source, config=config, dtype=torch.float32, output_loading_info=True)
    missing = sorted(found["missing_keys"])
    # The checkpoint of a model with a head often has no pooler, and the encoder then does without that output.
    if any(key.startswith("pooler.") for key in missing) and POOLER in inspect.signature(kind).parameters:
        model.pooler = None
        setattr(model.config, POOLER, False)
        missing = [key for key in missing if not key.startswith("pooler.")]
    return model, missing


def _used(model: Any, names: list[str]) -> list[str]:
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
        return torch.zeros(1, *_image_shape(model.config))
    if model.main_input_name == "input_ids":
        return torch.zeros(1, 4, dtype=torch.long)
    return torch.zeros(1, PROBE_SAMPLES_OF_SOUND)


def storable_config(config: Any) -> dict[str, Any]:
    stored: dict[str, Any] = _self_contained(json.loads(config.to_json_string(use_diff=False)))
    return stored


def rebuild(name: str, config: dict[str, Any]) -> nn.Module:
    """Build a model with random weights from its stored configuration, by a class of the installed `transformers`."""
    library = from_extra("transformers", "hf")
    kind = getattr(library, name.removeprefix(PREFIX), None)
    if not isinstance(kind, type) or not issubclass(kind, library.PreTrainedModel):
        raise PrunelabError(f"transformers {library.__version__} has no model {name.removeprefix(PREFIX)}. Upgrade it.")
    with explained(f"Cannot build {name} from its stored configuration"), silenced():
        return _build(kind, _self_contained(config))


def _build(kind: Any, config: dict[str, Any]) -> nn.Module:
    """Build a model with random weights, and without the network."""
    arguments = {POOLER: False} if config.get(POOLER) is False and POOLER in inspect.signature(kind).parameters else {}
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        model: nn.Module = kind(kind.config_class.from_dict(config), **arguments)
    return model


def _self_contained(value: Any, key: str = "") -> Any:
    """Return a configuration without the settings that name outside code or files. Refuse an absurd depth."""
    if isinstance(value, dict) and key not in ("id2label", "label2id"):
        remote = REMOTE_SETTINGS | {name for name in value if name.startswith("_") or name.endswith("_implementation")}
        return {name: _self_contained(each, name) for name, each in value.items() if name not in remote}
    if key in ("backbone", "architecture") and isinstance(value, str) and set(value) & set(":/\\"):
        raise PrunelabError(
            f"The configuration takes its {key} from {value}, and an artifact names nothing outside it."
        )
    depths = value if isinstance(value, list) else [value]
    if key.endswith(("layers", "depths")) and any(type(depth) is int and depth > MOST_LAYERS for depth in depths):
        raise PrunelabError(f"The configuration has {key}={value}, and the limit is {MOST_LAYERS:,}.")
    return value


def _with_preprocessing(
    library: Any, model: Any, source: str, find: Callable[[str], str | None], max_length: int | None
) -> Published:
    if model.main_input_name == "input_ids":
        if not any(map(find, (TOKENIZER, TOKENIZER_CONFIG, "vocab.txt", "vocab.json"))):
            return Published(model)
        tokenizer = library.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        tokenizer.model_max_length = max_length or tokenizer.model_max_length
        return Published(model, TextPreprocessing.of(tokenizer, model.config), {}, tokenizer_files(tokenizer))
    # This also finds the settings of sound, and those that a processor of texts and images nests in its own file.
    settings = library.models.auto.image_processing_auto.get_image_processor_config(source)
    if model.main_input_name != "pixel_values" or not (settings or model.config.model_type == "timm_wrapper"):
        return Published(model, processors={PREPROCESSOR_CONFIG: _self_contained(settings)} if settings else {})
    try:
        processor = library.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except (ValueError, ImportError):
        # Tensors need no processor, so one that transformers lacks is refused only when an image needs it.
        settings = _self_contained(settings)
        fields = {"processor": json.dumps(settings), "shape": _image_shape(model.config)}
        return Published(model, None, fields, {PREPROCESSOR_CONFIG: settings})
    return Published(model, None, image_fields(processor, model.config), processor_files(processor))


def processor_files(processor: Any) -> dict[Any, dict[str, Any]]:
    return {PREPROCESSOR_CONFIG: _self_contained(json.loads(processor.to_json_string()))}


def tokenizer_files(tokenizer: Any) -> dict[Any, dict[str, Any]]:
    with scratch_folder() as folder:
        tokenizer.save_pretrained(folder)
        settings = _self_contained(json.loads((folder / TOKENIZER_CONFIG).read_bytes()))
    return {TOKENIZER_CONFIG: {key: value for key, value in settings.items() if not key.endswith(("_file", "_path"))}}


def image_fields(own: Any, config: Any) -> dict[str, Any]:
    """Return the fields of ArrayPreprocessing for an image processor. They have no mean if it will be refused."""
    shape = _image_shape(config)
    # The settings leave the backend out of the class's name, and the backends resize a little differently.
    settings = processor_files(own)[PREPROCESSOR_CONFIG] | {CLASS_KEY: type(own).__name__}
    stored = json.dumps(settings, sort_keys=True)
    try:
        processor = image_processor(stored, shape[:1])
        fields = {"shape": processor.shape, "resize": processor.has_one_size, **processor.resizing(processor.shape)}
    except PrunelabError:
        return {"processor": stored, "shape": shape}
    return fields | {"processor": stored, "mean": processor.mean, "std": processor.std, "bgr": processor.bgr}


def _image_shape(config: Any) -> tuple[int, ...]:
    config = getattr(config, "vision_config", config)
    side = getattr(config, "image_size", None) or PROBE_SIDE
    sides = (side, side) if isinstance(side, int) else side
    return getattr(config, "num_channels", 3), *sides
