"""Edits: plain data that changes a model's shape. Each addresses the model that the one before left."""

import math
from itertools import pairwise
from typing import Annotated, Literal, TypeAlias

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import interpolate

from prunelab.data.stored import StoredSettings
from prunelab.structure.edits.layers import CompareInputs, MergingBlocks, SelectInputs, can_merge, can_split, factors_of
from prunelab.structure.modules.tensors import named_tensors, replace_tensors
from prunelab.support.errors import PrunelabError

MOST_WIDTH = 2**24
How: TypeAlias = Literal["identity", "delete", "branch"]
# By module and name, size attributes such as `out_features`.
Attributes: TypeAlias = dict[str, dict[str, int | tuple[int, ...]]]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class RemoveBlock(_Record):
    """Take a residual block out, in one of three ways.

    `identity` puts nn.Identity in its place. `delete` takes it out of its Sequential or ModuleList, which
    renumbers the later entries. `branch` is for a sum written in the parent's forward: the modules of the
    branch become identities, and the last of them gives zeros.
    """

    kind: Literal["remove_block"] = "remove_block"
    modules: tuple[str, ...] = Field(min_length=1)
    how: How = "identity"

    def apply(self, model: nn.Module) -> nn.Module:
        for name in self.modules:
            module = submodule(model, name)
            path, _, key = name.rpartition(".")
            parent = model.get_submodule(path)
            if self.how != "delete":
                zeros = self.how == "branch" and name == self.modules[-1]
                replacement = nn.Threshold(math.inf, 0.0) if zeros else nn.Identity()
                parent.add_module(key, replacement.train(module.training))
            elif isinstance(parent, nn.Sequential | nn.ModuleList) and key.isdigit():
                owner = model.get_submodule(path.rpartition(".")[0])
                if vars(owner).get("num_layers") == len(parent):
                    vars(owner)["num_layers"] -= 1
                del parent[list(parent).index(module)]
            else:
                raise PrunelabError(f"{name} is not an entry of a list of modules, so it cannot be deleted.")
        return model


class Selection(_Record):
    """The positions to `keep`, as in "0-3,7", on each of `axes`: a tensor's name and a dimension of this `size`."""

    size: int = Field(ge=1)
    keep: str = Field(pattern=r"^\d{1,10}(-\d{1,10})?(,\d{1,10}(-\d{1,10})?)*$")
    axes: tuple[tuple[str, NonNegativeInt], ...] = ()

    @classmethod
    def of(cls, kept: np.ndarray, axes: list[tuple[str, int]]) -> "Selection":
        runs = np.diff(kept, prepend=False, append=False).nonzero()[0].reshape(-1, 2)
        keep = ",".join(f"{start}-{end - 1}" if end - start > 1 else str(start) for start, end in runs)
        return cls(size=len(kept), keep=keep, axes=tuple(axes))

    def positions(self) -> Tensor:
        runs = [(int(run.split("-")[0]), int(run.split("-")[-1]) + 1) for run in self.keep.split(",")]
        bounds = [0, *(bound for run in runs for bound in run), self.size]
        if bounds != sorted(bounds) or any(start == end for start, end in runs):
            owner = self.axes[0][0] if self.axes else "the input"
            raise PrunelabError(f"The channels to keep of {owner} are not rising numbers below {self.size}.")
        return torch.cat([torch.arange(*run) for run in runs])


class KeepChannels(_Record):
    """Narrow tensors, and lower the whole-number attributes in which modules remember their sizes."""

    kind: Literal["keep_channels"] = "keep_channels"
    selections: tuple[Selection, ...]
    attributes: Attributes = {}

    def apply(self, model: nn.Module) -> nn.Module:
        tensors, narrowed = named_tensors(model), dict[str, Tensor]()
        for selection in self.selections:
            positions = None
            for name, axis in selection.axes:
                tensor = narrowed.get(name, tensors.get(name))
                if tensor is None or tensor.shape[axis : axis + 1] != (selection.size,):
                    raise PrunelabError(f"The model has no tensor {name} with {selection.size} along axis {axis}.")
                # Expand the ranges only once the size is known to be a real one, which bounds the list.
                positions = selection.positions() if positions is None else positions
                narrowed[name] = tensor.detach().index_select(axis, positions.to(tensor.device))
        replace_tensors(model, narrowed)
        _shrink_attributes(model, self.attributes)
        for module in model.modules():
            # PyTorch has no nested kernel for an odd number of heads, and checks that only in the constructor.
            if isinstance(module, nn.TransformerEncoder) and any(map(_has_odd_heads, module.modules())):
                module.use_nested_tensor = False
        return model


def _has_odd_heads(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) and module.num_heads % 2 == 1


def _shrink_attributes(model: nn.Module, attributes: Attributes) -> None:
    for path, values in attributes.items():
        stored = vars(submodule(model, path) if path else model)
        for name, value in values.items():
            if name.startswith("_") or not _is_smaller_size(value, stored.get(name)):
                raise PrunelabError(f"{path or 'The model'} has no size {name} that can shrink to {value}.")
            stored[name] = value


def _is_smaller_size(new: int | tuple[int, ...], old: object) -> bool:
    if isinstance(new, int):
        return type(old) is int and (new == old or 0 <= new < old)
    return isinstance(old, tuple | list) and len(old) == len(new) and all(map(_is_smaller_size, new, old))


class LinearLayer(_Record):
    type: Literal["linear"] = "linear"
    in_features: PositiveInt
    out_features: PositiveInt


class ReplaceLayers(_Record):
    """Put a new layer, untrained, in the place of each named module. None stands for nn.Identity."""

    kind: Literal["replace_layers"] = "replace_layers"
    layers: dict[str, LinearLayer | None]

    def apply(self, model: nn.Module) -> nn.Module:
        for name, layer in self.layers.items():
            old = submodule(model, name)
            like = next(old.parameters(), torch.empty(0))
            new: nn.Module = nn.Identity()
            if layer:
                new = nn.Linear(layer.in_features, layer.out_features, device=like.device, dtype=like.dtype)
            model.set_submodule(name, new.train(old.training))
        return model


class KeepInputs(_Record):
    """Narrow a Linear layer to some of its inputs, and put a layer that selects those before it."""

    kind: Literal["keep_inputs"] = "keep_inputs"
    layer: str
    inputs: Selection

    def apply(self, model: nn.Module) -> nn.Module:
        layer = submodule(model, self.layer)
        if not isinstance(layer, nn.Linear) or layer.in_features != self.inputs.size:
            raise PrunelabError(f"{self.layer} is not a Linear layer with {self.inputs.size} inputs.")
        positions = self.inputs.positions()
        narrowed = layer.weight.detach().index_select(1, positions.to(layer.weight.device))
        layer.weight, layer.in_features = nn.Parameter(narrowed, layer.weight.requires_grad), len(positions)
        select = SelectInputs(positions if narrowed.is_meta else positions.to(narrowed.device))
        model.set_submodule(self.layer, nn.Sequential(select, layer).train(layer.training))
        return model


class ReplaceModel(StoredSettings):
    """Put an untrained ReLU network, which reads `inputs` of the flattened input, in the place of the whole model.

    With `comparisons`, its first layer gets only their results. Each is a place among those inputs, and a threshold.
    """

    newer_fields = ("comparisons",)
    kind: Literal["replace_model"] = "replace_model"
    inputs: Selection
    widths: tuple[Annotated[int, Field(ge=1, le=MOST_WIDTH)], ...] = Field(min_length=1, max_length=1000)
    comparisons: tuple[tuple[NonNegativeInt, FiniteFloat], ...] = ()

    def apply(self, model: nn.Module) -> nn.Module:
        if self.inputs.size > MOST_WIDTH:
            raise PrunelabError(f"A new network may have at most {MOST_WIDTH:,} inputs.")
        positions, like = self.inputs.positions(), next(model.parameters(), torch.empty(0))
        layers: list[nn.Module] = [nn.Flatten()]
        if len(positions) < self.inputs.size:
            layers.append(SelectInputs(positions))
        if self.comparisons:
            indices, thresholds = zip(*self.comparisons, strict=True)
            if max(indices) >= len(positions):
                raise PrunelabError(f"The network reads {len(positions)} inputs, so it cannot compare {max(indices)}.")
            layers.append(CompareInputs(torch.tensor(indices), torch.tensor(thresholds)))
        for inputs, outputs in pairwise([len(self.comparisons) or len(positions), *self.widths]):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        network = nn.Sequential(*layers[:-1]).train(model.training)
        return network if next(network.parameters()).is_meta else network.to(like)


class ResizePositions(_Record):
    """Resample position embeddings to a smaller grid of patches, and lower the sizes that modules remember.

    Each tensor is (1, tokens, channels). The tokens before the grid's, such as a class token, stay as they are.
    """

    kind: Literal["resize_positions"] = "resize_positions"
    tensors: tuple[str, ...]
    before: tuple[PositiveInt, PositiveInt]
    after: tuple[PositiveInt, PositiveInt]
    attributes: Attributes = {}

    def apply(self, model: nn.Module) -> nn.Module:
        tensors, patches, resampled = named_tensors(model), math.prod(self.before), {}
        for name in self.tensors:
            old = tensors.get(name)
            if old is None or old.ndim != 3 or old.shape[1] < patches or not _is_smaller_size(self.after, self.before):
                raise PrunelabError(
                    f"The model has no positions {name} that can go from {self.before} to {self.after}."
                )
            grid = old.detach()[:, -patches:].mT.unflatten(2, self.before).float()
            grid = interpolate(grid, self.after, mode="bicubic", antialias=True).flatten(2).mT
            resampled[name] = torch.cat([old.detach()[:, :-patches], grid.to(old.dtype)], 1)
        replace_tensors(model, resampled)
        _shrink_attributes(model, self.attributes)
        return model


class SplitLayer(_Record):
    """Put two factors in a Linear layer's or convolution's place: its window onto `rank` channels, and a mix of those.

    Their product is the nearest of that rank to the weight, with each output's weights scaled to one length.
    """

    kind: Literal["split_layer"] = "split_layer"
    layer: str
    rank: PositiveInt

    def apply(self, model: nn.Module) -> nn.Module:
        layer = submodule(model, self.layer)
        if not can_split(layer, self.rank):
            raise PrunelabError(f"{self.layer} is not a layer that can be split at rank {self.rank}.")
        model.set_submodule(self.layer, factors_of(layer, self.rank))
        return model


class MergeTokens(_Record):
    """Have a Sequential of transformer blocks merge its tokens, all but the first `prefix`, to the share `kept`."""

    kind: Literal["merge_tokens"] = "merge_tokens"
    blocks: str
    kept: float = Field(ge=0.5, lt=1)
    prefix: NonNegativeInt

    def apply(self, model: nn.Module) -> nn.Module:
        blocks = submodule(model, self.blocks)
        if not can_merge(blocks):
            raise PrunelabError(f"{self.blocks} is not a Sequential of blocks between which tokens can be merged.")
        model.set_submodule(self.blocks, MergingBlocks.of(blocks, self.kept, self.prefix))
        return model


Edit: TypeAlias = Annotated[
    RemoveBlock | KeepChannels | ReplaceLayers | KeepInputs | ReplaceModel | ResizePositions | SplitLayer | MergeTokens,
    Field(discriminator="kind"),
]


def selections_of(edit: Edit) -> tuple[Selection, ...]:
    if isinstance(edit, KeepChannels):
        return edit.selections
    return (edit.inputs,) if isinstance(edit, KeepInputs | ReplaceModel) else ()


def submodule(model: nn.Module, name: str) -> nn.Module:
    """Look a name up among registered modules only: a stored name must not reach other attributes."""
    module: nn.Module | None = model
    for key in name.split("."):
        module = None if module is None else module._modules.get(key)
    if module is None:
        raise PrunelabError(f"The model has no module {name!r}.")
    return module
