"""The built-in architectures: MLPs, the CIFAR ResNets and the packet classifiers."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from prunelab.structure.modules.building import require_within_limit

# PyTorch's small default weights leave magnitudes to say what was learnt, but lose the signal beyond this depth.
MOST_LAYERS_AT_DEFAULT = 3


def mlp(in_features: int, widths: Sequence[int], num_classes: int) -> nn.Sequential:
    sizes = list(pairwise([in_features, *widths, num_classes]))
    require_within_limit(sum((inputs + 1) * outputs for inputs, outputs in sizes))
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in sizes:
        layer = nn.Linear(inputs, outputs)
        if len(widths) > MOST_LAYERS_AT_DEFAULT:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


# The CIFAR ResNets of He et al. 2016 (arXiv:1512.03385, section 4.2), with parameter-free shortcuts.

DEPTHS = (20, 32, 44, 56, 110)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.stride = stride
        # A padding module, not a literal, so that a cut can resize it.
        added = (outputs - inputs) // 2
        self.shortcut = nn.ZeroPad3d((0, 0, 0, 0, added, added)) if added else None

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(relu(self.bn1(self.conv1(x)), inplace=True)))
        if self.shortcut is not None:
            x = self.shortcut(x[:, :, :: self.stride, :: self.stride])
        return relu(branch + x, inplace=True)


class CifarResNet(nn.Module):
    def __init__(self, depth: int, num_classes: int = 10, in_chans: int = 3) -> None:
        super().__init__()

        def stage(inputs: int, width: int, stride: int) -> nn.Sequential:
            first = BasicBlock(inputs, width, stride)
            return nn.Sequential(first, *(BasicBlock(width, width, 1) for _ in range((depth - 2) // 6 - 1)))

        self.depth = depth
        self.conv1 = nn.Conv2d(in_chans, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = stage(16, 16, 1)
        self.layer2 = stage(16, 32, 2)
        self.layer3 = stage(32, 64, 2)
        self.linear = nn.Linear(64, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = relu(self.bn1(self.conv1(x)), inplace=True)
        x = self.layer3(self.layer2(self.layer1(x)))
        logits: Tensor = self.linear(x.mean((2, 3)))
        return logits


# The packet classifiers of Broggi et al. 2025: 27 hidden layers, each one unit wider than the last.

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
