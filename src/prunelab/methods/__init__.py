"""The pruning methods. Importing a method's file registers it."""

from prunelab.methods.auto import method as auto_method
from prunelab.methods.budget import Budget
from prunelab.methods.depth import bert_theseus, consensus, first_blocks, random_blocks
from prunelab.methods.job import Job
from prunelab.methods.registry import METHODS, Method, find_method
from prunelab.methods.weights import class_blind, han, obd, percentile, surgery
from prunelab.methods.weights.pruner import PercentilePruner
from prunelab.methods.width import admm_joint, dais, iterative_theseus, magnitude, random_units, recreation, thinet

__all__ = [
    "METHODS",
    "Budget",
    "Job",
    "Method",
    "PercentilePruner",
    "admm_joint",
    "auto_method",
    "bert_theseus",
    "class_blind",
    "consensus",
    "dais",
    "find_method",
    "first_blocks",
    "han",
    "iterative_theseus",
    "magnitude",
    "obd",
    "percentile",
    "random_blocks",
    "random_units",
    "recreation",
    "surgery",
    "thinet",
]
