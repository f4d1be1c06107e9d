"""Make a trained PyTorch model smaller and faster, and measure what that cost."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from prunelab.support.version import __version__ as __version__

if TYPE_CHECKING:
    from prunelab.api.evaluate import evaluate as evaluate
    from prunelab.api.export import export as export
    from prunelab.api.frontier import frontier as frontier
    from prunelab.api.frontier_folder import FrontierPoint as FrontierPoint
    from prunelab.api.frontier_folder import FrontierResult as FrontierResult
    from prunelab.api.inspect import inspect as inspect
    from prunelab.api.load_model import load_model as load_model
    from prunelab.api.predict import Prediction as Prediction
    from prunelab.api.predict import predict as predict
    from prunelab.api.probe import ProbeResult as ProbeResult
    from prunelab.api.probe import probe as probe
    from prunelab.api.prune import prune as prune
    from prunelab.api.results import ExportResult as ExportResult
    from prunelab.api.results import PruneResult as PruneResult
    from prunelab.api.results import TrainResult as TrainResult
    from prunelab.api.train import train as train
    from prunelab.artifact import Artifact as Artifact
    from prunelab.artifact import load as load
    from prunelab.data import ArrayPreprocessing as ArrayPreprocessing
    from prunelab.data import Batch as Batch
    from prunelab.data import Data as Data
    from prunelab.data import load_data as load_data
    from prunelab.methods import PercentilePruner as PercentilePruner
    from prunelab.report import write_report as write_report
    from prunelab.study import run_study as run_study
    from prunelab.support.errors import PrunelabError as PrunelabError
    from prunelab.tasks import Task as Task

# These two send usage data to their makers unless this is set before their import, which timm's may bring about.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
# OpenMP's threads spin for milliseconds while they wait, which beside other work takes the core from the thread that
# they wait for. GNU's runtime reads the first variable and LLVM's the second, once, when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("KMP_BLOCKTIME", "1")

# Each public name, and the module that defines it.
_MODULES = {
    "ArrayPreprocessing": "data",
    "Artifact": "artifact",
    "Batch": "data",
    "Data": "data",
    "ExportResult": "api.results",
    "FrontierPoint": "api.frontier_folder",
    "FrontierResult": "api.frontier_folder",
    "PercentilePruner": "methods",
    "Prediction": "api.predict",
    "ProbeResult": "api.probe",
    "PruneResult": "api.results",
    "PrunelabError": "support.errors",
    "Task": "tasks",
    "TrainResult": "api.results",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "frontier": "api.frontier",
    "inspect": "api.inspect",
    "load": "artifact",
    "load_data": "data",
    "load_model": "api.load_model",
    "predict": "api.predict",
    "probe": "api.probe",
    "prune": "api.prune",
    "run_study": "study",
    "train": "api.train",
    "write_report": "report",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `prunelab --help` should not wait for.
    if name not in _MODULES:
        raise AttributeError(f"module 'prunelab' has no attribute {name!r}")
    return getattr(import_module(f"prunelab.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
