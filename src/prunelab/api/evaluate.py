"""Measuring a model, alone or beside its original."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from os import PathLike
from typing import Any

import torch

from prunelab.api.baselines import BaselinesLike, flash_of, wanted_baselines, with_baselines
from prunelab.api.checks import require_class_labels
from prunelab.api.comparing import with_nearness
from prunelab.api.detecting import require_site
from prunelab.api.preprocessing import PreprocessingLike
from prunelab.api.reading import ModelLike, gather
from prunelab.api.robustness import Benchmarks
from prunelab.api.session import require_at_least, runtime
from prunelab.api.subject import Subject
from prunelab.api.timing import warn_if_busy
from prunelab.api.user_metric import Metric, bound_metric
from prunelab.data import DataLike, Samples, Splits, TableOptions
from prunelab.evaluation import Comparison, Measurement
from prunelab.evaluation.fidelity import finite
from prunelab.evaluation.robustness.options import Robustness, parse_requests
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, validated
from prunelab.targets.registry import as_shipped, find_target, target_of, timer_for
from prunelab.targets.timing import LatencyOptions, interleaved
from prunelab.tasks import Task


def evaluate(
    model: ModelLike,
    data: DataLike,
    *,
    against: ModelLike | None = None,
    task: str | Task | None = None,
    metric: Metric | None = None,
    val: DataLike | None = None,
    test: DataLike | None = None,
    preprocessing: PreprocessingLike | None = None,
    limit: int | None = None,
    robustness: Robustness = (),
    robustness_options: Mapping[str, Any] | None = None,
    latency: bool = False,
    target: str | PathLike[str] | None = None,
    latency_options: Mapping[str, Any] | None = None,
    baselines: BaselinesLike = False,
    seed: int = 0,
    threads: int | None = None,
    device: str | torch.device | None = None,
    quiet: bool = False,
) -> Measurement | Comparison:
    """Measure a model on the test split; with `against`, beside that original on the same samples.

    Args:
        model: An artifact, a module, or a name that `load_model` takes.
        data: Its test part is used; else what the model's training held out; else all of it.
        against: The original. Without labels, a classifier's accuracy is its agreement with this.
        task: As for `prune`.
        metric: Your own measure: a function from a model to a number.
        val: Separate validation data.
        test: Separate test data.
        preprocessing: As for `prune`.
        limit: The most test samples to use.
        robustness: The benchmarks to run, as in ["fgsm", "cifar-c=CIFAR-10-C"].
        robustness_options: Their settings: `epsilon`, `pgd_steps`, `severity` and `corruption_limit`.
        latency: Time the models too.
        target: The runtime that times the models and runs an int8 one, or a probe's timings file. By default it is the
            one that `model` was quantised for, or ONNX Runtime.
        latency_options: The timing's settings: `batch`, `threads`, `seconds`, `watts` and `grid_intensity`.
        baselines: As for `train`.
        seed: Seeds the split, the samples and the benchmarks.
        threads: CPU threads. By default, all cores.
        device: Where to run the models. By default, the best present.
        quiet: Show no progress bars or notes.

    Returns:
        A `Measurement`; with `against`, a `Comparison` of two.

    Examples:
        >>> evaluate("resnet20", "digits", limit=100).samples
        100
    """
    require_at_least(1, limit=limit)
    parse_requests(robustness)
    timing = validated(LatencyOptions, latency_options or {}, "latency setting")
    named = None if target is None else find_target(target)(timing)
    with runtime(seed, threads, device, quiet) as chosen:
        models, options = [model] if against is None else [against, model], TableOptions(seed=seed)
        dataset = gather(models, data, val, test, options, labels_optional=True, preprocessing=preprocessing)
        subjects = [last := Subject.of(model, dataset, preprocessing, chosen, seed, use="measure", task=task)]
        if against is not None:
            original = Subject.of(against, dataset, preprocessing, chosen, seed, use="measure", task=task or last.task)
            subjects.insert(0, original.with_sizes_of(last))
        elif last.is_plain and not (metric or latency or dataset.test):
            require_class_labels(dataset, "Without them, name the original with `--against`.")
        tests = _shared_test_samples(subjects)
        runs = [(subject, part.limited(limit, seed)) for subject, part in zip(subjects, tests, strict=True)]
        by_class = against is not None or subjects[0].has_classes(runs[0][1])
        if against is not None and not subjects[0].has_classes(runs[0][1]):
            answers = subjects[0].labelled(runs[0][1]).labels
            runs = [(subject, replace(part, labels=answers)) for subject, part in runs]
        benchmarks = [Benchmarks(robustness, robustness_options, *run, limit, seed) for run in runs]
        # A float model needs no export unless it is timed.
        exports = [
            each.deployed(each.model) if latency or each.given.precision == "int8" else None for each in subjects
        ]
        splits, precision = cache(partial(_training_splits, last, seed)), last.given.precision
        baseline_kinds = wanted_baselines(baselines, last, splits)
        if named:
            for subject in subjects:
                named.require_suited(subject.given.manifest, partial(subject.deployed, subject.model), precision)
        timed: list[dict[str, Any]] = [{}] * len(runs)
        if latency:
            timer = timer_for(named or target_of(last.given.manifest.quantization)(timing))
            timings = interleaved([timer.timed(each) for each in exports if each], timing.seconds)
            timed = [each.to_fields(timer.timing, timer.runtime) for each in timings]
            warn_if_busy(*timings)
        found, as_run = [], []
        for each, (subject, tested), export, fields in zip(benchmarks, runs, exports, timed, strict=True):
            shipped = as_shipped(subject.model, export, named) if export else subject.model
            own = bound_metric(metric, subject, "metric")
            measurement = each.added_to(subject.measure(subject.model, tested, shipped, by_class), shipped)
            found.append(replace(measurement, metric=finite(own(shipped)) if own else None, **fields))
            as_run.append(shipped)
        if baseline_kinds:
            budget = last.given.manifest.measurements.get("budget", {})
            flash = partial(flash_of, partial(last.deployed, last.model), budget, precision == "int8")
            same_test = replace(splits(), test=runs[-1][1])
            found[-1] = with_baselines(found[-1], baseline_kinds, last, same_test, flash, seed)
        if against is None:
            return found[0]
        comparison = Comparison(*found)
        # Outputs can be compared only on the same inputs.
        is_alike = subjects[0].takes_inputs_like(subjects[1])
        return with_nearness(comparison, subjects[1], as_run[1], as_run[0], runs[1][1]) if is_alike else comparison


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
