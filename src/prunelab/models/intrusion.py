"""The packet classifiers of Broggi et al. 2025: 27 hidden layers, each one unit wider than the last."""

import torch
from torch import nn

WIDTHS = {"ids-small": 75, "ids-big": 175}
DEPTH = 27


class IntrusionDetector(nn.Sequential):
    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start the hidden layers near the identity. With PyTorch's default, no signal gets through 27 of them."""
        first, *hidden, head = (layer for layer in self if isinstance(layer, nn.Linear))
        first.reset_parameters()
        head.reset_parameters()
        for layer in hidden:
            layer.weight.normal_(0, 0.1 / layer.in_features**0.5).diagonal().add_(1)
            layer.bias.zero_()


def intrusion_detector(width: int, in_features: int, num_classes: int) -> IntrusionDetector:
    model = IntrusionDetector(nn.Linear(in_features, width))
    for i in range(DEPTH):
        model.extend([nn.Linear(width + i, width + i + 1), nn.LeakyReLU(), nn.Dropout(0.0002)])
    model.append(nn.Linear(width + DEPTH, num_classes))
    model.reset_parameters()
    return model
