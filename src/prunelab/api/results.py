"""What `train`, `prune` and `export` return."""

import copy
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from prunelab.api.subject import Subject
from prunelab.artifact import Artifact, Model
from prunelab.artifact.artifact import RETURNED
from prunelab.evaluation import Comparison, Measurement
from prunelab.libraries.registry import library_of
from prunelab.structure.edits.kept_channels import KeptChannels
from prunelab.structure.modules.feature_info import refresh_feature_info
from prunelab.structure.modules.running import device_of
from prunelab.structure.modules.scores import detach_class_scores
from prunelab.structure.modules.tensors import sharing_copy
from prunelab.structure.modules.unfiltered import Unfiltered, restore_classes
from prunelab.support.console import note, warn
from prunelab.support.version import __version__


@dataclass(frozen=True)
class Result:
    """The part that `TrainResult` and `PruneResult` share."""

    artifact: Artifact
    steps: int
    seconds: float
    collapsed: bool

    @property
    def model(self) -> nn.Module:
        """The new module, on the device and in the modes of the one that was given."""
        return self.artifact.model

    def kept_channels(self) -> dict[str, KeptChannels]:
        """Return the unpruned model's channels that each layer still has, as `Artifact.kept_channels` does."""
        return self.artifact.kept_channels()

    def save(self, path: str | PathLike[str], *, force: bool = False) -> Path:
        """Write the artifact atomically, and return its folder.

        Args:
            path: The folder to make.
            force: Replace an artifact that is there already.
        """
        return self.artifact.save(path, force=force)

    def to_dict(self) -> dict[str, Any]:
        """Return the figures that `--json` prints."""
        return self.artifact.manifest.model_dump(mode="json", include={"measurements"})["measurements"]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class TrainResult(Result):
    """A trained model with its figures.

    Attributes:
        artifact: The model with its preprocessing and history.
        steps: The optimiser steps that were taken.
        seconds: The time taken, without the final evaluation.
        collapsed: Whether the loss diverged, or the model predicts one class or NaN.
        measurement: The figures on the test split.
    """

    measurement: Measurement


@dataclass(frozen=True)
class PruneResult(Result, Comparison):
    """A pruned model, compared with its original. It has the figures of a `Comparison` too.

    Attributes:
        artifact: The model with its preprocessing and history.
        steps: The optimiser steps that were taken.
        seconds: The time taken, without the final evaluation.
        collapsed: Whether the loss diverged, or the model predicts one class or NaN.
        method: The name of the pruning method.
        budget: The limits `requested`, their `ceilings`, the sizes `achieved`, and whether they were `met`.
        details: The method's own record, such as each round's distances, ranks and choice.
        target: The runtime that the model was made for.
        precision: "float32" or "int8".
        task: The name of the task.
    """

    method: str
    budget: dict[str, Any]
    details: dict[str, Any]
    target: str = "onnxruntime"
    precision: str = "float32"
    task: str = "classify"

    def to_dict(self) -> dict[str, Any]:
        """Return the figures that `--json` prints, with the method's `details`."""
        return super().to_dict() | {"details": copy.deepcopy(self.details)}


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote, and how it compares with the PyTorch model. A figure that does not apply is None.

    Attributes:
        path: The file, or for C and transformers the folder.
        format: The format's name.
        int8: Whether the export computes in int8.
        bytes: The size of all its files.
        checked: Whether it was run. C is not where there is no compiler, nor a GGUF without llama.cpp.
        checked_inputs: On how many inputs it was run.
        max_difference: The largest difference from PyTorch in any score on those.
        flash_bytes: For C and TFLite Micro, the flash that it needs.
        ram_bytes: For C and TFLite Micro, the RAM that it needs.
        inputs_read: For a chain of layers in C, how many input values it reads.
        layers: For a chain of layers in C, whether each is "dense" or "sparse".
        accuracy: For int8 with labelled data, the float model's accuracy.
        int8_accuracy: The export's accuracy on the same samples.
        accuracy_lost_pp: The difference of the two, in percentage points.
        samples: On how many samples the accuracies or the `fidelity` were measured.
        fidelity: For int8 with data that has no classes, each output's relative error.
        files: All the files of a converter, or of an ONNX model of over 2 GB.
        operations: The operations to register with the runtime.
        slow_operations: The operations that have no fast kernel.
    """

    path: str
    format: str
    int8: bool
    bytes: int
    checked: bool
    checked_inputs: int
    max_difference: float | None
    flash_bytes: int | None = None
    ram_bytes: int | None = None
    inputs_read: int | None = None
    layers: list[str] | None = None
    accuracy: float | None = None
    int8_accuracy: float | None = None
    accuracy_lost_pp: float | None = None
    samples: int | None = None
    fidelity: dict[str, float | None] | None = None
    files: list[str] | None = None
    operations: list[str] | None = None
    slow_operations: list[str] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the figures that apply, as `--json` prints them."""
        return {key: value for key, value in asdict(self).items() if value is not None or key == "max_difference"}


def has_collapsed(diverged: bool, measurement: Measurement) -> bool:
    if diverged:
        warn(
            "The run collapsed: the loss became NaN or infinite, and that phase was undone. Try a lower rate in `--lr`."
        )
    elif measurement.collapsed:
        warn("The run collapsed: the model predicts one class for everything, or NaN. Train longer, or keep more.")
    return diverged or measurement.collapsed


def finished(subject: Subject, result: Model, measurements: dict[str, Any], step: dict[str, Any]) -> Artifact:
    """Return the result's artifact: on the caller's device, in the caller's modes, with `step` added to its history."""
    model, manifest = result.model, result.manifest
    detach_class_scores(model)
    if result.edits:
        refresh_feature_info(model, replace(subject, manifest=manifest).example)
    for name, module in model.named_modules():
        module.training = subject.modes.get(name, subject.modes[""])
    if isinstance(model, Unfiltered):
        # A search may still use the unfiltered one.
        model = sharing_copy(model)
        restore_classes(model)
        library_of(model).set_input_size(model, manifest.preprocessing.shape or ())
    versions = {"prunelab": __version__} | {package: version(package) for package in ("torch", "torchvision", "timm")}
    step = step | {"data_fingerprint": subject.data.main.fingerprint(), "versions": versions}
    if subject.quantization and not result.quantization:
        note("The model given was int8, and the result is float32. `prune --precision int8` quantises it again.")
    manifest = manifest.with_fields(measurements=measurements, provenance=(*manifest.provenance, step))
    RETURNED[model] = manifest
    return Artifact(model.to(device_of(subject.given)), manifest)
