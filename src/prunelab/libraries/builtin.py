"""The built-in architectures: MLPs, the CIFAR ResNets and the packet classifiers."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from prunelab.libraries.classifiers import ClassifierLibrary, channels_of
from prunelab.libraries.library import Argument, ModelSpec
from prunelab.structure.modules.building import require_within_limit
from prunelab.support.errors import PrunelabError

# PyTorch's small default weights leave magnitudes to say what was learnt, but lose the signal beyond this depth.
MOST_LAYERS_AT_DEFAULT = 3
MLP_NAME = re.compile(r"mlp:[1-9]\d{0,6}(,[1-9]\d{0,6}){0,999}")
RESNET_DEPTHS = {f"resnet{depth}": depth for depth in (20, 32, 44, 56, 110)}
PACKET_WIDTHS = {"ids-small": 75, "ids-big": 175}
PACKET_DEPTH = 27
# Sizes for a model that is opened without data or weights: those of MNIST, CIFAR-10 and the packets' paper.
MLP_SHAPE = (1, 28, 28)
RESNET_SHAPE = (3, 32, 32)
PACKET_SHAPE = (1515,)
USUAL_CLASSES = 10
OTHER_CLASSES = {"ids-small": 5}


class Builtin(ClassifierLibrary):
    prefix = "mlp:"

    @property
    def forms(self) -> list[str]:
        return [*RESNET_DEPTHS, *PACKET_WIDTHS, "mlp:WIDTHS"]

    def has_name(self, name: str) -> bool:
        return name in RESNET_DEPTHS or name in PACKET_WIDTHS or name.startswith(self.prefix)

    def check_name(self, name: str) -> None:
        if name.startswith("mlp") and not MLP_NAME.fullmatch(name):
            raise PrunelabError(f"{name!r} does not give the hidden widths. Write mlp:300 or mlp:256,128.")

    def create(self, name: str, arguments: dict[str, Any]) -> nn.Module:
        if name in RESNET_DEPTHS:
            return CifarResNet(RESNET_DEPTHS[name], **arguments)
        if name in PACKET_WIDTHS:
            return intrusion_detector(PACKET_WIDTHS[name], **arguments)
        widths = [int(width) for width in name.removeprefix(self.prefix).split(",")]
        return mlp(widths=widths, **arguments)

    def usual_inputs(self, name: str) -> dict[str, Any]:
        if name in RESNET_DEPTHS:
            return {"shape": RESNET_SHAPE}
        return {"shape": PACKET_SHAPE if name in PACKET_WIDTHS else MLP_SHAPE}

    def arguments_for(self, name: str, shape: tuple[int, ...], classes: int | None) -> dict[Argument, int]:
        classes = classes or OTHER_CLASSES.get(name, USUAL_CLASSES)
        if name in RESNET_DEPTHS:
            return {"num_classes": classes, "in_chans": channels_of(shape)}
        return {"num_classes": classes, "in_features": math.prod(shape)}

    def made(self, model: nn.Module) -> bool:
        return isinstance(model, CifarResNet | IntrusionDetector) or type(model) is nn.Sequential

    def candidates(self, model: nn.Module, shape: tuple[int, ...], classes: int) -> Iterator[ModelSpec]:
        if isinstance(model, CifarResNet):
            yield ModelSpec(name=f"resnet{model.depth}", arguments={"num_classes": classes, "in_chans": shape[0]})
        elif isinstance(model, IntrusionDetector):
            for name in PACKET_WIDTHS:
                yield ModelSpec(name=name, arguments={"num_classes": classes, "in_features": shape[0]})
        else:
            layers = [layer for layer in cast(nn.Sequential, model) if isinstance(layer, nn.Linear)]
            if len(layers) > 1:
                name = self.prefix + ",".join(str(layer.out_features) for layer in layers[:-1])
                yield ModelSpec(name=name, arguments={"num_classes": classes, "in_features": layers[0].in_features})

    def has_class_head(self, model: nn.Module) -> bool:
        # A plain Sequential may just as well be a user's regression.
        return type(model) in (CifarResNet, IntrusionDetector)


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
    for i in range(PACKET_DEPTH):
        model.extend([nn.Linear(width + i, width + i + 1), nn.LeakyReLU(), nn.Dropout(0.0002)])
    model.append(nn.Linear(width + PACKET_DEPTH, num_classes))
    model.reset_parameters()
    return model
