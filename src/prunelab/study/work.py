"""Running one cell, in whatever process. It writes only its checkpoints: the result goes back to the driver."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from prunelab.api.evaluate import evaluate
from prunelab.api.language.evaluate import measured_unchanged
from prunelab.api.options import Options
from prunelab.api.prune import prune
from prunelab.api.reading import generates
from prunelab.api.results import Result, TrainResult, finished
from prunelab.api.robustness import Benchmarks
from prunelab.api.seeding import choose_device, seeded
from prunelab.api.session import Session
from prunelab.api.subject import Subject
from prunelab.api.train import train
from prunelab.artifact import Artifact, load
from prunelab.data import Data
from prunelab.evaluation import Measurement
from prunelab.methods import find_method
from prunelab.study.cell import CellTask
from prunelab.study.results import Record, artifact_files, is_study, record_of
from prunelab.support.console import collected_warnings
from prunelab.support.errors import ON_COMMAND_LINE, OutOfReachError, PrunelabError, command_line, first_line
from prunelab.support.files import scratch_folder
from prunelab.targets.transformers import Transformers

ROBUSTNESS = ("robustness", "mean_robust_accuracy", "by_corruption")


@dataclass(frozen=True)
class Outcome:
    """A cell's record, and its artifact's `files` by name."""

    record: Record
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class CellRequest:
    """A cell to run. `checkpoints` is the folder in which it can resume: STUDY/checkpoints/KEY.

    `twin` is a finished cell that differs only in its robustness benchmarks, so that its model need only be measured.
    """

    task: CellTask
    checkpoints: Path
    baseline: Outcome | None = None
    twin: Outcome | None = None
    on_command_line: bool = field(default_factory=ON_COMMAND_LINE.get)


def run_cell(request: CellRequest, threads: int, device: str | None) -> Outcome:
    """Run one cell. An exception becomes its result, with the status `failed` or `out_of_reach`."""
    task = request.task
    described = task.model_dump(mode="json", exclude_defaults=True)
    with command_line(request.on_command_line), collected_warnings() as warnings, scratch_folder() as scratch:
        try:
            with seeded(task.seed, threads, device, quiet=True):
                if request.twin:
                    record = _with_benchmarks(request.twin, task, device, scratch)
                    return Outcome(record.model_copy(update={"task": described}), request.twin.files)
                result = _run(request, device, scratch)
            files = {} if task.kind == "search" else artifact_files(result.save(scratch / "result"))
        except Exception as error:
            cause = str(error) if isinstance(error, PrunelabError) else f"{type(error).__name__}: {first_line(error)}."
            status = "out_of_reach" if isinstance(error, OutOfReachError) else "failed"
            return Outcome(Record.model_validate({"status": status, "message": cause, "task": described}))
    record = record_of(result.artifact.manifest.model_dump(mode="json")["measurements"], warnings)
    edition = find_method(task.method).edition if task.kind == "prune" else 1
    return Outcome(record.model_copy(update={"task": described, "edition": edition}), files)


def _load_artifact(files: dict[str, bytes], base: nn.Module | str | None, folder: Path) -> Artifact:
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return load(folder, base)


def _with_benchmarks(twin: Outcome, task: CellTask, device: str | None, scratch: Path) -> Record:
    """Return the twin's record, with the task's robustness benchmarks in the place of its own."""
    found = evaluate(
        _load_artifact(twin.files, task.model.code, scratch),
        task.data.read(task.model, task.seed),
        limit=task.limit,
        robustness=task.data.robustness,
        robustness_options=task.robustness_options,
        seed=task.seed,
        device=device,
    ).to_dict()
    kept = {key: value for key, value in twin.record.measurement.items() if key not in ROBUSTNESS}
    measured = {key: found[key] for key in ROBUSTNESS if key in found}
    return twin.record.model_copy(update={"measurement": kept | measured})


def _run(request: CellRequest, device: str | None, scratch: Path) -> Result:
    task, baseline = request.task, request.baseline
    data = task.data.read(task.model, task.seed)
    keywords: dict[str, Any] = {**task.keywords(), "device": device}
    # A node of a cluster may not see the study's folder.
    keywords["checkpoint"] = request.checkpoints if is_study(request.checkpoints.parents[1]) else None
    # Methods are compared at equal training, and the papers report the last epoch.
    # Nor may a cell's result depend on which processor ran it.
    keywords["training"] = {"keep_best": False, "mixed_precision": choose_device(device).type == "cuda"} | task.training
    if baseline is None or task.from_scratch:
        model = task.model.open(data, task.seed, new_head=bool(task.steps or task.epochs))
    else:
        model = _load_artifact(baseline.files, task.model.code, scratch)
    target = task.target.name if task.target else None
    if generates(model):
        # Nor may it depend on whether llama.cpp is installed there.
        target = target or Transformers.name
    if baseline and task.kind == "prune":
        # Methods are compared at equal size, which fast widths would miss by more.
        original = Measurement.from_dict(baseline.record.measurement)
        keywords |= {"task": task.model.named_task, "target": target}
        # A cell has only the steps that its study gives it, where `auto` would take some by default.
        if task.steps is None and task.epochs is None:
            keywords["steps"] = 0
        return prune(model, data, original=original, round_to=1, **keywords)
    if generates(model):
        with Session.open(Options(seed=task.seed, limit=task.limit, target=target, device=device)) as session:
            return measured_unchanged(session, model, data)
    if task.as_given:
        return _measure_unchanged(model, data, task, device)
    if task.kind == "search":
        model, data = _without_test_data(model, data, task)
    elif task.steps is None and task.epochs is None and not _is_untrained(model, data, task.seed, device):
        keywords["steps"] = 0
    # A study searches for its rate itself, if it is asked to.
    return train(model, data, history=task.from_scratch, autotune=False, **keywords)


def _measure_unchanged(model: Artifact, data: Data, task: CellTask, device: str | None) -> TrainResult:
    """Measure a baseline that cannot be trained on labels, on the samples that `prune` will test on."""
    subject = Subject.of(model, data, None, choose_device(device), task.seed, task=task.model.named_task)
    splits, manifest = subject.splits(task.seed)
    tested = subject.labelled(splits.test.limited(task.limit, task.seed))
    benchmarks = Benchmarks(task.data.robustness, task.robustness_options, subject, tested, task.limit, task.seed)
    measurement = benchmarks.added_to(subject.measure(subject.model, tested), subject.model)
    summary = measurement.to_dict() | {"steps": 0, "seconds": 0.0, "collapsed": measurement.collapsed}
    result = Artifact(subject.model, manifest.with_fields(quantization=None))
    artifact = finished(subject, result, summary, {"command": "study", "seed": task.seed, "steps": 0})
    return TrainResult(artifact, 0, 0.0, measurement.collapsed, measurement)


def _is_untrained(model: Artifact, data: Data, seed: int, device: str | None) -> bool:
    subject = Subject.of(model, data, None, choose_device(device), seed)
    return subject.is_untrained(subject.feed(subject.splits(seed)[0].train))


def _without_test_data(model: Artifact, data: Data, task: CellTask) -> tuple[Artifact, Data]:
    """Record the split in the model's manifest, and put the validation samples in the place of the test samples."""
    subject = Subject.of(model, data, None, choose_device("cpu"), task.seed)
    splits, manifest = subject.splits(task.seed, calibrates=bool(task.false_alarms))
    return replace(model, manifest=manifest), replace(subject.data, test=splits.val)
