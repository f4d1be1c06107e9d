"""Exporting a model for a runtime, and checking the export against PyTorch."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, cast, get_args

import torch
from torch import nn

from prunelab.api.checks import require_class_list
from prunelab.api.load_model import load_model
from prunelab.api.preprocessing import PreprocessingLike
from prunelab.api.reading import ModelLike, gather, manifest_of
from prunelab.api.robustness import accuracy_of
from prunelab.api.session import require_at_least, runtime
from prunelab.api.subject import Subject
from prunelab.api.task_detection import require_one_pass
from prunelab.artifact import Artifact, Manifest
from prunelab.artifact.quantization import NumberFormat, Quantization
from prunelab.data import ArrayPreprocessing, Data, DataLike, Feed, TableOptions
from prunelab.data.batch import Batch, first_tensor
from prunelab.data.signature import Signature
from prunelab.evaluation.fidelity import nearness
from prunelab.libraries.checkpoints import require_finite
from prunelab.structure.modules.outputs import named_outputs
from prunelab.structure.modules.unwrapping import plain_copy
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, explained, first_line, listing, unknown, validated
from prunelab.support.files import scratch_folder
from prunelab.support.output_paths import OTHER_PATH, already_there, require_apart, require_free_file, writing
from prunelab.targets.c.chain import chain_of
from prunelab.targets.c.layouts import Layout
from prunelab.targets.c.sources import FILES, check_prefix
from prunelab.targets.converting import FileTarget
from prunelab.targets.deployed import Deployed, Unscaled, deploy
from prunelab.targets.registry import TARGETS, converter_for, target_of
from prunelab.targets.shipped import Shipped
from prunelab.targets.timing import LatencyOptions
from prunelab.tasks import Task

C_MARK = b"made by prunelab"
CALIBRATION_SAMPLES = 512
MOST_CHECKED = 64
# In percentage points of accuracy.
NOTABLE_LOSS = 2


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote, and how it compares with the PyTorch model. A figure that does not apply is None.

    Attributes:
        path: The file, or for C the folder.
        format: The format's name.
        int8: Whether the export computes in int8.
        bytes: The size of all its files.
        checked: Whether it was run. C is not, where there is no compiler.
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
        files: All the files that a converter wrote.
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


def export(
    model: ModelLike,
    path: str | PathLike[str],
    *,
    format: str | None = None,
    int8: bool = False,
    data: DataLike | None = None,
    task: str | Task | None = None,
    name: str = "model",
    layout: str = "auto",
    preprocessing: PreprocessingLike | None = None,
    input_shape: Sequence[int] | None = None,
    limit: int | None = None,
    force: bool = False,
    seed: int = 0,
    threads: int | None = None,
    quiet: bool = False,
) -> ExportResult:
    """Write the model for a runtime, once the export has been run and has matched the PyTorch model.

    Args:
        model: An artifact, a module, or a name that `load_model` takes. A module needs `data` or `input_shape`.
        path: The file to write; for C, a folder.
        format: onnx, pt2, c, executorch, openvino or tflite. By default that of the path's suffix, or c without one.
        int8: Quantise a float model without training, and measure the loss on `data`.
        data: Inputs for the check and for `int8`. Without it the check uses made-up ones.
        task: As for `prune`.
        name: For C and TFLite Micro, the prefix of the names in the source.
        layout: For C, "dense" or "sparse" layers. "auto" takes the faster for each.
        preprocessing: As for `prune`.
        input_shape: The shape of one input, if there is no `data`.
        limit: The most test samples to use.
        force: Replace an existing export.
        seed: Seeds the split and the samples.
        threads: CPU threads. By default, all cores.
        quiet: Show no progress bars or notes.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     export("mlp:16", f"{folder}/model.onnx", data="digits").checked
        True
    """
    from prunelab.intrusion.c_check import check_detector
    from prunelab.targets.writing import write_c, write_converted, write_file

    destination = Path(path).expanduser()
    sources, scales = [model, data.source if isinstance(data, Data) else data], scales_of(model)
    kind = check_export(destination, format, int8, data is not None, force, scales, sources)
    converter = converter_for(kind, scales)
    check_prefix(name)
    require_at_least(1, limit=limit)
    if layout not in get_args(Layout):
        raise unknown("layout", layout, get_args(Layout))
    if kind != "c" and (layout != "auto" or (name != "model" and not (converter and converter.fully_integer))):
        raise PrunelabError("`--name` and `--layout` are for `--format c`, and `--name` for TFLite Micro too.")
    with runtime(seed, threads, "cpu", quiet) as cpu, torch.no_grad(), scratch_folder() as scratch:
        tested = calibration = None
        if data is None:
            deployed = deployed_without_data(model, preprocessing, input_shape, seed, task)
        else:
            dataset = gather([model], data, options=TableOptions(seed=seed), labels_optional=True)
            subject = Subject.of(model, dataset, preprocessing, cpu, seed, use="export", task=task)
            deployed = subject.deployed(subject.model)
            if int8 and kind == "onnx" and not deployed.quantization:
                splits = subject.splits(seed)[0]
                calibration = Unscaled(subject.feed(splits.train.balanced(CALIBRATION_SAMPLES, seed)), deployed)
            samples = splits.test if calibration else subject.test_samples()
            tested = Unscaled(subject.feed(samples.limited(limit, seed)), deployed)
        # A pt2 file stores whether its weights need gradients.
        deployed.requires_grad_(False)
        deployed = deployed.as_vectors() if kind == "c" else deployed
        int8 = int8 or _stays_int8(deployed, kind)
        if deployed.familiar and kind != "c":
            warn("Only `--format c` has the signal for unfamiliar traffic. This export gives the scores alone.")
        _warn_of_threshold(manifest_of(model), kind, int8)
        # The check runs on about a million input values at most.
        count = max(4, min(MOST_CHECKED, 2**20 // torch.Size(deployed.shape).numel()))
        inputs = tested.spread(count) if tested else deployed.example_inputs(count)
        inputs = first_tensor(inputs) if kind == "c" else inputs
        try:
            if kind == "c":
                written = write_c(
                    deployed,
                    scratch,
                    inputs,
                    name,
                    NumberFormat.INT8 if int8 else NumberFormat.FLOAT32,
                    cast(Layout, layout),
                    check_detector,
                )
                moves = {scratch / file: destination / file for file in FILES}
            elif converter:
                paths, timing = converter.paths(destination), LatencyOptions(threads=torch.get_num_threads())
                moves = {scratch / f"model{ending}": each for ending, each in paths.items()}
                written = write_converted(deployed, converter(timing), scratch, inputs, name)
                written.facts["files"] = list(map(str, paths.values()))
            else:
                moves = {(file := scratch / f"model.{kind}"): destination}
                written = write_file(deployed, kind, file, inputs, calibration)
        except OSError as error:
            remedy = "Make room, or name another place in TMPDIR."
            raise PrunelabError(f"Cannot write the export for its check: {first_line(error)}. {remedy}") from error
        size, checked = sum(file.stat().st_size for file in moves), written.difference is not None
        result = ExportResult(
            str(destination), kind, int8, size, checked, written.checked, written.difference, **written.facts
        )
        if int8 and tested:
            result = _with_int8_loss(result, subject, Shipped(deployed, written.run), tested.feed)
        copy_together(moves)
    return result


def copy_together(destinations: dict[Path, Path]) -> None:
    """Copy each file to its destination. None is replaced until all have been written."""
    with ExitStack() as stack:
        for source, destination in destinations.items():
            stack.enter_context(writing(destination)).write_bytes(source.read_bytes())


def scales_of(model: ModelLike) -> Quantization | None:
    """Return the int8 scales of an artifact, or of the folder of one."""
    manifest = None if isinstance(model, nn.Module) else manifest_of(model)
    return manifest.quantization if manifest else None


def _warn_of_threshold(manifest: Manifest | None, kind: str, int8: bool) -> None:
    if manifest and manifest.detector and manifest.detector.false_alarms:
        set_for = target_of(manifest.quantization).format if manifest.quantization else None
        if set_for != (kind if int8 else None):
            warn(
                f"The threshold was set {f'for int8 in {set_for}' if set_for else 'in float32'}, and this export "
                "rounds otherwise, so its false alarms may differ. `prune --precision int8 --target` sets it for one."
            )


def _stays_int8(deployed: Deployed, kind: str) -> bool:
    if deployed.quantization is None:
        return False
    if not (stays := kind != "pt2" and (kind != "c" or chain_of(deployed) is not None)):
        warn(f"The artifact is int8, and `--format {kind}` has no int8 form of it, so this export is in floats.")
    return stays


def check_export(
    path: Path,
    format: str | None,
    int8: bool,
    has_data: bool,
    force: bool,
    scales: Quantization | None = None,
    inputs: Sequence[object] = (),
) -> str:
    """Refuse what can be refused without reading a model's weights or data, and return the format.

    `inputs` are what the command reads, which no file of the export may replace.
    """
    require_apart(path, inputs)
    kind = _format(path, format)
    if int8 and kind == "pt2":
        raise PrunelabError("pt2 has no int8 form. Use `--format onnx` or `--format c`.")
    if (converter := converter_for(kind, scales)) and int8 and not scales:
        raise PrunelabError(
            f"For {converter.runtime}, quantise first, with `prune --precision int8 --target {converter.name}`. "
            "The result exports as int8."
        )
    if int8 and not (has_data or scales):
        raise PrunelabError("`--int8` needs `--data`, to measure the accuracy that it loses.")
    if path.exists() and path.is_dir() != (kind == "c"):
        raise PrunelabError(f"{path} is a {'file' if kind == 'c' else 'folder'}. Choose another `--out|path`.")
    files = [*converter.paths(path).values()] if converter else [path]
    if kind == "c":
        files = [path / name for name in FILES]
    for file in files if converter else ():
        require_apart(file, inputs)
    for file in (each for each in files if each.suffix in (".c", ".h")):
        if file.is_file() and C_MARK not in file.read_bytes()[:200].lower():
            raise PrunelabError(f"{file} is not one that prunelab wrote, and would be lost. {OTHER_PATH}")
    if not force and any(path.glob("*")):
        raise already_there(path)
    for file in files:
        require_free_file(file, force)
    if converter:
        converter(LatencyOptions()).require_installed()
    return kind


def _format(path: Path, format: str | None) -> str:
    # The ending of each format's file. C is a folder.
    endings = {"onnx": ".onnx", "pt2": ".pt2", "c": ".c"}
    endings |= {each.format: each.endings[0] for each in TARGETS.values() if issubclass(each, FileTarget)}
    by_suffix = next((name for name, ending in endings.items() if ending == path.suffix.lower()), None)
    if format is None and path.suffix and by_suffix in (None, "c"):
        raise PrunelabError(f"The name {path} tells no format. Give `--format`, one of {listing(endings, 9)}.")
    kind = (by_suffix or "c") if format is None else format.strip().lower()
    if kind not in endings:
        raise unknown("format", kind, endings)
    # OpenVINO finds its weights by the name of the .xml file.
    if (by_suffix and (by_suffix != kind or kind == "c")) or (kind == "openvino" and not by_suffix):
        wanted = "a folder for model.h and model.c" if kind == "c" else f"a {endings[kind]} file"
        raise PrunelabError(f"`--format {kind}` writes {wanted}, and {path} is named like something else.")
    return kind


def deployed_without_data(
    model: ModelLike,
    preprocessing: PreprocessingLike | None,
    shape: Sequence[int] | None,
    seed: int,
    task: str | Task | None,
    needs_weights: bool = True,
) -> Deployed:
    """Wrap the model for export, with the input shape from `shape`, the preprocessing or the manifest."""
    if isinstance(model, nn.Module):
        known = manifest_of(model)
        quantization, familiar, signature = None, None, None if known is None or shape else known.signature
        module, classes = model, list(known.classes) if known and known.classes else None
        scaling: Any = ArrayPreprocessing(shape=known and known.preprocessing.shape)
    else:
        artifact = model if isinstance(model, Artifact) else load_model(model, input_shape=shape, task=task, seed=seed)
        module, classes, scaling, shape = artifact.model, artifact.classes, artifact.preprocessing, None
        quantization, signature = artifact.manifest.quantization, artifact.manifest.signature
        familiar = artifact.manifest.familiar
        if needs_weights and not artifact.trained and not artifact.manifest.base.custom:
            warn(f"{artifact.manifest.base.name} has no weights, so a random model is exported. Give `--weights`.")
    if isinstance(preprocessing, str):
        raise PrunelabError(f"preprocessing={preprocessing!r} needs data.")
    if preprocessing is not None or shape:
        given = preprocessing or scaling
        fields = dict(given.model_dump() if hasattr(given, "model_dump") else given)
        if fields.get("kind", "array") == "array":
            fields["shape"] = shape or fields.get("shape") or scaling.shape
            given = validated(ArrayPreprocessing, fields, "preprocessing")
        scaling = given
    if scaling.shape is None:
        raise PrunelabError(
            "The model's input shape is not known. Give `--data`, or `--input-shape 3,32,32|input_shape=`."
        )
    module = plain_copy(module)
    deployed = deploy(module, signature, scaling, classes, quantization, familiar)
    require_finite(deployed.model)
    require_one_pass(deployed.model)
    with explained(f"The model cannot run on inputs of shape {scaling.shape}", "Give `--data`."):
        output = deployed.sample_output
    (first, *others), inputs = named_outputs(output).values(), deployed.example_inputs(2)
    is_hub = not isinstance(model, nn.Module) and artifact.manifest.base.config is not None
    if signature is None and (others or is_hub or first.shape[2:].numel() > 1):
        return deploy(module, Signature.of(module, Batch.of(deployed.scaled(inputs))), scaling, classes, quantization)
    if signature is None:
        require_class_list(classes, deployed.class_scores(deployed(inputs)).shape[1])
    return deployed


def _with_int8_loss(result: ExportResult, subject: Subject, shipped: nn.Module, tested: Feed) -> ExportResult:
    """Add what int8 costs to the result: in accuracy, or else in each output's error."""
    if not subject.has_classes(tested.samples):
        few = tested.over(tested.samples.limited(CALIBRATION_SAMPLES, seed=0))
        return replace(result, fidelity=nearness(shipped, subject.model, few, subject.task).fidelity, samples=len(few))
    before, after = accuracy_of(subject.model, tested), accuracy_of(shipped, tested)
    if (lost := 100 * (before - after)) > NOTABLE_LOSS and subject.given.precision != "int8":
        warn(f"int8 loses {lost:.2f} points of accuracy on this model. `prune --precision int8` loses less.")
    return replace(result, accuracy=before, int8_accuracy=after, accuracy_lost_pp=lost, samples=len(tested))
