"""What a finished job comes to: its comparison with the original, its budget and its record."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from prunelab.artifact import Manifest
from prunelab.artifact.detector import Detector
from prunelab.console import warn
from prunelab.evaluation import Comparison, Measurement
from prunelab.methods.job import Job
from prunelab.pipeline.comparing import Comparer
from prunelab.pipeline.detecting import Detecting
from prunelab.pipeline.request import Request
from prunelab.pipeline.results import PruneResult, finished, has_collapsed
from prunelab.pipeline.subject import Subject
from prunelab.pipeline.timing import Race, warn_of_speed
from prunelab.structure.cost.counting import Cost
from prunelab.structure.modules.weights import count_nonzero_weights, prunable_weights
from prunelab.targets.registry import as_shipped, provider_of
from prunelab.targets.target import TimedTarget

MOST_STORED_EVENTS = 50


def result_of(
    comparer: Comparer,
    job: Job,
    request: Request,
    manifest: Manifest,
    known: Measurement | None,
    seconds: float,
    timer: TimedTarget | None,
    detecting: Detecting,
    race: Race | None = None,
    beside: Callable[[Measurement, Subject, dict[str, Any]], Measurement] | None = None,
) -> PruneResult:
    """`known` is the original's measurement, and `race` the timing of the two, if those were made already.

    `beside` adds to the result's measurement, given the result and its budget.
    """
    manifest = manifest.model_copy(update={"detector": _calibrated(job, request, detecting)})
    comparison, manifest, compared_with, race = _compared(comparer, job, request, timer, manifest, known, race)
    manifest = manifest.model_copy(update={"edits": (*manifest.edits, *job.edits)})
    if read := manifest.inputs_read():
        job.details["inputs_read"] = read
    if manifest.preprocessing != comparer.subject.given.preprocessing:
        job.details["input_shape"] = list(manifest.preprocessing.shape or ())
    outcome = _outcome(request, job, comparison.pruned, race, seconds)
    subject = comparer.subject.taking(manifest.preprocessing, manifest.signature).with_detector(manifest.detector)
    if beside:
        comparison = replace(comparison, pruned=beside(comparison.pruned, subject, outcome["budget"]))
    summary = (
        {"speedup": None} | comparison.to_dict() | {"compared_with": "control" if job.untrained else compared_with}
    )
    summary |= outcome | {"details": _abridged(job.details)}
    artifact = finished(subject, job.model, manifest, summary, record_of(request, job), job.quantization)
    return PruneResult(**vars(comparison), artifact=artifact, **outcome)


def _calibrated(job: Job, request: Request, detecting: Detecting) -> Detector | None:
    """Sets the threshold of the job's model, and measures its flash again."""

    def shipped() -> nn.Module:
        return (
            as_shipped(job.model, job.deployed_result(job.model, job.quantization)) if job.quantization else job.model
        )

    if (detector := detecting.calibrate(job.model, shipped, job.train, job.val)) is None:
        return None
    job.familiar = detector.familiar
    if "flash" in job.measured and (target := provider_of("flash", job.target)):
        int8 = job.precision == "int8" or getattr(request.options, "int8", False)
        flash = target.resources["flash"](target, job.deployed_original, int8)
        job.measured["flash"] = (
            flash.measure(job.deployed_result(job.model, job.quantization)),
            *job.measured["flash"][1:],
        )
    return detector


def _compared(
    comparer: Comparer,
    job: Job,
    request: Request,
    timer: TimedTarget | None,
    manifest: Manifest,
    known: Measurement | None,
    race: Race | None,
) -> tuple[Comparison, Manifest, str, Race | None]:
    """Accuracy and time are both those of the final export."""
    manifest = manifest.model_copy(update={"preprocessing": job.train.preprocessing, "signature": job.signature})
    export = job.deployed_result(job.model, job.quantization) if timer or job.quantization else None
    shipped = as_shipped(job.model, export) if export else job.model
    comparison, manifest, compared_with = comparer.compare(job.model, shipped, manifest, known)
    if scales := job.quantization:
        layers = len(prunable_weights(job.model))
        # The C finds its activations' scales as it runs.
        stored = len(scales.weights)
        integer = len(scales.integer_layers) if job.target.integer_kernels else stored
        job.details["int8"] = {"integer": integer, "weights_only": stored - integer, "float32": max(layers - stored, 0)}
    if timer is None or export is None:
        return comparison, manifest, compared_with, None
    if race is None:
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
    if any(not kind.startswith("latency") and kind not in job.measured for kind in over):
        raise RuntimeError(f"{method} ended over its budget: {budget}")
    for kind in (kind for kind in over if not kind.startswith("latency")):
        warn(f"The final model takes {budget['achieved'][kind]:,.0f} bytes of {kind}. Ask for a little less.")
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


def record_of(request: Request, job: Job) -> dict[str, Any]:
    return {
        "command": "prune",
        "method": request.method.name,
        "task": job.task.name,
        "options": request.options.model_dump(mode="json"),
        "keep": [each.text for each in job.budget.limits],
        "max_drop": request.max_drop,
        "protect": job.protect,
        "round_to": None if job.fast_widths else job.round_to,
        **job.target.provenance(),
        "precision": job.precision,
        "recovery": request.recovery,
        "seed": job.seed,
        "steps": job.trainer.spent,
        "training": asdict(job.trainer.recipe),
    } | ({"repair": True} if request.repair else {})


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
