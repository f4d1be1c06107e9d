"""ONNX Runtime as a target."""

from prunelab.targets.latency import Latency
from prunelab.targets.target import Target


class OnnxRuntime(Target):
    name = "onnxruntime"
    resources = {"latency": Latency}  # noqa: RUF012
