"""Bring a signal back that a cut has killed, so that fine-tuning has a gradient to follow.

Without normalisation, each cut layer passes on only a share of what it did. Over dozens of layers that leaves
nothing, and the model would predict one class however long it trained.
"""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from prunelab.data.batch import Inputs
from prunelab.structure.edits.kinds import KeepChannels
from prunelab.structure.modules.running import WEIGHT_LAYERS, infer

# The signal counts as dead if the logits vary with the input less than this share of the original's.
DEAD = 0.01


@torch.no_grad()
def revive_signal(model: nn.Module, original: nn.Module, edit: KeepChannels, inputs: Inputs) -> bool:
    """Give each layer's units their original mean and deviation if the signal is dead, and return whether it was."""
    if not infer(model, inputs).std(0).mean() < DEAD * infer(original, inputs).std(0).mean():
        return False
    kept = {name: selection.positions() for selection in edit.selections for name, axis in selection.axes if axis == 0}
    targets: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    names = {module: name for name, module in original.named_modules()}

    def remember(layer: nn.Module, _: object, output: Tensor) -> None:
        rows = kept.get(f"{names[layer]}.weight", slice(None))
        deviation, mean = torch.std_mean(_by_unit(layer, output), 0)
        targets[model.get_submodule(names[layer])] = deviation[rows], mean[rows]

    def rescale(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(_by_unit(layer, output), 0)
        wanted_deviation, wanted_mean = targets[layer]
        factor = (wanted_deviation / deviation).where(deviation > 1e-6 * mean.abs() + 1e-12, 1.0)
        layer.get_parameter("weight").movedim(0, -1).mul_(factor)
        if isinstance(bias := layer.bias, Tensor):
            bias.copy_((bias - mean) * factor + wanted_mean)
        rescaled: Tensor = layer.forward(*given)
        return rescaled

    for network, hook in ((original, remember), (model, rescale)):
        with ExitStack() as hooks:
            for layer in network.modules():
                if isinstance(layer, WEIGHT_LAYERS) and not getattr(layer, "transposed", False):
                    hooks.enter_context(layer.register_forward_hook(hook))
            infer(network, inputs)
    return True


def _by_unit(layer: nn.Module, output: Tensor) -> Tensor:
    return (output if isinstance(layer, nn.Linear) else output.movedim(1, -1)).flatten(0, -2)
