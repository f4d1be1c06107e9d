"""Pruning a model to a budget: `prune`."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Literal

import torch

from prunelab.api.baselines import BaselinesLike, wanted_baselines
from prunelab.api.comparing import Comparer
from prunelab.api.detecting import DetectorPlan, RateLike, Rates, without_threshold
from prunelab.api.outcome import ResultBuilder
from prunelab.api.preprocessing import PreprocessingLike
from prunelab.api.problems import new_problem
from prunelab.api.prune_checks import check_start, check_task, checked_timer
from prunelab.api.reading import ModelLike, gather
from prunelab.api.request import Request, check_request
from prunelab.api.results import PruneResult
from prunelab.api.resuming import Checkpoints
from prunelab.api.schedule import Schedule
from prunelab.api.session import runtime
from prunelab.api.settings import PruneSettings, patterns
from prunelab.api.subject import Subject
from prunelab.api.user_metric import Metric
from prunelab.data import DataLike, TableOptions
from prunelab.evaluation import Measurement
from prunelab.evaluation.history import History
from prunelab.evaluation.robustness.options import Robustness
from prunelab.methods import Candidate
from prunelab.methods.budget import Keep
from prunelab.methods.problem import Problem, Recovery
from prunelab.methods.recovery import solve
from prunelab.methods.search.max_drop import prune_within_drop
from prunelab.structure.modules.tensors import named_tensors
from prunelab.support.console import note
from prunelab.support.distributed import broadcast, joined
from prunelab.support.errors import validated
from prunelab.targets.timing import LatencyOptions
from prunelab.tasks import Task


def prune(
    model: ModelLike,
    data: DataLike,
    *,
    method: str | None = None,
    keep: Keep = (),
    max_drop: float | None = None,
    task: str | Task | None = None,
    metric: Metric | None = None,
    val_metric: Metric | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    per_phase: bool = False,
    recovery: Recovery | None = None,
    repair: bool = False,
    options: Mapping[str, Any] | None = None,
    protect: str | Sequence[str] = (),
    round_to: int | None = None,
    target: str | PathLike[str] | None = None,
    precision: str = "float32",
    training: Mapping[str, Any] | None = None,
    val: DataLike | None = None,
    test: DataLike | None = None,
    preprocessing: PreprocessingLike | None = None,
    limit: int | None = None,
    train_limit: int | None = None,
    robustness: Robustness = (),
    robustness_options: Mapping[str, Any] | None = None,
    latency: bool | Literal["auto"] = False,
    latency_options: Mapping[str, Any] | None = None,
    original: Measurement | None = None,
    benign: str | Sequence[str] = (),
    false_alarms: RateLike = None,
    unfamiliar: RateLike = None,
    baselines: BaselinesLike = False,
    checkpoint: str | PathLike[str] | None = None,
    checkpoint_every: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str | torch.device | None = None,
    distributed: bool = False,
    quiet: bool = False,
) -> PruneResult:
    """Prune a copy of a model to a budget, and measure it beside the original.

    Args:
        model: An `nn.Module`, an `Artifact`, or a name or folder as for `load_model`.
        data: A name or path as for `load_data`, a `Data`, `(inputs, labels)`, a `Dataset` or a `DataLoader`.
        method: One of those that `prunelab methods` lists. By default "auto".
        keep: What may remain, as in "flops=50%" or "latency=5ms". Of several, all hold.
        max_drop: In the place of `keep`: find the smallest model, or with `target` the fastest, that loses at most so
            many points on validation data. They are of `val_metric`, or else of the labels, or else of likeness.
        task: "classify", "embed", "match" or a `Task`. By default the labels or the model's library say, or else match.
        metric: A function from a model to a number, of which more is better. It is reported for every model.
        val_metric: The same on validation data. `max_drop` decides by it.
        steps: Gradient steps, in all. By default none.
        epochs: The same, in passes over the training split.
        per_phase: Give each of the method's phases that many steps, as the papers do.
        recovery: "labels", "distill" or "tofd": the loss in fine-tuning. By default labels, and for `auto` distill.
        repair: Refit the cut model to the original in closed form before any fine-tuning, as `auto` always does.
        options: The method's own, which `prunelab methods NAME` lists.
        protect: Patterns for the names of layers that stay as they are, as in "layer4.*".
        round_to: Make each cut width a multiple of this. By default `auto` picks widths that runtimes are fast at.
        target: The runtime to time and quantise for, or the timings file of a probe. By default ONNX Runtime.
        precision: "float32" or "int8". int8 needs no budget.
        training: Any of `lr`, `batch_size`, `optimizer`, `schedule`, `weight_decay`, `augment`, `keep_best`, `clip`,
            `decay_epochs` and `mixed_precision`.
        val: Separate validation data. By default some is held out of `data`.
        test: Separate test data. By default it is the test split of `data`, or is held out.
        preprocessing: How a bare module's inputs are prepared: an `ArrayPreprocessing`, "fit" or a tokeniser.
        limit: Test on a seeded sample of this size.
        train_limit: Train and calibrate on a seeded sample of this size.
        robustness: Benchmarks to measure as well, as in `["fgsm", "cifar-c=CIFAR-10-C"]`.
        robustness_options: Any of `epsilon`, `pgd_steps`, `severity` and `corruption_limit`.
        latency: Measure the speed-up; with "auto", only if the target can run the model. A latency budget always does.
        latency_options: Any of `batch`, `threads`, `seconds`, `watts` and `grid_intensity`.
        original: The original's measurement on the same test samples, if it was made. No control is trained then.
        benign: The classes that are no attack. By default the model's own, or the one called benign or normal.
        false_alarms: Set a threshold that keeps false alarms under this rate, as in "0.1%". "none" takes it out.
        unfamiliar: Add a signal for unfamiliar rows, which at most this share of ordinary ones raise.
        baselines: Also measure a decision "tree" of the same flash, gradient "boosting", or with True both.
        checkpoint: A folder in which the same call goes on from where an earlier one was stopped.
        checkpoint_every: The seconds between checkpoints.
        seed: Seeds the split, the samples and training.
        threads: CPU threads. By default PyTorch's setting stays.
        device: "cpu", "cuda" or "mps". By default the best that is present.
        distributed: Share the work among the processes of `torchrun`. Each must call this, and each gets the result.
        quiet: Show no notes or progress bars. Warnings are still shown.

    Examples:
        >>> result = prune("resnet20", "digits", method="first-blocks", keep="flops=80%", steps=20)
        >>> round(result.flops_reduction_pct)
        23
    """
    settings = PruneSettings(
        request=check_request(method, keep, recovery, options, max_drop, target, precision, repair),
        schedule=Schedule(steps, epochs, training, per_phase),
        timing=validated(LatencyOptions, latency_options or {}, "latency setting"),
        checkpoints=Checkpoints(checkpoint, checkpoint_every),
        rates=Rates.of(benign, false_alarms, unfamiliar),
        seed=seed,
        protect=patterns(protect),
        metric=metric,
        val_metric=val_metric,
        limit=limit,
        train_limit=train_limit,
        round_to=round_to,
        latency=latency,
        robustness=robustness,
        robustness_options=robustness_options,
        baselines=baselines,
    )
    with joined(distributed), runtime(seed, threads, device, quiet) as where:
        reading = TableOptions(seed=seed)
        dataset = gather([model], data, val, test, reading, labels_optional=True, preprocessing=preprocessing)
        return _prune(Subject.of(model, dataset, preprocessing, where, seed, task=task), settings, original)


def _prune(subject: Subject, settings: PruneSettings, original: Measurement | None) -> PruneResult:
    check_task(subject, settings)
    request, seed = settings.request, settings.seed
    learns = settings.schedule.trains and request.recovery != "distill"
    splits, manifest = subject.splits(seed, settings.rates.calibrates, learns)
    detection = DetectorPlan.of(subject, splits, settings.rates)
    baselines = wanted_baselines(settings.baselines, subject, lambda: splits)
    splits = replace(splits, test=subject.labelled(splits.test.limited(settings.limit, seed)))
    comparer = Comparer(subject, splits, detection, settings)

    subject = without_threshold(subject)
    train = subject.feed(splits.train.limited(settings.train_limit, seed)).on_device()
    untrained = "weights" in request.method.budgets and settings.schedule.trains and subject.is_untrained(train)
    check_start(subject, request, untrained)
    by_labels = request.max_drop is not None and settings.val_metric is None
    val = subject.feed(subject.labelled(splits.val) if by_labels else splits.val)
    has_classes = subject.class_count is not None and (by_labels or subject.has_classes(splits.val))
    problem = new_problem(subject, settings, manifest, detection, train, val, has_classes, untrained)
    used, timer = replace(splits, train=train.samples), checked_timer(problem, settings)
    results = ResultBuilder(settings, problem, manifest, comparer, detection, timer, baselines, used)

    run_key = *results.run_key(), *filter(None, [detection.detector])
    with settings.checkpoints.kept_for(subject, problem.trainer, val, *run_key):
        started = time.perf_counter()
        candidate = _solved(problem, request)
        seconds = time.perf_counter() - started + problem.trainer.journal.earlier_seconds
        if untrained and original is None:
            candidate.details["control_history"] = _train_control(problem)
            comparer.subject = detection.original(subject.with_detector(None), splits)
    return results.build(candidate, original, seconds)


def _solved(problem: Problem, request: Request) -> Candidate:
    """Run the method or the search. The random generators are put back, so that a control gets the same batches."""
    method, options, device = request.method, request.options, problem.example.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if request.max_drop is not None:
            candidate = prune_within_drop(problem, method, options, request.max_drop, request.searches_by_time)
        else:
            candidate = solve(problem, lambda each: method.run(each, options))
            is_whole = not candidate.edits and candidate.data is problem.given.data
            if request.limits and is_whole and "weights" not in method.budgets:
                note("The model already meets the budget, so nothing was removed.")
    broadcast(named_tensors(candidate.model).values())
    return candidate


def _train_control(problem: Problem) -> list[dict[str, float | None]]:
    """Train the original as the method's model was trained, but for the pruning: same start, batches and steps."""
    history = History(problem.original, problem.train, problem.val)
    trainer = problem.trainer.another(problem.trainer.allowed)
    trainer.fit(problem.original, trainer.allowed, hooks=[history], keep_zeros=False, label="Training the control")
    return history.epochs
