"""Which of the original's channels each layer has kept, and which inputs the model reads, as the edits tell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor, nn

from prunelab.structure.edits import kinds
from prunelab.structure.modules.running import CONVOLUTIONS, inside

# The tensor whose axes say what a layer keeps, with the axis of its outputs and that of its inputs.
AXES = {
    "weight": (0, 1),
    "running_mean": (0, 0),
    "in_proj_weight": (1, 1),
    "weight_ih_l0": (0, 1),
    "weight_ih": (0, 1),
}


class KeptChannels(TypedDict):
    """A layer's name in the `original` model, and the numbers there of the channels that it keeps, in rising order."""

    original: str
    inputs: list[int]
    outputs: list[int]


def kept_channels(model: nn.Module, edits: Sequence[kinds.Edit]) -> dict[str, KeptChannels]:
    """Return what each layer of the edited `model` has kept. A layer that an edit put in is left out."""
    found = {}
    for name, layer in model.named_modules():
        key = next((key for key in AXES if isinstance(getattr(layer, key, None), Tensor)), None)
        if key:
            shape = getattr(layer, key).shape
            positions = [torch.arange(size) for size in shape]
            history = _History(name, key, list(shape), positions, vars(layer).get("groups", 1))
            if shape and all(map(history.undo, reversed(edits))):
                found[name] = _channels(layer, history)
    return found


@dataclass
class _History:
    """A layer's tensor as it was before the edits undone so far. `kept` has, by axis, where its entries were then."""

    name: str
    key: str
    shape: list[int]
    kept: list[Tensor]
    groups: int

    def undo(self, edit: kinds.Edit) -> bool:
        """Go back to before this edit. Return False if the layer did not exist then."""
        if isinstance(edit, kinds.KeepChannels):
            tensor, first = f"{self.name}.{self.key}".lstrip("."), self.shape[0]
            for selection in edit.selections:
                for axis in (axis for name, axis in selection.axes if name == tensor):
                    self._widen(axis, selection)
            if "groups" in edit.attributes.get(self.name, {}):
                self.groups = self.groups * self.shape[0] // first
        elif isinstance(edit, kinds.KeepInputs):
            wrapped = f"{edit.layer}.1"
            if inside(self.name, wrapped):
                self.name = edit.layer + self.name.removeprefix(wrapped)
                if self.name == edit.layer:
                    self._widen(1, edit.inputs)
        elif isinstance(edit, kinds.RemoveBlock):
            for deleted in reversed(edit.modules) if edit.how == "delete" else ():
                self._renumber(deleted)
        elif isinstance(edit, kinds.SplitLayer):
            return not inside(self.name, edit.layer)
        elif not isinstance(edit, kinds.ResizePositions | kinds.MergeTokens):
            return isinstance(edit, kinds.ReplaceLayers) and not any(inside(self.name, each) for each in edit.layers)
        return True

    def _widen(self, axis: int, selection: kinds.Selection) -> None:
        self.kept[axis], self.shape[axis] = selection.positions()[self.kept[axis]], selection.size

    def _renumber(self, deleted: str) -> None:
        *parent, place = deleted.split(".")
        path = self.name.split(".")
        if path[: len(parent)] == parent and len(path) > len(parent) and int(path[len(parent)]) >= int(place):
            path[len(parent)] = str(int(path[len(parent)]) + 1)
            self.name = ".".join(path)


def _channels(layer: nn.Module, history: _History) -> KeptChannels:
    if len(history.kept) == 1:
        outputs = inputs = history.kept[0]
    elif isinstance(layer, CONVOLUTIONS):
        # A kernel's first axis has all the channels of one side; its second has one group's of the other.
        whole = history.kept[0]
        groups = (whole // (history.shape[0] // history.groups)).unique()
        other = (groups[:, None] * history.shape[1] + history.kept[1]).ravel()
        outputs, inputs = (other, whole) if layer.transposed else (whole, other)
    elif isinstance(layer, nn.Embedding) or type(layer).__name__ == "Conv1D":
        # The second is GPT-2's Linear layer, whose matrix is transposed.
        inputs, outputs = history.kept
    else:
        outputs, inputs = (history.kept[axis] for axis in AXES[history.key])
        if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
            # Every gate has the same units.
            outputs = outputs[: layer.hidden_size]
    return {"original": history.name, "inputs": inputs.tolist(), "outputs": outputs.tolist()}


def inputs_read(edits: Sequence[kinds.Edit]) -> list[int] | None:
    """Return the positions in the flattened input that the model reads, or None if it reads them all."""
    positions = None
    for edit in edits:
        if isinstance(edit, kinds.ReplaceModel):
            positions = edit.inputs.positions() if len(edit.inputs.positions()) < edit.inputs.size else None
        elif isinstance(edit, kinds.KeepInputs):
            positions = (torch.arange(edit.inputs.size) if positions is None else positions)[edit.inputs.positions()]
    return None if positions is None else positions.tolist()
