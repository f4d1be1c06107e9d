"""Fresh weights for a model of any shape."""

from collections.abc import Collection

import torch
from torch import nn


@torch.no_grad()
def reinitialise(model: nn.Module, spared: Collection[nn.Module] = ()) -> None:
    """Reset all weights outside the `spared` modules, children first, so that a model's own scheme has the last word.

    Linear layers and convolutions that feed a rectifier get He's scale: with PyTorch's default the signal dies
    in a deep plain network. A bare parameter, such as a position embedding, keeps only its mean and deviation.
    """
    kept = {module: {k: v.clone() for k, v in module.state_dict().items()} for module in spared}
    rectified = not any(isinstance(module, nn.LayerNorm) for module in model.modules())
    for module in reversed(list(model.modules())):
        if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
            reset()
        else:
            for parameter in module.parameters(recurse=False):
                parameter.normal_(float(parameter.mean()), float(parameter.std(correction=0)))
        if rectified and isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
    for module, state in kept.items():
        module.load_state_dict(state)
