"""The flows that the Python API and the command line share."""

from prunelab.pipeline.evaluating import evaluate
from prunelab.pipeline.exporting import export
from prunelab.pipeline.frontier_folder import FrontierPoint, FrontierResult
from prunelab.pipeline.frontiers import frontier
from prunelab.pipeline.inspecting import inspect
from prunelab.pipeline.opening import load_model
from prunelab.pipeline.predicting import Prediction, predict
from prunelab.pipeline.probing import probe
from prunelab.pipeline.pruning import prune
from prunelab.pipeline.request import check_request
from prunelab.pipeline.results import PruneResult, TrainResult
from prunelab.pipeline.training import train

__all__ = [
    "FrontierPoint",
    "FrontierResult",
    "Prediction",
    "PruneResult",
    "TrainResult",
    "check_request",
    "evaluate",
    "export",
    "frontier",
    "inspect",
    "load_model",
    "predict",
    "probe",
    "prune",
    "train",
]
