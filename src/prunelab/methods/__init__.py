"""The pruning methods. Importing a method's file registers it."""

from prunelab.methods.budget import Budget
from prunelab.methods.depth import consensus, first_blocks, random_blocks
from prunelab.methods.job import Job
from prunelab.methods.registry import METHODS, Method, find_method

__all__ = [
    "METHODS",
    "Budget",
    "Job",
    "Method",
    "consensus",
    "find_method",
    "first_blocks",
    "random_blocks",
]
