"""What a model's outputs mean: one file for each kind."""

from prunelab.tasks.classify import Classify
from prunelab.tasks.task import Task

__all__ = ["Classify", "Task"]
