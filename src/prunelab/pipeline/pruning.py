"""prune()"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, cast, get_args

import torch

from prunelab.artifact import Baseline, Manifest
from prunelab.console import note, warn
from prunelab.data import DataLike, Samples, TableOptions
from prunelab.errors import PrunelabError, unknown, validated
from prunelab.evaluation import Comparison, Measurement
from prunelab.evaluation.history import History
from prunelab.evaluation.latency import LatencyOptions, Timed, interleaved
from prunelab.evaluation.measurement import WHEN_ASKED
from prunelab.evaluation.robustness.request import Robustness
from prunelab.methods import Budget, Job, find_method
from prunelab.methods.budget import Keep, Limit
from prunelab.methods.job import Recovery
from prunelab.methods.max_drop import prune_within_drop
from prunelab.methods.registry import Method, Options
from prunelab.pipeline.benchmarks import Benchmarks
from prunelab.pipeline.gathering import ModelLike, gather
from prunelab.pipeline.results import PruneResult, finished, has_collapsed
from prunelab.pipeline.runtime import require_at_least, runtime
from prunelab.pipeline.schedule import Schedule
from prunelab.pipeline.subject import PreprocessingLike, Subject
from prunelab.structure.cost import Cost, measure_cost
from prunelab.structure.running import clone
from prunelab.structure.weights import count_nonzero_weights, count_weights
from prunelab.training import Trainer

MOST_STORED_EVENTS = 50


@dataclass(frozen=True)
class Request:
    method: Method
    limits: tuple[Limit, ...]
    recovery: Recovery
    options: Options


def check_request(
    method: str | None,
    keep: Keep,
    recovery: str | None,
    options: Mapping[str, Any] | None,
    max_drop: float | None = None,
) -> Request:
    """All that can be refused without reading a model or data."""
    chosen = find_method(method)
    settings = validated(chosen.options, options or {}, f"{chosen.name} option")
    if max_drop is not None and (keep or settings.sets_size):
        raise PrunelabError("--max-drop finds the size by itself. Give it or a size, not both.")
    if max_drop is not None and not 0 < max_drop < 100:
        raise PrunelabError(f"--max-drop is in points of accuracy, above 0 and below 100, not {max_drop:g}.")
    limits = () if max_drop or (settings.sets_size and not keep) else Budget.parse(keep)
    recovery = recovery or chosen.recovery
    chosen.check(limits)
    if recovery not in get_args(Recovery):
        raise unknown("recovery", recovery, get_args(Recovery))
    return Request(chosen, limits, cast(Recovery, recovery), settings)


def prune(
    model: ModelLike,
    data: DataLike,
    *,
    method: str | None = None,
    keep: Keep = (),
    max_drop: float | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    per_phase: bool = False,
    recovery: Recovery | None = None,
    options: Mapping[str, Any] | None = None,
    protect: str | Sequence[str] = (),
    round_to: int = 1,
    training: Mapping[str, Any] | None = None,
    val: DataLike | None = None,
    test: DataLike | None = None,
    preprocessing: PreprocessingLike | None = None,
    limit: int | None = None,
    train_limit: int | None = None,
    robustness: Robustness = (),
    robustness_options: Mapping[str, Any] | None = None,
    latency: bool = False,
    latency_options: Mapping[str, Any] | None = None,
    original: Measurement | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str | torch.device | None = None,
    quiet: bool = False,
) -> PruneResult:
    """Prune a copy of the model to the budget `keep`, spending at most `steps` (or `epochs`) on training.

    With `max_drop` in its place, find the smallest model within that many points on validation data.

    With `per_phase`, each of the method's phases gets that many, as in the papers. `original` is the measurement
    to compare with, if it was made already on the same test samples; no control is trained then.

    >>> result = prune("resnet20", "digits", method="first-blocks", keep="flops=80%", steps=20)
    >>> round(result.flops_reduction_pct)
    23
    """
    request = check_request(method, keep, recovery, options, max_drop)
    recovery = request.recovery
    chosen, limits, settings = request.method, request.limits, request.options
    schedule = Schedule(steps, epochs, training, per_phase)
    timing = validated(LatencyOptions, latency_options or {}, "latency setting")
    if chosen.must_train and not schedule.trains:
        raise PrunelabError(f"{chosen.name} has to train. Say for how long with --steps or --epochs.")
    require_at_least(1, limit=limit, train_limit=train_limit, round_to=round_to)
    if round_to > 1 and "width" not in chosen.budgets:
        raise PrunelabError(f"--round-to rounds widths, which {chosen.name} does not change. Leave it out.")

    with runtime(seed, threads, device, quiet) as where:
        subject = Subject.of(
            model,
            gather([model], data, val, test, TableOptions(seed=seed), chosen.labels_optional),
            preprocessing,
            where,
            seed,
        )
        splits, manifest = subject.splits(seed)
        tested = splits.test.limited(limit, seed)
        benchmarks = Benchmarks(robustness, robustness_options, subject, tested, limit, seed)
        # Now, so that a model that ONNX cannot express is refused before the work.
        unpruned = Timed(subject.deployed(subject.model), timing) if latency else None
        feed = subject.feed(splits.train.limited(train_limit, seed)).resident()
        untrained = "weights" in chosen.budgets and schedule.trains and subject.is_untrained(feed)
        if untrained and recovery != "labels":
            raise PrunelabError(f"--recovery {recovery} learns from the original, which is untrained. Use labels.")
        if not (untrained or subject.given.trained or subject.bare or manifest.base.custom):
            warn(f"{manifest.base.name} has no weights, so a random model is pruned. Give --weights, or train it.")
        started = time.perf_counter()
        example = feed.example()
        job = Job(
            model=clone(subject.model),
            original=subject.model,
            example=example,
            budget=Budget(limits, measure_cost(subject.model, example), count_weights(subject.model)),
            train=feed,
            val=subject.feed(splits.val),
            trainer=schedule.trainer(subject, feed, fresh=chosen.fresh or untrained),
            recovery=recovery,
            seed=seed,
            protect=(protect,) if isinstance(protect, str) else tuple(protect),
            round_to=round_to,
            untrained=untrained,
            classes=subject.given.classes,
            latency=timing,
            chosen_training=schedule.chosen,
        )
        with torch.random.fork_rng([where] if where.type == "cuda" else []):
            if max_drop is None:
                chosen.run(job, settings)
            else:
                _check_validation_data(subject, untrained)
                prune_within_drop(job, chosen, settings, max_drop)
        seconds = time.perf_counter() - started
        if untrained and original is None:
            job.details["control_history"] = _train_control(job)
        if not job.edits and max_drop is None and "weights" not in chosen.budgets:
            note("The model already meets the budget, so nothing was removed.")

        original, manifest, compared_with = _original(subject, manifest, tested, benchmarks, original)
        pruned = benchmarks.added_to(subject.measure(job.model, tested), job.model)
        if unpruned:
            timings = interleaved([unpruned, Timed(subject.deployed(job.model), timing)], timing.seconds)
            before, after = (each.to_fields(timing) for each in timings)
            # The model that was given may be a pruned one, whose time is not the original's.
            original = replace(original, **before) if original.params == job.budget.start.params else original
            pruned = replace(pruned, **after)
        if (pruned.robustness and not original.robustness) or (pruned.latency_ms and not original.latency_ms):
            warn(
                "The unpruned model is not at hand, so only accuracy has a change. `evaluate --against` gives the rest."
            )
        achieved = Cost(pruned.flops, pruned.params)
        budget = job.budget.report(achieved, count_nonzero_weights(job.model), job.measured)
        if any(budget["achieved"][kind] > ceiling for kind, ceiling in budget["ceilings"].items()):
            raise RuntimeError(f"{chosen.name} ended over its budget: {budget}")
        manifest = manifest.model_copy(update={"edits": (*manifest.edits, *job.edits)})
        if read := manifest.inputs_read():
            job.details["inputs_read"] = read
        outcome: dict[str, Any] = {
            "method": chosen.name,
            "budget": budget,
            "steps": job.trainer.spent,
            "seconds": seconds,
            "collapsed": has_collapsed(job.trainer.diverged, pruned),
            "details": job.details,
        }
        summary = (
            Comparison(original, pruned).to_dict()
            | {"compared_with": "control" if untrained else compared_with}
            | outcome
            | {"details": _abridged(job.details)}
        )
        step = {
            "command": "prune",
            "method": chosen.name,
            "options": settings.model_dump(mode="json"),
            "keep": [each.text for each in job.budget.limits],
            "max_drop": max_drop,
            "protect": job.protect,
            "round_to": round_to,
            "recovery": recovery,
            "seed": seed,
            "steps": job.trainer.spent,
            "training": asdict(job.trainer.recipe),
        }
        artifact = finished(subject, job.model, manifest, summary, step)
    return PruneResult(original=original, pruned=pruned, artifact=artifact, **outcome)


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
    trainer = Trainer(job.train, job.trainer.recipe, job.trainer.allowed)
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


def _original(
    subject: Subject, manifest: Manifest, tested: Samples, benchmarks: Benchmarks, known: Measurement | None
) -> tuple[Measurement, Manifest, str]:
    """The unpruned model's measurement, which a pruned artifact carries with it."""
    fingerprint, baseline = tested.fingerprint(), manifest.baseline

    def of_given() -> Measurement:
        return known or benchmarks.added_to(subject.measure(subject.model, tested), subject.model)

    if baseline is None:
        original = of_given()
        baseline = Baseline(test_fingerprint=fingerprint, measurement=original.to_dict())
        return original, manifest.model_copy(update={"baseline": baseline}), "unpruned"
    if known:
        return known, manifest, "given"
    if baseline.test_fingerprint == fingerprint:
        # Its benchmarks may have had other settings than those asked for now.
        plain = {key: value for key, value in baseline.measurement.items() if key not in WHEN_ASKED}
        return Measurement.from_dict(plain), manifest, "unpruned"
    warn(
        "The unpruned model was measured on other test samples, so the changes shown are from the pruned model "
        "that was given. `evaluate --against` compares with the unpruned one."
    )
    return of_given(), manifest, "given"
