"""Measuring a model, alone or beside its original: `evaluate`."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from prunelab.api.checks import require_class_labels
from prunelab.api.comparing import warn_if_busy, with_nearness
from prunelab.api.exported_file import ExportedFile, FileComparison, runtime_of
from prunelab.api.keywords import EvaluateKeywords
from prunelab.api.language import evaluate as language
from prunelab.api.options import Options, takes
from prunelab.api.reading import ModelLike, generates
from prunelab.api.robustness import Benchmarks
from prunelab.api.session import Session
from prunelab.api.subject import Subject
from prunelab.api.user_metric import bound_metric
from prunelab.data import DataLike, Samples, Splits
from prunelab.evaluation import Comparison, Measurement
from prunelab.evaluation.robustness.options import parse_requests
from prunelab.intrusion.baselines import flash_of, wanted_baselines, with_baselines
from prunelab.intrusion.calibration import require_site
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError
from prunelab.targets.deployed import Deployed
from prunelab.targets.registry import as_shipped, target_of, timer_for
from prunelab.targets.target import Target, TimedTarget
from prunelab.targets.timing import Timed, interleaved
from prunelab.tasks.metrics import finite


@takes(EvaluateKeywords)
def evaluate(model: ModelLike, data: DataLike, options: Options) -> Measurement | Comparison:
    """Measure a model on the test split; with `against`, beside that original on the same samples.

    Args:
        model: An `nn.Module`, an `Artifact`, or a name or folder as for `load_model`. With `against`, it may also be a
            file that a target runs, whoever exported it.
        data: Its test part is used; else what the model's training held out; else all of it.
        options: KEYWORDS

    Returns:
        A `Measurement`; with `against`, a `Comparison` of two.

    Examples:
        >>> evaluate("resnet20", "digits", limit=100).samples
        100
    """
    parse_requests(options.robustness)
    models = [each for each in (model, options.against) if each is not None and not runtime_of(each)]
    if language.is_gguf(model) or any(generates(each, options.task) for each in models):
        with Session.open(options) as session:
            return language.evaluate(session, model, data)
    runtime = runtime_of(model, None if options.target is None else options.chosen_target)
    if runtime:
        return _file_beside_original(Path(str(model)).expanduser(), runtime, data, options)
    target = None if options.target is None else options.chosen_target(options.timing)
    seed, limit = options.seed, options.limit
    with Session.open(options) as session:
        # The original, if there is one, comes first.
        subjects = _opened(session, model, data)
        first, last = subjects[0], subjects[-1]
        tests = [part.limited(limit, seed) for part in _shared_test_samples(subjects)]
        if last is not first and not first.has_classes(tests[0]):
            answers = first.labelled(tests[0]).labels
            tests = [replace(part, labels=answers) for part in tests]
        by_class = last is not first or first.has_classes(tests[0])
        benchmarks = [
            Benchmarks(options.robustness, options.robustness_options, subject, tested, limit, seed)
            for subject, tested in zip(subjects, tests, strict=True)
        ]
        splits = cache(partial(_training_splits, last, seed))
        baselines = wanted_baselines(options.baselines, last, splits)
        shipped, times = _shipped_and_timed(subjects, target, options)

        sides = zip(subjects, tests, shipped, benchmarks, times, strict=True)
        found = [_measured(*side, options, by_class) for side in sides]
        if baselines:
            budget = last.manifest.measurements.get("budget", {})
            precision = last.number_format
            flash = partial(flash_of, partial(last.deployed, last.model), budget, precision)
            found[-1] = with_baselines(found[-1], baselines, last, replace(splits(), test=tests[-1]), flash, seed)

        if last is first:
            return found[0]
        if not first.takes_inputs_like(last):
            # Outputs can be compared only on the same inputs.
            return Comparison(*found)
        if last.preprocessing.kind == "text":
            return with_nearness(Comparison(*found), first, shipped[1], shipped[0], tests[1], own=last)
        return with_nearness(Comparison(*found), last, shipped[1], shipped[0], tests[1])


def _file_beside_original(path: Path, runtime: type[Target], data: DataLike, options: Options) -> Comparison:
    if options.against is None:
        raise PrunelabError(f"{path} is an exported file. Name its original with `--against`, for its inputs' form.")
    if options.baselines:
        raise PrunelabError("`--baselines` needs the artifact, for its training data and its flash.")
    target, seed, limit = runtime(options.timing), options.seed, options.limit
    with Session.open(replace(options, device="cpu")) as session:
        original = session.subject(options.against, session.read([options.against], data), use="measure")
        tested = original.labelled(original.test_samples().limited(limit, seed))
        file = ExportedFile(path, target, original, tested)
        times: list[dict[str, Any]] = [{}, {}]
        if options.latency:
            timer = timer_for(target)
            times = _times(timer, [timer.timed(file.deployed), file.timed(timer.timing)])
        benchmarks = Benchmarks(options.robustness, options.robustness_options, original, tested, limit, seed)
        shipped = as_shipped(original.model, file.deployed)
        before, after = (
            _measured(original, tested, run, benchmarks, timed, options)
            for run, timed in zip((shipped, file.model), times, strict=True)
        )
        return with_nearness(FileComparison(before, file.measurement(after)), original, file.model, shipped, tested)


def _measured(
    subject: Subject,
    tested: Samples,
    shipped: nn.Module,
    benchmarks: Benchmarks,
    times: dict[str, Any],
    options: Options,
    by_class: bool = True,
) -> Measurement:
    metric = bound_metric(options.metric, subject, "metric")
    measurement = benchmarks.added_to(subject.measure(subject.model, tested, shipped, by_class), shipped)
    return replace(measurement, metric=finite(metric(shipped)) if metric else None, **times)


def _times(timer: TimedTarget, models: list[Timed]) -> list[dict[str, Any]]:
    """Time the models in turns, and return the fields of each one's `Measurement`."""
    timings = interleaved(models, timer.timing.seconds)
    warn_if_busy(*timings)
    return [timing.to_fields(timer.timing, timer.runtime) for timing in timings]


def _opened(session: Session, model: ModelLike, data: DataLike) -> list[Subject]:
    options = session.options
    dataset = session.read([model] if options.against is None else [options.against, model], data)
    subject = session.subject(model, dataset, use="measure")
    if options.against is not None:
        original = session.subject(options.against, dataset, use="measure", task=subject.task)
        return [original.with_sizes_of(subject), subject]
    if subject.is_plain and not (options.metric or options.latency or dataset.test):
        require_class_labels(dataset, "Without them, name the original with `--against`.")
    return [subject]


def _shipped_and_timed(
    subjects: list[Subject], target: Target | None, options: Options
) -> tuple[list[nn.Module], list[dict[str, Any]]]:
    """Return each model as it ships, and the fields of its time, which are empty unless that was asked for."""
    last = subjects[-1]
    precision = last.number_format
    exports: list[Deployed | None] = []
    for subject in subjects:
        if target:
            target.require_suited(subject.manifest, partial(subject.deployed, subject.model), precision)
        needs_export = options.latency or subject.quantization
        exports.append(subject.deployed(subject.model) if needs_export else None)
    times: list[dict[str, Any]] = [{} for _ in subjects]
    if options.latency:
        timer = timer_for(target or target_of(last.quantization)(options.timing))
        times = _times(timer, [timer.timed(export) for export in exports if export])
    pairs = zip(subjects, exports, strict=True)
    return [as_shipped(each.model, export, target) if export else each.model for each, export in pairs], times


def _shared_test_samples(subjects: list[Subject]) -> list[Samples]:
    """Return the test samples of one or two subjects, without those that only one of them holds out."""
    tests = [subject.test_samples() for subject in subjects]
    if tests[0].rows.equal(tests[-1].rows):
        return tests
    shared = [part.subset(torch.isin(part.rows, other.rows)) for part, other in (tests, tests[::-1])]
    if not shared[0]:
        raise PrunelabError("The two models have no test samples in common. Name some with `--test`.")
    if len(shared[0]) < min(map(len, tests)):
        warn(f"The two models split this data differently. The {len(shared[0])} test samples of both are used.")
    return shared


def _training_splits(subject: Subject, seed: int) -> Splits:
    if not (subject.data.test or subject.remembered_split(subject.data.main.fingerprint())):
        raise PrunelabError(
            f"The baselines must learn from other rows than they are tested on, and all of {subject.data.source} is "
            "tested on. Give the training data as `--data`, and this as `--test`."
        )
    splits = subject.splits(seed)[0]
    # The baselines get their thresholds where the model got its own.
    require_site(subject, splits)
    return splits
