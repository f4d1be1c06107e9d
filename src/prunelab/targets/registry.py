"""The targets by name."""

from os import PathLike
from pathlib import Path

from torch import nn

from prunelab.artifact.quantization import Quantization
from prunelab.errors import unknown
from prunelab.targets.c.target import C
from prunelab.targets.converting import FileTarget
from prunelab.targets.deployed import Deployed
from prunelab.targets.executorch import ExecuTorch
from prunelab.targets.litert.target import LiteRT
from prunelab.targets.onnx_runtime.target import OnnxRuntime
from prunelab.targets.openvino.target import OpenVino
from prunelab.targets.probing.target import device_of
from prunelab.targets.target import Target, TimedTarget
from prunelab.targets.tflite_micro.target import TfliteMicro
from prunelab.targets.timing import LatencyOptions

# The first is the default.
TARGETS: dict[str, type[Target]] = {
    target.name: target for target in (OnnxRuntime, C, ExecuTorch, OpenVino, LiteRT, TfliteMicro)
}


def provider_of(kind: str, chosen: Target) -> Target | None:
    """The target that measures a kind of budget: the chosen one if it can, or else the first that can."""
    if kind in chosen.resources:
        return chosen
    return next((target(chosen.timing) for target in TARGETS.values() if kind in target.resources), None)


def as_shipped(model: nn.Module, deployed: Deployed, target: Target | None = None) -> nn.Module:
    """What gives a model's scores: the model itself, or if that is int8 its export, by default for its own target."""
    if deployed.quantization is None:
        return model
    return (target or target_of(deployed.quantization)(LatencyOptions())).shipped(deployed)


def target_of(quantization: Quantization | None) -> type[Target]:
    """The one that a model was quantised for, or the default. An artifact cannot name a file here."""
    if quantization and quantization.target not in TARGETS:
        raise unknown("target", quantization.target, TARGETS)
    return TARGETS[quantization.target] if quantization else OnnxRuntime


def converter_for(format: str, quantization: Quantization | None) -> type[FileTarget] | None:
    """The target whose converter writes a format, if one does. Of several, the one that the model was quantised for."""
    found = [each for each in TARGETS.values() if issubclass(each, FileTarget) and each.format == format]
    return next(
        (each for each in found if quantization and each.name == quantization.target), found[0] if found else None
    )


def timer_for(target: Target) -> TimedTarget:
    """The target itself, or the default one if it cannot be timed on this machine."""
    return target if isinstance(target, TimedTarget) else OnnxRuntime(target.timing)


def find_target(name: str | PathLike[str]) -> type[Target]:
    """By its name, or from a probe's timings file."""
    key = str(name).strip().lower().replace("_", "-")
    if key in TARGETS:
        return TARGETS[key]
    if (file := Path(name).expanduser()).suffix.lower() == ".json" or file.is_file():
        return device_of(file, TARGETS)
    raise unknown("target", str(name), TARGETS)
