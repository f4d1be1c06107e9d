"""A plain multi-layer perceptron over the flattened input."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn


def mlp(in_features: int, widths: Sequence[int], num_classes: int) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise([in_features, *widths]):
        layer = nn.Linear(inputs, outputs)
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], num_classes))
