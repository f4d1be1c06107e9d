"""What a model's outputs mean: one file for each kind."""

from prunelab.tasks.classify import Classify
from prunelab.tasks.detect import Detect
from prunelab.tasks.embed import Embed
from prunelab.tasks.generate import Generate
from prunelab.tasks.match import Match
from prunelab.tasks.task import Task

__all__ = ["Classify", "Detect", "Embed", "Generate", "Match", "Task"]
