"""A `transformers` configuration: storing it, building a model of it, and finding the one that a cut model has.

No family is named here. What a setting means shows when it is lowered by one, and the model is built again.
"""

import copy
import inspect
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias
from unittest import mock

import torch
from torch import nn

from prunelab.libraries.library import Width
from prunelab.structure.modules.building import parameters_on_meta
from prunelab.structure.modules.running import device_of
from prunelab.structure.modules.tensors import named_tensors, replace_tensors, sharing_copy
from prunelab.support.console import silenced
from prunelab.support.errors import PrunelabError, first_line

Config: TypeAlias = dict[str, Any]
# A setting's name, and for a list the place in it.
Setting: TypeAlias = tuple[str, int | None]

# Settings by which a configuration can name code or weights to fetch. So can some that begin with an underscore.
REMOTE_SETTINGS = {"auto_map", "custom_pipelines", "quantization_config", "use_pretrained_backbone"}
MOST_LAYERS = 1024
# An argument of an encoder's class, which is stored with its configuration.
POOLER = "add_pooling_layer"
# A cut takes whole heads, so this stays as it is. Some families read it although their configuration lacks it.
HEAD_SIZE = "head_dim"
STAGE_SETTINGS = ("stage_names", "out_features", "out_indices")


def storable_config(config: Any) -> Config:
    stored: Config = self_contained(json.loads(config.to_json_string(use_diff=False)))
    return stored


def self_contained(value: Any, key: str = "") -> Any:
    """Return a configuration without the settings that name outside code or files. Refuse an absurd depth."""
    if isinstance(value, dict) and key not in ("id2label", "label2id"):
        remote = REMOTE_SETTINGS | {name for name in value if name.startswith("_") or name.endswith("_implementation")}
        return {name: self_contained(each, name) for name, each in value.items() if name not in remote}
    if key in ("backbone", "architecture") and isinstance(value, str) and set(value) & set(":/\\"):
        raise PrunelabError(
            f"The configuration takes its {key} from {value}, and an artifact names nothing outside it."
        )
    depths = value if isinstance(value, list) else [value]
    if key.endswith(("layers", "depths")) and any(type(depth) is int and depth > MOST_LAYERS for depth in depths):
        raise PrunelabError(f"The configuration has {key}={value}, and the limit is {MOST_LAYERS:,}.")
    return value


def build_from(kind: Any, config: Config) -> nn.Module:
    """Build a model with random weights, and without the network."""
    arguments = {POOLER: False} if config.get(POOLER) is False and POOLER in inspect.signature(kind).parameters else {}
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        model: nn.Module = kind(kind.config_class.from_dict(copy.deepcopy(config)), **arguments)
    return model


# What a configuration can express


@dataclass(frozen=True)
class Size:
    """One step down of a width: by how much it lowers each setting, and each axis of the model's tensors."""

    settings: dict[Setting, int]
    axes: Width
    # Settings that have to be stated once it changes.
    stated: Config = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    """A model's `shapes` by tensor, and the `lengths` of its lists of modules."""

    shapes: dict[str, torch.Size]
    lengths: dict[str, int]

    @classmethod
    def of(cls, model: nn.Module) -> "Layout":
        lists = {name: each for name, each in model.named_modules() if isinstance(each, nn.ModuleList | nn.Sequential)}
        shapes = {name: each.shape for name, each in model.state_dict().items()}
        return cls(shapes, {name: len(each) for name, each in lists.items()})

    def axes_lost_in(self, other: "Layout") -> Width:
        """Return by how much each axis is shorter in a model with the same tensors."""
        if self.shapes.keys() != other.shapes.keys():
            return {}
        pairs = ((name, zip(shape, other.shapes[name], strict=False)) for name, shape in self.shapes.items())
        return {(name, axis): old - new for name, sizes in pairs for axis, (old, new) in enumerate(sizes) if old != new}


@dataclass(frozen=True)
class Family:
    """What one configuration can change: the setting for the length of each list of layers, and its widths."""

    layout: Layout
    depths: dict[str, Setting]
    sizes: list[Size]


def stock_model(model: Any) -> nn.Module:
    """Return the model as its class builds it from a configuration, with the same tensors. Refuse other shapes."""
    config, plain = _fitted_config(model)
    try:
        built: Any = _on_meta(type(model), config)
    except Exception as error:  # a family rejects its settings in any way it likes
        raise PrunelabError(f"Its configuration does not allow these sizes ({first_line(error)}).") from error
    tensors = plain.state_dict()
    for name, module in built.named_modules():
        # An artifact holds plain weights, where wav2vec 2.0 has a direction and a length.
        for key, (parametrisation,) in getattr(module, "parametrizations", {}).items():
            parts = parametrisation.right_inverse(tensors.pop(f"{name}.{key}"))
            tensors |= {f"{name}.parametrizations.{key}.original{number}": each for number, each in enumerate(parts)}
    expected = Layout.of(built).shapes
    for name in {**tensors, **expected}:
        if name not in tensors or tensors[name].shape != expected.get(name):
            raise PrunelabError(f"Its configuration cannot express {name.rpartition('.')[0] or name} as it is now.")
    replace_tensors(built, tensors)
    stock: nn.Module = built.to(device_of(model)).train(model.training)
    return stock


def stock_widths(model: Any) -> list[Width]:
    """Return each width that the model's configuration can lower, by the names of the model's own tensors."""
    _, plain = _fitted_config(model)
    own = {id(tensor): name for name, tensor in named_tensors(model).items()}
    names = {name: own[id(tensor)] for name, tensor in named_tensors(plain).items()}
    by_size = (each.axes.items() for each in _family_of(model).sizes)
    return [{(names[name], axis): step for (name, axis), step in axes if name in names} for axes in by_size]


def _fitted_config(model: Any) -> tuple[Config, nn.Module]:
    """Return the configuration that is nearest to a cut model, and that model without the layers that it skips."""
    config, family, plain = storable_config(model.config), _family_of(model), sharing_copy(model)
    modules: dict[str, Any] = dict(plain.named_modules())
    for name, setting in family.depths.items():
        layers = modules.get(name)
        if layers is not None:
            for place in reversed([place for place, layer in enumerate(layers) if isinstance(layer, nn.Identity)]):
                del layers[place]
            config = _with_layers(config, setting, [_number_of(layer, place) for place, layer in enumerate(layers)])
    shapes = Layout.of(plain).shapes
    for size in family.sizes:
        known = [(name, axis) for name, axis in size.axes if name in shapes]
        for name, axis in known[:1]:
            steps = (family.layout.shapes[name][axis] - shapes[name][axis]) // size.axes[name, axis]
            config = _lowered(config, size.settings, steps) | size.stated if steps else config
    with suppress(AttributeError, NotImplementedError):
        # A smaller vocabulary may have moved it.
        padding = model.get_input_embeddings().padding_idx
        config |= {} if padding is None else {"pad_token_id": padding}
    return config, plain


def _number_of(layer: nn.Module, place: int) -> int:
    """Return the place that a layer had before others were removed, if it remembers that."""
    numbers = (getattr(each, "layer_idx", None) for each in layer.modules())
    return next((each for each in numbers if isinstance(each, int)), place)


def _family_of(model: Any) -> Family:
    kind: Any = type(model)
    return _probed(kind, json.dumps(storable_config(model.config)))


@lru_cache(maxsize=4)
def _probed(kind: Any, stored: str) -> Family:
    config = json.loads(stored)
    whole = Layout.of(_on_meta(kind, config))

    def layout_with(changed: Config) -> Layout:
        with suppress(Exception):  # a family rejects its settings in any way it likes
            return Layout.of(_on_meta(kind, changed))
        return whole

    names = kind.config_class.attribute_map
    heads, hidden, head_size = (names.get(key, key) for key in ("num_attention_heads", "hidden_size", HEAD_SIZE))
    depths: dict[str, Setting] = {}
    steps: list[tuple[dict[Setting, int], Config]] = []
    stated: Config = {}
    if type(config.get(heads)) is int and type(config.get(hidden)) is int:
        stated = {head_size: config.get(head_size) or config[hidden] // config[heads]}
    for setting, value in _whole_numbers(config):
        if setting[0].endswith(("layers", "depths", "n_layer")):
            fewer = layout_with(_with_layers(config, setting, list(range(value - 1)))).lengths
            depths |= {
                name: setting for name, length in fewer.items() if length + 1 == whole.lengths.get(name) == value
            }
        elif setting[0] not in (heads, hidden, head_size) or not stated:
            steps.append(({setting: 1}, {}))
    if stated:
        # The first that works is taken. Where the heads share out the hidden size, as in BERT, the two go together.
        together: dict[Setting, int] = {(heads, None): 1, (hidden, None): stated[head_size]}
        steps += [({(heads, None): 1}, stated), (together, {}), ({(hidden, None): 1}, stated)]

    sizes: list[Size] = []
    for settings, extra in steps:
        axes = whole.axes_lost_in(layout_with(_lowered(config, settings, 1) | extra))
        is_new = not any(axes.keys() & each.axes.keys() for each in sizes)
        if axes and is_new and min(axes.values()) > 0:
            sizes.append(Size(settings, axes, extra))
    return Family(whole, depths, sizes)


def _whole_numbers(config: Config) -> Iterator[tuple[Setting, int]]:
    """Yield the settings that may be sizes, with their values."""
    for key, value in config.items():
        for place, each in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if type(each) is int and each > 1 and not key.endswith("_id"):
                yield (key, place), each


def _lowered(config: Config, settings: dict[Setting, int], steps: int) -> Config:
    config = copy.deepcopy(config)
    for (key, place), step in settings.items():
        if place is None:
            config[key] -= steps * step
        else:
            config[key][place] -= steps * step
    return config


def _with_layers(config: Config, setting: Setting, kept: list[int]) -> Config:
    """Return the configuration with only these of its layers. Some list a type of attention for each."""
    key, place = setting
    depth = config[key] if place is None else config[key][place]
    if place is None and len(config.get("layer_types") or ()) == depth > max(kept, default=0):
        config = config | {"layer_types": [config["layer_types"][number] for number in kept]}
    if depth > len(kept):
        # These name a backbone's stages, and are made anew where they are missing.
        config = {name: each for name, each in config.items() if name not in STAGE_SETTINGS}
    return _lowered(config, {setting: 1}, depth - len(kept))


def _on_meta(kind: Any, config: Config) -> nn.Module:
    with silenced(), torch.random.fork_rng([]), parameters_on_meta():
        return build_from(kind, config)
