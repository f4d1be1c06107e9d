"""Exporting a model for a runtime, and checking the export against PyTorch."""

import math
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from prunelab.api.checks import require_class_list
from prunelab.api.export_checks import check_c_options, check_export, check_written, library_formats, scales_of
from prunelab.api.language import export as language
from prunelab.api.language.subject import opened
from prunelab.api.library_folder import write_library_folder
from prunelab.api.load_model import load_model, taken_apart
from prunelab.api.options import Options
from prunelab.api.preprocessing import PreprocessingLike
from prunelab.api.problems import problem_of
from prunelab.api.reading import ModelLike, generates, manifest_of
from prunelab.api.results import ExportResult
from prunelab.api.robustness import accuracy_of
from prunelab.api.session import Session
from prunelab.api.subject import Subject
from prunelab.api.task_detection import require_one_pass
from prunelab.artifact import Artifact, Manifest
from prunelab.artifact.quantization import NumberFormat
from prunelab.data import ArrayPreprocessing, Data, DataLike, Feed, Preprocessing, Samples
from prunelab.data.batch import first_tensor
from prunelab.evaluation.fidelity import nearness
from prunelab.intrusion.c_check import check_detector
from prunelab.intrusion.calibration import DetectorPlan
from prunelab.libraries.checkpoints import require_finite
from prunelab.libraries.library import ModelSpec
from prunelab.libraries.registry import library_of_spec
from prunelab.methods.precision import at_precision
from prunelab.structure.modules.outputs import named_outputs
from prunelab.structure.modules.unwrapping import plain_copy
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, explained, first_line, validated
from prunelab.support.files import scratch_folder
from prunelab.support.output_paths import writing
from prunelab.targets.c.chain import chain_of
from prunelab.targets.c.layouts import Layout
from prunelab.targets.c.sources import FILES
from prunelab.targets.deployed import Deployed, Unscaled
from prunelab.targets.onnx_runtime.onnx_file import data_file
from prunelab.targets.registry import converter_for, target_for, target_of
from prunelab.targets.shipped import Shipped
from prunelab.targets.timing import LatencyOptions
from prunelab.targets.writing import Written, write_c, write_converted, write_file
from prunelab.tasks import Task

# The check runs on so many inputs, or on fewer with about so many values.
MOST_CHECKED, FEWEST_CHECKED, CHECKED_VALUES = 64, 4, 2**20
# Without classes, the loss to int8 is measured on so many samples.
COMPARED_SAMPLES = 512
# In percentage points of accuracy.
NOTABLE_LOSS = 2


def export(
    model: ModelLike,
    path: str | PathLike[str],
    *,
    format: str | None = None,
    int8: bool = False,
    data: DataLike | None = None,
    val: DataLike | None = None,
    test: DataLike | None = None,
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
        path: The file to write; for C and transformers, a folder.
        format: onnx, pt2, c, executorch, openvino, tflite, gguf, transformers or ultralytics. By default that of
            the path's suffix, or c without one.
        int8: Quantise a float model as `prune(precision="int8")` does, and measure the loss on `data`.
        data: Inputs for the check and for `int8`. Without it the check uses made-up ones.
        val: As for `prune`. With `int8`, a detector's threshold is set again on it.
        test: As for `prune`.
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
    destination = Path(path).expanduser()
    scales = scales_of(model)
    sources = [model, *(each.source if isinstance(each, Data) else each for each in (data, val, test))]
    kind = check_export(destination, format, int8, data is not None, force, scales, sources)
    check_c_options(kind, scales, name, layout)
    if data is None and (val is not None or test is not None):
        raise PrunelabError("`--val` and `--test` go with `--data`. Give that too.")

    options = Options(
        task=task,
        preprocessing=preprocessing,
        val=val,
        test=test,
        limit=limit,
        seed=seed,
        threads=threads,
        device="cpu",
        quiet=quiet,
    )
    with Session.open(options) as session, scratch_folder() as scratch:
        if generates(model, task):
            return _export_generating(opened(model, preprocessing), kind, int8, scratch, destination, force)
        if kind == "gguf":
            raise PrunelabError("`--format gguf` is for models that generate text, and this is none.")
        manifest = manifest_of(model)
        tested = None
        if data is None:
            deployed = deployed_without_data(model, preprocessing, input_shape, seed, task)
        else:
            subject = session.subject(model, session.read([model], data), use="export")
            if int8 and not scales:
                deployed, manifest, samples = _quantised(session, subject, kind)
            else:
                deployed = subject.deployed(subject.model)
                samples = subject.test_samples()
            tested = subject.feed(samples.limited(limit, seed))

        # The module is this call's own copy, and a pt2 file stores whether its weights need gradients.
        deployed.requires_grad_(False)
        inputs = _checked_inputs(deployed, tested)
        if kind == "c":
            deployed, inputs = deployed.as_vectors(), first_tensor(inputs)
        precision = deployed.number_format if int8 else _precision_in(kind, deployed)
        _warn_of_detector(manifest, kind, precision)

        written, moves = _write(deployed, inputs, kind, precision, name, cast(Layout, layout), scratch, destination)
        result = ExportResult(
            path=str(destination),
            format=kind,
            int8=precision is NumberFormat.INT8,
            bytes=sum(file.stat().st_size for file in moves),
            checked=written.difference is not None,
            checked_inputs=written.checked,
            max_difference=written.difference,
            **written.facts,
        )
        if precision.is_quantised and tested is not None:
            result = _with_loss(result, subject, Shipped(deployed, written.run), tested)
        check_written(kind, destination, moves.values(), force)
        copy_together(moves)
    return result


def _export_generating(
    model: Artifact, kind: str, int8: bool, scratch: Path, destination: Path, force: bool
) -> ExportResult:
    if int8:
        raise PrunelabError("A model that generates has no int8 form. Quantise it with `prune --precision q8_0`.")
    written = language.write(model, kind, scratch, destination)
    size, is_checked = sum(file.stat().st_size for file in written.moves), written.difference is not None
    check_written(kind, destination, written.moves.values(), force)
    copy_together(written.moves)
    checked = len(language.CHECKED_TEXTS) * is_checked
    return ExportResult(str(destination), kind, False, size, is_checked, checked, written.difference)


# The model to write


@torch.no_grad()
def deployed_without_data(
    model: ModelLike,
    preprocessing: PreprocessingLike | None,
    shape: Sequence[int] | None,
    seed: int,
    task: str | Task | None,
    needs_weights: bool = True,
) -> Deployed:
    """Wrap a copy of the model for export, with the input shape from `shape`, the preprocessing or the manifest."""
    model = taken_apart(model)
    if isinstance(model, nn.Module):
        known, module = manifest_of(model), plain_copy(model)
        own = ArrayPreprocessing(shape=known.preprocessing.shape if known else None)
        manifest = Manifest(
            base=ModelSpec.of_own_class(model),
            preprocessing=_scaling(own, preprocessing, shape),
            classes=known.classes if known else None,
            signature=known.signature if known and not shape else None,
        )
    else:
        artifact = model if isinstance(model, Artifact) else load_model(model, input_shape=shape, task=task, seed=seed)
        base, module = artifact.manifest.base, plain_copy(artifact.model)
        if needs_weights and not artifact.trained and not base.custom:
            warn(f"{base.name} has no weights, so a random model is exported. Give `--weights`.")
        scaling = _scaling(artifact.preprocessing, preprocessing, None)
        manifest = artifact.manifest.with_fields(preprocessing=scaling)

    deployed = Deployed(module, manifest)
    require_finite(deployed.model)
    require_one_pass(deployed.model)
    with explained(f"The model cannot run on inputs of shape {deployed.signature.shape}", "Give `--data`."):
        first, *others = named_outputs(deployed.sample_output).values()
    if not deployed.only_scores:
        return deployed
    is_map = first.shape[2:].numel() > 1
    if others or is_map or library_of_spec(manifest.base).names_ports:
        return Deployed(module, manifest.with_fields(signature=deployed.signature))
    require_class_list(manifest.classes, deployed.class_count)
    return deployed


def _scaling(own: Preprocessing, asked: PreprocessingLike | None, shape: Sequence[int] | None) -> Preprocessing:
    """Return the preprocessing that was asked for, or else the model's own, with a shape."""
    if isinstance(asked, str):
        raise PrunelabError(f"preprocessing={asked!r} needs data.")
    scaling: Any = asked or own
    if asked is not None or shape:
        fields = dict(scaling.model_dump() if hasattr(scaling, "model_dump") else scaling)
        if fields.get("kind", "array") == "array":
            fields["shape"] = shape or fields.get("shape") or own.shape
            scaling = validated(ArrayPreprocessing, fields, "preprocessing")
    if scaling.shape is None:
        raise PrunelabError(
            "The model's input shape is not known. Give `--data`, or `--input-shape 3,32,32|input_shape=`."
        )
    return cast(Preprocessing, scaling)


def _quantised(session: Session, subject: Subject, kind: str) -> tuple[Deployed, Manifest, Samples]:
    """Quantise a copy as `prune` does, for the runtime of that format. Also return its manifest and test samples."""
    options = replace(session.options, target=target_for(kind).name, precision=NumberFormat.INT8, steps=0)
    splits, manifest = subject.splits(options.seed)
    detection = DetectorPlan.of(subject, splits, options.rates)
    detection.require_same_site(subject, splits)
    has_classes = subject.has_classes(splits.val)
    problem = problem_of(replace(session, options=options), subject, splits, manifest, detection, has_classes)
    problem.target.check(problem.given.deployed(), problem.precision)

    rounded = at_precision(problem, problem.given.copy())
    detector = detection.calibrate(rounded.model, rounded.shipped, problem.train, problem.val)
    rounded.set_fields(detector=detector)
    return Deployed(rounded.model, rounded.manifest), rounded.manifest, splits.test


def _precision_in(kind: str, deployed: Deployed) -> NumberFormat:
    """Return the model's own precision, or float32 where that format of file cannot hold it."""
    precision = deployed.number_format
    if precision.is_quantised and (kind in ("pt2", *library_formats()) or (kind == "c" and chain_of(deployed) is None)):
        lack = f"`--format {kind}` has no {precision} form of it"
        warn(f"The artifact is {precision}, and {lack}, so this export is in floats.")
        return NumberFormat.FLOAT32
    return precision


def _warn_of_detector(manifest: Manifest | None, kind: str, precision: NumberFormat) -> None:
    if manifest is None or manifest.detector is None:
        return
    if manifest.familiar and kind != "c":
        warn("Only `--format c` has the signal for unfamiliar traffic. This export gives the scores alone.")
    scales = manifest.quantization
    set_for = target_of(scales).format if scales else None
    if manifest.detector.false_alarms and set_for != (kind if precision.is_quantised else None):
        where = f"for {NumberFormat.of(scales)} in {set_for}" if set_for else "in float32"
        warn(
            f"The threshold was set {where}, and this export rounds otherwise, so its false alarms may differ. "
            "`prune --precision int8 --target` sets it for one."
        )


# Writing, checking and measuring


def _checked_inputs(deployed: Deployed, tested: Feed | None) -> Any:
    """Return the export's inputs for its check: from all over the test samples, or else made up."""
    count = max(FEWEST_CHECKED, min(MOST_CHECKED, CHECKED_VALUES // math.prod(deployed.shape)))
    return deployed.example_inputs(count) if tested is None else Unscaled(tested, deployed).spread(count)


@torch.no_grad()
def _write(
    deployed: Deployed,
    inputs: Any,
    kind: str,
    precision: NumberFormat,
    name: str,
    layout: Layout,
    scratch: Path,
    destination: Path,
) -> tuple[Written, dict[Path, Path]]:
    """Write and check the export in the `scratch` folder. Also return where each of its files is to go."""
    converter = converter_for(kind, deployed.quantization)
    try:
        if kind == "c":
            written = write_c(deployed, scratch, inputs, name, precision, layout, check_detector)
            return written, {scratch / file: destination / file for file in FILES}
        if kind in library_formats():
            written = write_library_folder(deployed, kind, scratch, inputs)
            files = sorted(file for file in scratch.rglob("*") if file.is_file())
            if library_formats()[kind]:
                return written, {files[0]: destination}
            return written, {file: destination / file.relative_to(scratch) for file in files}
        if converter:
            target = converter(LatencyOptions(threads=torch.get_num_threads()))
            paths = converter.paths(destination)
            written = write_converted(deployed, target, scratch, inputs, name)
            written.facts["files"] = list(map(str, paths.values()))
            return written, {scratch / f"model{ending}": each for ending, each in paths.items()}
        file = scratch / destination.name
        written, moves = write_file(deployed, kind, file, inputs), {file: destination}
        if data_file(file).exists():
            moves[data_file(file)] = data_file(destination)
            written.facts["files"] = list(map(str, moves.values()))
        return written, moves
    except OSError as error:
        remedy = "Make room, or name another place in TMPDIR."
        raise PrunelabError(f"Cannot write the export for its check: {first_line(error)}. {remedy}") from error


@torch.no_grad()
def _with_loss(result: ExportResult, subject: Subject, shipped: nn.Module, tested: Feed) -> ExportResult:
    """Add what quantising costs to the result: in accuracy, or else in each output's error."""
    if not subject.has_classes(tested.samples):
        few = tested.over(tested.samples.limited(COMPARED_SAMPLES, seed=0))
        return replace(result, fidelity=nearness(shipped, subject.model, few, subject.task).fidelity, samples=len(few))
    before = accuracy_of(subject.model, tested)
    after = accuracy_of(shipped, tested)
    lost = 100 * (before - after)
    if lost > NOTABLE_LOSS and not subject.quantization:
        remedy = "`prune --precision int8` with `--steps` trains with the rounding, and may lose less."
        warn(f"int8 loses {lost:.2f} points of accuracy on this model. {remedy}")
    return replace(result, accuracy=before, int8_accuracy=after, accuracy_lost_pp=lost, samples=len(tested))


def copy_together(destinations: dict[Path, Path]) -> None:
    """Copy each file to its destination. None is replaced until all have been written."""
    with ExitStack() as stack:
        for source, destination in destinations.items():
            with source.open("rb") as content, stack.enter_context(writing(destination)).open("wb") as copy:
                shutil.copyfileobj(content, copy)
