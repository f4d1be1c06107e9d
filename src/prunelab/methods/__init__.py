"""The pruning methods. Importing a method's module registers it."""

from importlib import import_module

from prunelab.methods.registry import METHODS, Method, find_method
from prunelab.methods.weights.pruner import PercentilePruner

__all__ = ["METHODS", "Method", "PercentilePruner", "find_method"]

MODULES = {
    "auto": ["method"],
    "depth": ["bert_theseus.method", "consensus.method", "first_blocks", "random_blocks"],
    "fresh": ["method"],
    "weights": ["class_blind", "han", "obd", "percentile", "surgery"],
    "width": ["admm_joint", "dais", "iterative_theseus", "magnitude", "random_units", "recreation", "thinet.method"],
}
for family, modules in MODULES.items():
    for module in modules:
        import_module(f"{__name__}.{family}.{module}")
