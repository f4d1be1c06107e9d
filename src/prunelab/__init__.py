"""Make a trained PyTorch model smaller and faster, and measure what that cost."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prunelab.artifact import Artifact, load
    from prunelab.data import ArrayPreprocessing, Batch, Data, load_data
    from prunelab.errors import PrunelabError
    from prunelab.methods import PercentilePruner
    from prunelab.pipeline import evaluate, export, frontier, inspect, load_model, predict, probe, prune, train
    from prunelab.report import write_report
    from prunelab.study import run_study
    from prunelab.tasks import Task

# These two send usage data to their makers unless this is set before their import, which timm's may bring about.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
# OpenMP's threads spin for milliseconds while they wait, which beside other work takes the core from the thread that
# they wait for. GNU's runtime reads the first variable and LLVM's the second, once, when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("KMP_BLOCKTIME", "1")

__version__ = "0.1.0"

__all__ = [
    "ArrayPreprocessing",
    "Artifact",
    "Batch",
    "Data",
    "PercentilePruner",
    "PrunelabError",
    "Task",
    "evaluate",
    "export",
    "frontier",
    "inspect",
    "load",
    "load_data",
    "load_model",
    "predict",
    "probe",
    "prune",
    "run_study",
    "train",
    "write_report",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `prunelab --help` should not wait for.
    if name in __all__:
        for package in ("errors", "data", "tasks", "artifact", "pipeline", "methods", "study", "report"):
            module = import_module(f"prunelab.{package}")
            if name in module.__all__:
                return getattr(module, name)
    raise AttributeError(f"module 'prunelab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
