"""Built-in architectures, and the way from a model's name to a module."""

from prunelab.models.catalogue import ModelSpec
from prunelab.models.checkpoints import read_checkpoint
from prunelab.models.opening import OpenedModel, open_model
from prunelab.models.recognition import recognise

__all__ = ["ModelSpec", "OpenedModel", "open_model", "read_checkpoint", "recognise"]
