"""Built-in architectures, and the way from a model's name to a module."""

from prunelab.models.catalogue import ModelSpec, build, from_factory
from prunelab.models.checkpoints import Checkpoint, fill, mismatches, read_checkpoint
from prunelab.models.opening import OpenedModel, open_model
from prunelab.models.recognition import recognise
from prunelab.models.skeleton import parameters_on_meta

__all__ = [
    "Checkpoint",
    "ModelSpec",
    "OpenedModel",
    "build",
    "fill",
    "from_factory",
    "mismatches",
    "open_model",
    "parameters_on_meta",
    "read_checkpoint",
    "recognise",
]
