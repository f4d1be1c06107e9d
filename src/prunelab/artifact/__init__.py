"""A model with all that it takes to use it, and its form on disk."""

from prunelab.artifact.artifact import Artifact, load
from prunelab.artifact.folder import is_artifact
from prunelab.artifact.manifest import Baseline, Manifest
from prunelab.artifact.model import Model

__all__ = ["Artifact", "Baseline", "Manifest", "Model", "is_artifact", "load"]
