"""A plain multi-layer perceptron over the flattened input."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from prunelab.models.skeleton import require_within_limit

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
