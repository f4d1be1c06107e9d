"""The pruning methods. Importing a method's file registers it."""

from prunelab.methods.budget import Budget
from prunelab.methods.depth import consensus, first_blocks, random_blocks
from prunelab.methods.job import Job
from prunelab.methods.registry import METHODS, Method, find_method
from prunelab.methods.width import magnitude, random_units, recreation, thinet

__all__ = [
    "METHODS",
    "Budget",
    "Job",
    "Method",
    "consensus",
    "find_method",
    "first_blocks",
    "magnitude",
    "random_blocks",
    "random_units",
    "recreation",
    "thinet",
]
