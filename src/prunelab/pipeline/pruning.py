"""prune()"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, Literal

import torch

from prunelab.console import note
from prunelab.data import DataLike, TableOptions
from prunelab.distributed import broadcast, joined
from prunelab.errors import PrunelabError, validated
from prunelab.evaluation import Measurement
from prunelab.evaluation.history import History
from prunelab.evaluation.robustness.request import Robustness
from prunelab.methods.budget import Keep
from prunelab.methods.job import Job, Recovery
from prunelab.methods.max_drop import prune_within_drop
from prunelab.methods.precision import run_at_precision
from prunelab.pipeline.baselines import BaselinesLike, flash_of, wanted_baselines, with_baselines
from prunelab.pipeline.benchmarks import Benchmarks
from prunelab.pipeline.comparing import Comparer
from prunelab.pipeline.detecting import Detecting, RateLike, Rates, without_threshold
from prunelab.pipeline.gathering import ModelLike, gather
from prunelab.pipeline.jobs import new_job
from prunelab.pipeline.outcome import record_of, result_of
from prunelab.pipeline.prune_checks import check_start, check_task, checked_timer
from prunelab.pipeline.request import Request, check_request
from prunelab.pipeline.results import PruneResult
from prunelab.pipeline.resuming import Checkpoints
from prunelab.pipeline.runtime import require_at_least, runtime
from prunelab.pipeline.schedule import Schedule
from prunelab.pipeline.settling import PreprocessingLike
from prunelab.pipeline.subject import Subject
from prunelab.pipeline.user_metric import Metric, bound_metric
from prunelab.structure.modules.tensors import named_tensors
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
    """Prune a copy of the model to the budget `keep`, spending at most `steps` (or `epochs`) on training.

    With `per_phase`, each of the method's phases gets that many steps, as in the papers. With `max_drop` in the place
    of `keep`, find the smallest model within that many points on validation data, or with `target` the fastest.
    `original` is the measurement to compare with,
    if it was made already on the same test samples; no control is trained then. With `checkpoint`, a
    folder, the same call goes on from where an earlier one was stopped.

    `repair` refits a structured method's cut model to the original in closed form, before any fine-tuning, as `auto`
    always does.

    `task` is "classify", "embed", "match" or a `Task`. `metric` takes a model and returns a number, of which more is
    better. It is reported for both models. `val_metric` is the same on validation data, and `max_drop` is in its units.

    `precision="int8"` quantises for `target`, with a budget or without. The speed-up is measured under a latency
    budget, with `latency=True`, and with `latency="auto"` if the target can run the model.

    `benign`, `false_alarms`, `unfamiliar`, `baselines` and `distributed` are as for `train`. The first three default
    to the model's own. With a false-alarm rate, `max_drop` is in points of detection.

    >>> result = prune("resnet20", "digits", method="first-blocks", keep="flops=80%", steps=20)
    >>> round(result.flops_reduction_pct)
    23
    """
    request = check_request(method, keep, recovery, options, max_drop, target, precision, repair)
    chosen, schedule = request.method, Schedule(steps, epochs, training, per_phase)
    timing = validated(LatencyOptions, latency_options or {}, "latency setting")
    checkpoints, rates = Checkpoints(checkpoint, checkpoint_every), Rates.of(benign, false_alarms, unfamiliar)
    if chosen.must_train and not schedule.trains:
        raise PrunelabError(f"{chosen.name} has to train. Say for how long with `--steps` or `--epochs`.")
    require_at_least(1, limit=limit, train_limit=train_limit, round_to=round_to)
    if (round_to or 1) > 1 and "width" not in chosen.budgets:
        raise PrunelabError(f"`--round-to` rounds widths, which {chosen.name} does not change. Leave it out.")

    with joined(distributed), runtime(seed, threads, device, quiet) as where:
        dataset = gather(
            [model], data, val, test, TableOptions(seed=seed), labels_optional=True, preprocessing=preprocessing
        )
        subject = Subject.of(model, dataset, preprocessing, where, seed, task=task)
        check_task(subject, request, schedule)
        splits, manifest = subject.splits(seed, rates.calibrates)
        detecting, rivals = Detecting.of(subject, splits, rates), wanted_baselines(baselines, subject, lambda: splits)
        tested = subject.labelled(splits.test.limited(limit, seed))
        benchmarks = Benchmarks(robustness, robustness_options, subject, tested, limit, seed)
        comparer = Comparer(
            detecting.original(subject, splits), tested, benchmarks, bound_metric(metric, subject, "metric")
        )
        subject = without_threshold(subject)
        feed = subject.feed(splits.train.limited(train_limit, seed)).resident()
        untrained = "weights" in chosen.budgets and schedule.trains and subject.is_untrained(feed)
        check_start(subject, request, untrained)
        by_labels = max_drop is not None and val_metric is None
        job = new_job(
            subject,
            subject.labelled(splits.val) if by_labels else splits.val,
            manifest,
            feed,
            request,
            schedule,
            timing,
            seed=seed,
            protect=protect,
            round_to=round_to,
            val_metric=val_metric,
            has_classes=subject.class_count is not None and (by_labels or subject.has_classes(splits.val)),
            detecting=detecting,
            untrained=untrained,
        )
        by_time = max_drop is not None and target is not None and "latency" in job.target.resources
        timer = checked_timer(job, request, latency or by_time, is_named=target is not None)
        with checkpoints.kept_for(
            subject,
            job.trainer,
            job.val,
            record_of(request, job),
            sorted(schedule.chosen),
            timing,
            *filter(None, [detecting.detector]),
        ):
            seconds = _run(request, job, by_time)
            if untrained and original is None:
                job.details["control_history"] = _train_control(job)
                comparer.subject = detecting.original(subject.with_detector(None), splits)

        def beside(measurement: Measurement, result: Subject, budget: dict[str, Any]) -> Measurement:
            flash = partial(
                flash_of, partial(job.deployed_result, job.model, job.quantization), budget, bool(job.quantization)
            )
            return with_baselines(
                measurement, rivals, result, replace(splits, train=feed.samples, test=tested), flash, seed
            )

        return result_of(comparer, job, request, manifest, original, seconds, timer, detecting, beside=beside)


def _run(request: Request, job: Job, by_time: bool) -> float:
    """Gives the seconds that it took, with those before any interruption."""
    started, device, inputs = time.perf_counter(), job.example.device, job.train.preprocessing
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if request.max_drop is not None:
            prune_within_drop(job, request.method, request.options, request.max_drop, by_time)
        else:
            run_at_precision(job, request.method, request.options)
            is_whole = not job.edits and job.train.preprocessing == inputs
            if request.limits and is_whole and "weights" not in request.method.budgets:
                note("The model already meets the budget, so nothing was removed.")
    broadcast(named_tensors(job.model).values())
    return time.perf_counter() - started + job.trainer.journal.earlier_seconds


def _train_control(job: Job) -> list[dict[str, float | None]]:
    """Train `job.original` as the method's model was trained, but for the pruning: same start, batches and steps."""
    history = History(job.original, job.train, job.val)
    trainer = job.trainer.another(job.trainer.allowed)
    trainer.fit(job.original, trainer.allowed, hooks=[history], keep_zeros=False, label="Training the control")
    return history.epochs
