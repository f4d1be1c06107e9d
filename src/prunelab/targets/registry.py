"""The targets by name."""

from os import PathLike
from pathlib import Path

from torch import nn

from prunelab.artifact.quantization import Quantization
from prunelab.support.errors import unknown
from prunelab.targets.c.target import C
from prunelab.targets.converting import FileTarget
from prunelab.targets.deployed import Deployed
from prunelab.targets.executorch import ExecuTorch
from prunelab.targets.litert.target import LiteRT
from prunelab.targets.llama_cpp.target import LlamaCpp
from prunelab.targets.onnx_runtime.target import OnnxRuntime
from prunelab.targets.openvino.target import OpenVino
from prunelab.targets.probing.target import device_of
from prunelab.targets.target import Target, TimedTarget
from prunelab.targets.text import TextTarget
from prunelab.targets.tflite_micro.target import TfliteMicro
from prunelab.targets.timing import LatencyOptions
from prunelab.targets.transformers import Transformers

# The first is the default.
TARGETS: dict[str, type[Target]] = {
    target.name: target for target in (OnnxRuntime, C, ExecuTorch, OpenVino, LiteRT, TfliteMicro)
}
# The runtimes of models that generate, which run no others.
TEXT_TARGETS: dict[str, type[TextTarget]] = {target.name: target for target in (LlamaCpp, Transformers)}


def provider_of(kind: str, chosen: Target) -> Target | None:
    """Return the target that measures a kind of budget: the chosen one if it can, or else the first that can."""
    if kind in chosen.resources:
        return chosen
    return next((target(chosen.timing) for target in TARGETS.values() if kind in target.resources), None)


def as_shipped(model: nn.Module, deployed: Deployed, target: Target | None = None) -> nn.Module:
    """Return the module to score: a float model itself, or an int8 one's export, by default for its own target."""
    if deployed.quantization is None:
        return model
    return (target or target_of(deployed.quantization)(LatencyOptions())).shipped(deployed)


def target_of(quantization: Quantization | None) -> type[Target]:
    """Return the target that a model was quantised for, or the default. An artifact cannot name a timings file."""
    if quantization and quantization.target not in TARGETS:
        raise unknown("target", quantization.target, TARGETS)
    return TARGETS[quantization.target] if quantization else OnnxRuntime


def target_for(format: str) -> type[Target]:
    """Return the first target whose exports have this format."""
    return next(each for each in TARGETS.values() if each.format == format)


def converter_for(format: str, quantization: Quantization | None) -> type[FileTarget] | None:
    """Return the target whose converter writes a format, if any. Of several, the one the model was quantised for."""
    found = [each for each in TARGETS.values() if issubclass(each, FileTarget) and each.format == format]
    preferred = [each for each in found if quantization and each.name == quantization.target]
    return next(iter(preferred or found), None)


def timer_for(target: Target) -> TimedTarget:
    """Return the target itself, or the default one if it cannot be timed on this machine."""
    return target if isinstance(target, TimedTarget) else OnnxRuntime(target.timing)


def find_target(name: str | PathLike[str]) -> type[Target]:
    """Return the target of that name, or the one that a probe's timings file describes."""
    key = str(name).strip().lower().replace("_", "-")
    named = {**TARGETS, **TEXT_TARGETS}
    if key in named:
        return named[key]
    file = Path(name).expanduser()
    if file.suffix.lower() == ".json" or file.is_file():
        return device_of(file, TARGETS)
    raise unknown("target", str(name), named)
