"""The manifests of modules that prunelab has handed out.

A user who passes `result.model` or `load(...).model` back as a bare module keeps its edits and its splits.
"""

from weakref import WeakKeyDictionary

from torch import nn

from prunelab.artifact.manifest import Manifest

RETURNED: WeakKeyDictionary[nn.Module, Manifest] = WeakKeyDictionary()
# Models that were built here without weights, each with the sum of those that it started with.
UNTRAINED: WeakKeyDictionary[nn.Module, float] = WeakKeyDictionary()
# The same for published weights that were given a random head.
NEW_HEAD: WeakKeyDictionary[nn.Module, float] = WeakKeyDictionary()


def sum_of_weights(model: nn.Module) -> float:
    return sum(float(parameter.detach().cpu().double().numpy().sum()) for parameter in model.parameters())
