"""From a subject and a request to the Job that a method is given."""

from collections.abc import Sequence

from prunelab.artifact import Manifest
from prunelab.data import Feed, Samples
from prunelab.methods.budget import Budget
from prunelab.methods.job import Job
from prunelab.pipeline.detecting import Detecting
from prunelab.pipeline.request import Request
from prunelab.pipeline.schedule import Schedule
from prunelab.pipeline.subject import Subject
from prunelab.pipeline.user_metric import Metric, bound_metric
from prunelab.structure.cost.counting import measure_cost
from prunelab.structure.modules.running import clone
from prunelab.structure.modules.weights import count_weights
from prunelab.targets.timing import LatencyOptions


def new_job(
    subject: Subject,
    val: Samples,
    manifest: Manifest,
    feed: Feed,
    request: Request,
    schedule: Schedule,
    timing: LatencyOptions,
    *,
    seed: int,
    protect: str | Sequence[str],
    round_to: int | None,
    val_metric: Metric | None,
    has_classes: bool,
    detecting: Detecting,
    untrained: bool = False,
) -> Job:
    """`feed` has the samples to train on. `has_classes` says whether the labels of `val` are the model's classes."""
    example, target = feed.example(), request.target(timing)
    target.require_suited(manifest, lambda: subject.deployed(subject.model), request.precision)
    return Job(
        model=clone(subject.model),
        original=subject.model,
        example=example,
        budget=Budget(request.limits, measure_cost(subject.model, example), count_weights(subject.model)),
        train=feed,
        val=subject.feed(val),
        trainer=schedule.trainer(subject, feed, fresh=request.method.fresh or untrained),
        recovery=request.recovery,
        seed=seed,
        protect=(protect,) if isinstance(protect, str) else tuple(protect),
        round_to=round_to or 1,
        fast_widths=round_to is None and request.method.name == "auto",
        untrained=untrained,
        task=subject.task,
        signature=manifest.signature,
        has_classes=has_classes,
        val_metric=bound_metric(val_metric, subject, "val_metric"),
        classes=subject.given.classes,
        target=target,
        precision=request.precision,
        original_quantization=manifest.quantization,
        chosen_training=schedule.chosen,
        repair=request.repair,
        alarms=detecting.alarms,
        familiar=detecting.detector.familiar if detecting.detector else None,
    )
