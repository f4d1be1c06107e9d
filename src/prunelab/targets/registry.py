"""The targets by name."""

from prunelab.targets.c.target import C
from prunelab.targets.onnx_runtime.target import OnnxRuntime
from prunelab.targets.target import Target

TARGETS: dict[str, type[Target]] = {target.name: target for target in (OnnxRuntime, C)}
