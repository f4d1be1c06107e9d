"""The manifests of modules that prunelab has handed out.

A user who passes `result.model` or `load(...).model` back as a bare module keeps its edits and its splits.
"""

from weakref import WeakKeyDictionary

from torch import nn

from prunelab.artifact.manifest import Manifest

RETURNED: WeakKeyDictionary[nn.Module, Manifest] = WeakKeyDictionary()
