"""Hugging Face models: opened from the hub or a folder, and built again from a stored configuration."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from prunelab.console import silenced, warn
from prunelab.data.tokenising import TextPreprocessing
from prunelab.errors import PrunelabError, explained, from_extra, listing
from prunelab.scratch import scratch_folder

PREFIX = "hf:"
TOKENIZER, TOKENIZER_CONFIG, PREPROCESSOR_CONFIG = "tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"
# Settings by which a configuration can name code or weights to fetch. So can some that begin with an underscore.
REMOTE_SETTINGS = {"auto_map", "custom_pipelines", "quantization_config", "use_pretrained_backbone"}
MOST_LAYERS = 1024
BICUBIC = 3


@dataclass(frozen=True)
class Published:
    """A Hugging Face model, with the preprocessing that it was published with."""

    model: nn.Module
    tokeniser: TextPreprocessing | None = None
    image_fields: dict[str, Any] = field(default_factory=dict)  # fields of ArrayPreprocessing
    processors: dict[Any, dict[str, Any]] = field(default_factory=dict)  # files of settings, by name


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


def open_published(name: str, pretrained: bool, headless: bool = False) -> Published:
    """Open `hf:NAME` from the hub or a folder. With `headless`, return the encoder alone, whatever its head."""
    library, source = from_extra("transformers", "hf"), name[len(PREFIX) :]
    source = str(folder) if (folder := Path(source).expanduser()).exists() else source
    with explained(f"Cannot open {name}", "Give a model's name on the Hugging Face hub, or its folder."), silenced():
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
        kind = getattr(library, names[0]) if names and not headless else library.MODEL_MAPPING[type(config)]
        require_no_generation(kind, f"{name}, a {kind.__name__},")
        if pretrained:
            model, found = kind.from_pretrained(source, config=config, dtype=torch.float32, output_loading_info=True)
        else:
            model, found = _build_offline(kind, storable_config(config)), {}
        published = _with_preprocessing(library, model, source)
    if missing := sorted(found.get("missing_keys", ())):
        warn(f"{name} has no weights for {listing(missing, 3)}, which are random.")
    return published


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
        return _build_offline(kind, _self_contained(config))


def _build_offline(kind: Any, config: dict[str, Any]) -> nn.Module:
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        model: nn.Module = kind(kind.config_class.from_dict(config))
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


def _with_preprocessing(library: Any, model: Any, source: str) -> Published:
    def file(name: str) -> str | None:
        path: str | None = library.utils.cached_file(source, name, _raise_exceptions_for_missing_entries=False)
        return path

    if model.main_input_name == "input_ids":
        if not any(map(file, (TOKENIZER, TOKENIZER_CONFIG, "vocab.txt", "vocab.json"))):
            return Published(model)
        tokenizer = library.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        return Published(model, TextPreprocessing.of(tokenizer, model.config), {}, tokenizer_files(tokenizer))
    if (path := file(PREPROCESSOR_CONFIG)) is None:
        return Published(model)
    settings = _self_contained(json.loads(Path(path).read_bytes()))
    fields = _image_fields(settings, model.config) if model.main_input_name == "pixel_values" else {}
    return Published(model, None, fields, {PREPROCESSOR_CONFIG: settings})


def tokenizer_files(tokenizer: Any) -> dict[Any, dict[str, Any]]:
    with scratch_folder() as folder:
        tokenizer.save_pretrained(folder)
        settings = _self_contained(json.loads((folder / TOKENIZER_CONFIG).read_bytes()))
    return {TOKENIZER_CONFIG: {key: value for key, value in settings.items() if not key.endswith(("_file", "_path"))}}


def _image_fields(settings: dict[str, Any], config: Any) -> dict[str, Any]:
    """Translate an image processor's settings. One that keeps the aspect ratio and does not crop gets a square crop."""

    def sides(size: Any) -> tuple[int, int]:
        size = {"shortest_edge": size} if isinstance(size, int) else size
        return size.get("height") or size["shortest_edge"], size.get("width") or size["shortest_edge"]

    size, channels = settings.get("size") or getattr(config, "image_size", 224), getattr(config, "num_channels", 3)
    crops = bool(settings.get("do_center_crop") and settings.get("crop_size"))
    shape, normalises = sides(settings["crop_size"] if crops else size), settings.get("do_normalize", True)
    implies_ratio = crops or "crop_pct" in settings or "max_size" in settings
    keeps_ratio = "shortest_edge" in size if isinstance(size, dict) else implies_ratio
    return {
        "shape": (channels, *shape),
        "mean": settings.get("image_mean", [0.5] * channels) if normalises else [0.0],
        "std": settings.get("image_std", [0.5] * channels) if normalises else [1.0],
        "crop": settings.get("crop_pct") or shape[0] / sides(size)[0],
        "crop_mode": "center" if keeps_ratio else "squash",
        "interpolation": "bicubic" if settings.get("resample") == BICUBIC else "bilinear",
        "resize": True,
    }
