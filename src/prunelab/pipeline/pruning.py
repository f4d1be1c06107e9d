"""prune()"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from os import PathLike
from typing import Any, Literal

import torch

from prunelab.artifact import Manifest
from prunelab.console import note, warn
from prunelab.data import DataLike, TableOptions
from prunelab.errors import PrunelabError, validated
from prunelab.evaluation import Comparison, Measurement
from prunelab.evaluation.history import History
from prunelab.evaluation.robustness.request import Robustness
from prunelab.methods import METHODS, Budget, Job
from prunelab.methods.budget import Keep
from prunelab.methods.job import Recovery
from prunelab.methods.max_drop import prune_within_drop
from prunelab.methods.precision import run_at_precision
from prunelab.pipeline.benchmarks import Benchmarks
from prunelab.pipeline.checks import require_class_labels
from prunelab.pipeline.comparing import Comparer
from prunelab.pipeline.gathering import ModelLike, gather
from prunelab.pipeline.request import Request, check_request
from prunelab.pipeline.results import PruneResult, finished, has_collapsed
from prunelab.pipeline.resuming import Checkpoints
from prunelab.pipeline.runtime import require_at_least, runtime
from prunelab.pipeline.schedule import Schedule
from prunelab.pipeline.subject import PreprocessingLike, Subject
from prunelab.pipeline.timing import Race, warn_of_speed
from prunelab.pipeline.user_metric import Metric, bound_metric
from prunelab.structure.cost import Cost, measure_cost
from prunelab.structure.running import clone
from prunelab.structure.weights import count_nonzero_weights, count_weights, prunable_weights
from prunelab.targets.registry import as_shipped, timer_for
from prunelab.targets.target import TimedTarget
from prunelab.targets.timing import LatencyOptions
from prunelab.tasks import Task

MOST_STORED_EVENTS = 50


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
    options: Mapping[str, Any] | None = None,
    protect: str | Sequence[str] = (),
    round_to: int | None = None,
    target: str | None = None,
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
    checkpoint: str | PathLike[str] | None = None,
    checkpoint_every: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str | torch.device | None = None,
    quiet: bool = False,
) -> PruneResult:
    """Prune a copy of the model to the budget `keep`, spending at most `steps` (or `epochs`) on training.

    With `per_phase`, each of the method's phases gets that many steps, as in the papers. With `max_drop` in the place
    of `keep`, find the smallest model within that many points on validation data. `original` is the measurement to
    compare with, if it was made already on the same test samples; no control is trained then. With `checkpoint`, a
    folder, the same call goes on from where an earlier one was stopped.

    `task` is "classify", "embed", "match" or a `Task`. `metric` takes a model and returns a number, of which more is
    better. It is reported for both models. `val_metric` is the same on validation data, and `max_drop` is in its units.

    `precision="int8"` quantises for `target`, with a budget or without. The speed-up is measured under a latency
    budget, with `latency=True`, and with `latency="auto"` if the target can run the model.

    >>> result = prune("resnet20", "digits", method="first-blocks", keep="flops=80%", steps=20)
    >>> round(result.flops_reduction_pct)
    23
    """
    request = check_request(method, keep, recovery, options, max_drop, target, precision)
    chosen, schedule = request.method, Schedule(steps, epochs, training, per_phase)
    timing = validated(LatencyOptions, latency_options or {}, "latency setting")
    checkpoints = Checkpoints(checkpoint, checkpoint_every)
    if chosen.must_train and not schedule.trains:
        raise PrunelabError(f"{chosen.name} has to train. Say for how long with --steps or --epochs.")
    require_at_least(1, limit=limit, train_limit=train_limit, round_to=round_to)
    if (round_to or 1) > 1 and "width" not in chosen.budgets:
        raise PrunelabError(f"--round-to rounds widths, which {chosen.name} does not change. Leave it out.")

    with runtime(seed, threads, device, quiet) as where:
        dataset = gather([model], data, val, test, TableOptions(seed=seed), labels_optional=True)
        subject = Subject.of(model, dataset, preprocessing, where, seed, task=task)
        _check_task(subject, request, schedule)
        splits, manifest = subject.splits(seed)
        tested = subject.labelled(splits.test.limited(limit, seed))
        benchmarks = Benchmarks(robustness, robustness_options, subject, tested, limit, seed)
        comparer = Comparer(subject, tested, benchmarks, bound_metric(metric, subject, "metric"))
        feed = subject.feed(splits.train.limited(train_limit, seed)).resident()
        untrained = "weights" in chosen.budgets and schedule.trains and subject.is_untrained(feed)
        _check_start(subject, request, untrained)
        example, decides_by_labels = feed.example(), max_drop is not None and val_metric is None
        job = Job(
            model=clone(subject.model),
            original=subject.model,
            example=example,
            budget=Budget(request.limits, measure_cost(subject.model, example), count_weights(subject.model)),
            train=feed,
            val=subject.feed(subject.labelled(splits.val) if decides_by_labels else splits.val),
            trainer=schedule.trainer(subject, feed, fresh=chosen.fresh or untrained),
            recovery=request.recovery,
            seed=seed,
            protect=(protect,) if isinstance(protect, str) else tuple(protect),
            round_to=round_to or 1,
            fast_widths=round_to is None and chosen.name == "auto",
            untrained=untrained,
            task=subject.task,
            signature=manifest.signature,
            has_classes=subject.class_count is not None and (decides_by_labels or subject.has_classes(splits.val)),
            val_metric=bound_metric(val_metric, subject, "val_metric"),
            classes=subject.given.classes,
            target=request.target(timing),
            precision=request.precision,
            original_quantization=manifest.quantization,
            chosen_training=schedule.chosen,
        )
        timer = _checked_timer(job, request, latency, is_named=target is not None)
        with checkpoints.kept_for(
            subject, job.trainer, job.val, _record(request, job), sorted(schedule.chosen), timing
        ):
            seconds = _run(request, job)
            if untrained and original is None:
                job.details["control_history"] = _train_control(job)
        comparison, manifest, compared_with, race = _compared(comparer, job, request, timer, manifest, original)
        manifest = manifest.model_copy(update={"edits": (*manifest.edits, *job.edits)})
        if read := manifest.inputs_read():
            job.details["inputs_read"] = read
        outcome = _outcome(request, job, comparison.pruned, race, seconds)
        summary = (
            {"speedup": None}
            | comparison.to_dict()
            | {"compared_with": "control" if untrained else compared_with}
            | outcome
        )
        summary["details"] = _abridged(job.details)
        artifact = finished(subject, job.model, manifest, summary, _record(request, job), job.quantization)
    return PruneResult(**vars(comparison), artifact=artifact, **outcome)


def _check_task(subject: Subject, request: Request, schedule: Schedule) -> None:
    """Say what the task is, and refuse a method or a recovery that needs more than it has."""
    method, signature = request.method, subject.given.manifest.signature
    note(f"Task: {subject.task.name}" + (f", measured at {signature.describe()}" if signature else ""))
    others = ", ".join(each.name for each in METHODS.values() if each.any_task)
    if not method.any_task:
        if not subject.is_plain:
            raise PrunelabError(
                f"{method.name} needs class labels, and a classifier of one tensor with one output. For any other "
                f"model use {others}."
            )
        require_class_labels(subject.data, f"{method.name} needs class labels. These methods do not: {others}.")
    lacks = not subject.has_classes(subject.data.main) or (request.recovery == "tofd" and not subject.is_plain)
    if schedule.trains and request.recovery != "distill" and lacks:
        raise PrunelabError(
            f"--recovery {request.recovery} needs class labels and a classifier. Use --recovery distill."
        )


def _check_start(subject: Subject, request: Request, untrained: bool) -> None:
    base = subject.given.manifest.base
    if untrained and request.recovery != "labels":
        raise PrunelabError(f"--recovery {request.recovery} learns from the original, which is untrained. Use labels.")
    if not (untrained or subject.given.trained or subject.bare or base.custom):
        warn(f"{base.name} has no weights, so a random model is pruned. Give --weights, or train it.")
    if not untrained:
        subject.warn_if_test_samples_may_be_known()
    if request.max_drop is not None and (untrained or subject.has_classes(subject.data.main)):
        _check_validation_data(subject, untrained)


def _run(request: Request, job: Job) -> float:
    """Gives the seconds that it took, with those before any interruption."""
    started, device = time.perf_counter(), job.example.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if request.max_drop is not None:
            prune_within_drop(job, request.method, request.options, request.max_drop)
        else:
            run_at_precision(job, request.method, request.options)
            if request.limits and not job.edits and "weights" not in request.method.budgets:
                note("The model already meets the budget, so nothing was removed.")
    return time.perf_counter() - started + job.trainer.journal.earlier_seconds


def _checked_timer(job: Job, request: Request, latency: bool | str, is_named: bool) -> TimedTarget | None:
    """Refuse a model that the target cannot run, and give the target that will time the result, if one will."""
    timer = timer_for(job.target)
    if is_named or job.precision == "int8":
        job.target.check(job.deployed_original, job.precision == "int8")
    if not latency and not request.latency_limits:
        return None
    try:
        timer.check(job.deployed_original, int8=False)
    except PrunelabError as error:
        if latency != "auto" or request.latency_limits:
            raise
        note(f"The speed-up will not be measured. {error}")
        return None
    return timer


def _compared(
    comparer: Comparer,
    job: Job,
    request: Request,
    timer: TimedTarget | None,
    manifest: Manifest,
    known: Measurement | None,
) -> tuple[Comparison, Manifest, str, Race | None]:
    """Accuracy and time are both those of the final export."""
    export = job.deployed_result(job.model, job.quantization) if timer or job.quantization else None
    shipped = as_shipped(job.model, export) if export else job.model
    comparison, manifest, compared_with = comparer.compare(job.model, shipped, manifest, known)
    if scales := job.quantization:
        layers = len(prunable_weights(job.model))
        integer, stored = len(scales.integer_layers), len(scales.weights)
        job.details["int8"] = {"integer": integer, "weights_only": stored - integer, "float32": max(layers - stored, 0)}
    if timer is None or export is None:
        return comparison, manifest, compared_with, None
    race = Race.run(timer, job.deployed_original, export, request.latency_limits)
    warn_of_speed(race, request.latency_limits, job)
    comparison = comparer.with_times(comparison, compared_with, race, timer)
    if comparison.speedup is None:
        job.details["speedup_over_given"] = race.speedup
    return comparison, manifest, compared_with, race


def _outcome(request: Request, job: Job, pruned: Measurement, race: Race | None, seconds: float) -> dict[str, Any]:
    method, cost, limits = request.method.name, Cost(pruned.flops, pruned.params), request.latency_limits
    budget = job.budget.report(
        cost, count_nonzero_weights(job.model), job.measured | (race.sizes(limits) if race and limits else {})
    )
    over = [kind for kind, ceiling in budget["ceilings"].items() if budget["achieved"][kind] > ceiling]
    if any(not kind.startswith("latency") for kind in over):
        raise RuntimeError(f"{method} ended over its budget: {budget}")
    if race and limits:
        budget["met"] = race.meets(limits)
    return {
        "method": method,
        "task": job.task.name,
        "target": job.target.name,
        "precision": job.precision,
        "budget": budget,
        "steps": job.trainer.spent,
        "seconds": seconds,
        "collapsed": has_collapsed(job.trainer.diverged, pruned),
        "details": job.details,
    }


def _record(request: Request, job: Job) -> dict[str, Any]:
    return {
        "command": "prune",
        "method": request.method.name,
        "task": job.task.name,
        "options": request.options.model_dump(mode="json"),
        "keep": [each.text for each in job.budget.limits],
        "max_drop": request.max_drop,
        "protect": job.protect,
        "round_to": None if job.fast_widths else job.round_to,
        "target": job.target.name,
        "precision": job.precision,
        "recovery": request.recovery,
        "seed": job.seed,
        "steps": job.trainer.spent,
        "training": asdict(job.trainer.recipe),
    }


def _check_validation_data(subject: Subject, untrained: bool) -> None:
    if untrained:
        raise PrunelabError("--max-drop measures from the accuracy of a trained model. Train this one first.")
    first = next(iter(subject.given.manifest.provenance), {})
    held_out = (
        first.get("command") == "train"
        and first.get("steps")
        and first.get("data_fingerprint") == subject.data.main.fingerprint()
    )
    if not subject.data.val and not held_out:
        warn(
            "The validation samples come out of the training data, and the model may have been trained on them. "
            "The drop on new data can then be larger or smaller. Name unseen data with --val."
        )


def _train_control(job: Job) -> list[dict[str, float | None]]:
    """Train `job.original` as the method's model was trained, but for the pruning: same start, batches and steps."""
    history = History(job.original, job.train, job.val)
    trainer = job.trainer.another(job.trainer.allowed)
    trainer.fit(job.original, trainer.allowed, hooks=[history], keep_zeros=False, label="Training the control")
    return history.epochs


def _abridged(details: dict[str, Any]) -> dict[str, Any]:
    """For the artifact, which an event for every step would make larger than the dense model."""
    events = details.get("events", ())
    if len(events) <= MOST_STORED_EVENTS:
        return details
    return details | {
        "events": events[:: -math.ceil(len(events) / MOST_STORED_EVENTS)][::-1],
        "event_count": len(events),
        "recovered_total": sum(event["recovered"] for event in events),
    }
