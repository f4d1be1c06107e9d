"""The targets by name."""

from torch import nn

from prunelab.errors import unknown
from prunelab.targets.c.target import C
from prunelab.targets.deployed import Deployed
from prunelab.targets.onnx_runtime.target import OnnxRuntime
from prunelab.targets.target import Target, TimedTarget
from prunelab.targets.timing import LatencyOptions

# The first is the default.
TARGETS: dict[str, type[Target]] = {target.name: target for target in (OnnxRuntime, C)}


def provider_of(kind: str, chosen: Target) -> Target | None:
    """The target that measures a kind of budget: the chosen one if it can, or else the first that can."""
    if kind in chosen.resources:
        return chosen
    return next((target(chosen.timing) for target in TARGETS.values() if kind in target.resources), None)


def as_shipped(model: nn.Module, deployed: Deployed) -> nn.Module:
    """What gives a model's scores: the model itself, or its export if that is int8."""
    if deployed.quantization is None:
        return model
    return find_target(deployed.quantization.target)(LatencyOptions()).shipped(deployed)


def timer_for(target: Target) -> TimedTarget:
    """The target itself, or the default one if it cannot be timed on this machine."""
    return target if isinstance(target, TimedTarget) else OnnxRuntime(target.timing)


def find_target(name: str) -> type[Target]:
    key = name.strip().lower().replace("_", "-")
    if key not in TARGETS:
        raise unknown("target", name, TARGETS)
    return TARGETS[key]
