"""prune()"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, cast, get_args

import torch

from prunelab.artifact import Baseline, Manifest
from prunelab.console import note, warn
from prunelab.data import DataLike, Samples, TableOptions
from prunelab.errors import PrunelabError, unknown, validated
from prunelab.evaluation import Comparison, Measurement
from prunelab.methods import Budget, Job, find_method
from prunelab.methods.budget import Keep, Limit
from prunelab.methods.job import Recovery
from prunelab.methods.registry import Method, Options
from prunelab.pipeline.results import PruneResult, finished, has_collapsed
from prunelab.pipeline.runtime import require_at_least, runtime
from prunelab.pipeline.schedule import Schedule
from prunelab.pipeline.subject import ModelLike, PreprocessingLike, Subject, gather
from prunelab.structure.cost import Cost, measure_cost
from prunelab.structure.running import clone


@dataclass(frozen=True)
class Request:
    method: Method
    limits: tuple[Limit, ...]
    recovery: Recovery
    options: Options


def check_request(method: str | None, keep: Keep, recovery: str, options: Mapping[str, Any] | None) -> Request:
    """All that can be refused without reading a model or data."""
    chosen = find_method(method)
    settings = validated(chosen.options, options or {}, f"{chosen.name} option")
    limits = () if settings.sets_size and not keep else Budget.parse(keep)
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
    steps: int | None = None,
    epochs: int | None = None,
    recovery: Recovery = "labels",
    options: Mapping[str, Any] | None = None,
    protect: str | Sequence[str] = (),
    round_to: int = 1,
    training: Mapping[str, Any] | None = None,
    val: DataLike | None = None,
    test: DataLike | None = None,
    preprocessing: PreprocessingLike | None = None,
    limit: int | None = None,
    train_limit: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str | torch.device | None = None,
    quiet: bool = False,
) -> PruneResult:
    """Prune a copy of the model to the budget `keep`, spending at most `steps` (or `epochs`) on training.

    >>> result = prune("resnet20", "digits", method="first-blocks", keep="flops=80%", steps=20)
    >>> round(result.flops_reduction_pct)
    23
    """
    request = check_request(method, keep, recovery, options)
    chosen, limits, settings = request.method, request.limits, request.options
    schedule = Schedule(steps, epochs, training)
    if chosen.must_train and not schedule.trains:
        raise PrunelabError(f"{chosen.name} has to train. Say for how long with --steps or --epochs.")
    require_at_least(1, limit=limit, train_limit=train_limit, round_to=round_to)
    if round_to > 1 and "width" not in chosen.budgets:
        raise PrunelabError(f"--round-to rounds widths, which {chosen.name} does not change. Leave it out.")

    with runtime(seed, threads, device, quiet) as where:
        subject = Subject.of(
            model, gather([model], data, val, test, TableOptions(seed=seed)), preprocessing, where, seed
        )
        splits, manifest = subject.splits(seed)
        if not subject.given.trained and not subject.bare and not manifest.base.custom:
            warn(f"{manifest.base.name} has no weights, so a random model is pruned. Give --weights, or train it.")
        started = time.perf_counter()
        feed = subject.feed(splits.train.limited(train_limit, seed)).resident()
        example = feed.example()
        job = Job(
            model=clone(subject.model),
            original=subject.model,
            example=example,
            budget=Budget(limits, measure_cost(subject.model, example)),
            train=feed,
            val=subject.feed(splits.val),
            trainer=schedule.trainer(subject, feed, fresh=chosen.fresh),
            recovery=recovery,
            seed=seed,
            protect=(protect,) if isinstance(protect, str) else tuple(protect),
            round_to=round_to,
        )
        chosen.run(job, settings)
        seconds = time.perf_counter() - started
        if not job.edits:
            note("The model already meets the budget, so nothing was removed.")

        tested = splits.test.limited(limit, seed)
        original, manifest, compared_with = _original(subject, manifest, tested)
        pruned = subject.measure(job.model, tested)
        achieved = Cost(pruned.flops, pruned.params)
        if not job.budget.allows(achieved):
            raise RuntimeError(f"{chosen.name} ended at {achieved}, over the ceilings {job.budget.ceilings}.")
        outcome: dict[str, Any] = {
            "method": chosen.name,
            "budget": job.budget.report(achieved),
            "steps": job.trainer.spent,
            "seconds": seconds,
            "collapsed": has_collapsed(job.trainer.diverged, pruned),
            "details": job.details,
        }
        summary = Comparison(original, pruned).to_dict() | {"compared_with": compared_with} | outcome
        step = {
            "command": "prune",
            "method": chosen.name,
            "options": settings.model_dump(mode="json"),
            "keep": [each.text for each in limits],
            "protect": job.protect,
            "round_to": round_to,
            "recovery": recovery,
            "seed": seed,
            "steps": job.trainer.spent,
            "training": asdict(job.trainer.recipe),
        }
        manifest = manifest.model_copy(update={"edits": (*manifest.edits, *job.edits)})
        artifact = finished(subject, job.model, manifest, summary, step)
    return PruneResult(original=original, pruned=pruned, artifact=artifact, **outcome)


def _original(subject: Subject, manifest: Manifest, tested: Samples) -> tuple[Measurement, Manifest, str]:
    """The unpruned model's measurement, which a pruned artifact carries with it."""
    fingerprint, baseline = tested.fingerprint(), manifest.baseline
    if baseline is None:
        original = subject.measure(subject.model, tested)
        baseline = Baseline(test_fingerprint=fingerprint, measurement=original.to_dict())
        return original, manifest.model_copy(update={"baseline": baseline}), "unpruned"
    if baseline.test_fingerprint == fingerprint:
        return Measurement.from_dict(baseline.measurement), manifest, "unpruned"
    warn(
        "The unpruned model was measured on other test samples, so the changes shown are from the pruned model "
        "that was given. `evaluate --against` compares with the unpruned one."
    )
    return subject.measure(subject.model, tested), manifest, "given"
