"""Where a cut model's weights were in the original."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from prunelab.structure.edits.kinds import Edit, KeepChannels, ReplaceLayers, SplitLayer
from prunelab.structure.graph.linear_ops import Owner


@dataclass(frozen=True)
class Origin:
    """A weight's `owner` in the original, which had `width` outputs.

    `channels` has the original output that each entry of the weight's first two axes feeds. Its second axis has
    length 1 unless the convolution is transposed.
    """

    owner: Owner
    width: int
    channels: Tensor

    @classmethod
    def of(cls, owner: Owner) -> "Origin":
        module, (first, second) = owner[0], getattr(*owner).shape[:2]
        if getattr(module, "transposed", False) is not True:
            return cls(owner, first, torch.arange(first)[:, None])
        groups = vars(module)["groups"]
        by_group = torch.arange(groups * second).view(groups, second)
        return cls(owner, groups * second, by_group.repeat_interleave(first // groups, 0))

    @property
    def outputs(self) -> Tensor:
        """The original's outputs that are kept."""
        outputs: Tensor = self.channels.unique()
        return outputs

    def narrowed(self, axis: int, kept: Tensor) -> "Origin":
        if axis > 1 or self.channels.shape[axis] == 1:
            return self
        return replace(self, channels=self.channels.index_select(axis, kept))


def origins_in(original: nn.Module) -> dict[Owner, Origin]:
    """Return each matrix and kernel of a model as its own origin."""
    owners = [(m, key) for m in original.modules() for key, p in m.named_parameters(recurse=False) if p.ndim > 1]
    return {owner: Origin.of(owner) for owner in owners}


def follow(edit: Edit, model: nn.Module, origins: dict[Owner, Origin]) -> nn.Module:
    """Apply an edit to the model, and bring its `origins` up to date in place."""
    for selection in edit.selections if isinstance(edit, KeepChannels) else ():
        for name, axis in selection.axes:
            path, _, key = name.rpartition(".")
            owner = (model.get_submodule(path), key)
            origin = origins.get(owner)
            if origin:
                origins[owner] = origin.narrowed(axis, selection.positions())
    replaced = {name: model.get_submodule(name) for name in _replaced_layers(edit)}
    model = edit.apply(model)
    for name, layer in replaced.items():
        origin = origins.pop((layer, "weight"), None)
        if origin:
            origins[model.get_submodule(name), "weight"] = origin
    return model


def _replaced_layers(edit: Edit) -> list[str]:
    """Name the layers in whose place the edit puts a module that should give the same outputs."""
    if isinstance(edit, ReplaceLayers):
        return [name for name, layer in edit.layers.items() if layer]
    return [edit.layer] if isinstance(edit, SplitLayer) else []
