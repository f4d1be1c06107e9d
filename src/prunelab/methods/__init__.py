"""The pruning methods, and what each is written with. Importing a method's module registers it."""

from importlib import import_module

from prunelab.methods.budget import Budget, Limit
from prunelab.methods.problem import Candidate, Problem
from prunelab.methods.recovery import fine_tune
from prunelab.methods.registry import METHODS, Method, MethodOptions, find_method, register
from prunelab.methods.weights.pruner import PercentilePruner

__all__ = [
    "METHODS",
    "Budget",
    "Candidate",
    "Limit",
    "Method",
    "MethodOptions",
    "PercentilePruner",
    "Problem",
    "find_method",
    "fine_tune",
    "register",
]

# These import the names above, so they are loaded last.
MODULES = {
    "auto": ["method"],
    "depth": ["bert_theseus", "consensus.method", "controls", "scored"],
    "fresh": ["method"],
    "weights": ["magnitude", "obd", "percentile", "surgery"],
    "width": ["admm_joint", "dais", "iterative_theseus", "magnitude", "controls", "thinet"],
}
for family, modules in MODULES.items():
    for module in modules:
        import_module(f"{__name__}.{family}.{module}")
