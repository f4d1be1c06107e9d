"""`prune` and `frontier`, for a model that generates."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from prunelab.api.frontier_folder import FrontierPoint, FrontierResult
from prunelab.api.language.job import Job
from prunelab.api.language.measuring import Measured
from prunelab.api.reading import ModelLike
from prunelab.api.results import PruneResult
from prunelab.api.session import Session
from prunelab.data import DataLike
from prunelab.language.figures import deciding_figure
from prunelab.language.problem import Pruned
from prunelab.language.search import ROUNDS, Trial, at_precision
from prunelab.support.console import note, warn


def prune(session: Session, model: ModelLike, data: DataLike, is_default: bool) -> PruneResult:
    """`is_default` says that the user gave no budget, and so that the drop is one point."""
    options = session.options
    job = Job(session, model, data, cuts=ROUNDS if options.max_drop else 1)
    problem = job.problem
    if job.auto:
        job.auto.planner.require_reachable(problem.budget)
    # What quantising alone gives is shown beside a cut, since it is often the better buy.
    has_rival = job.precision.is_quantised and bool(options.limits) and options.original is None
    with job.resumable():
        job.keep_to_time(results=1 + has_rival)
        if options.max_drop is None:
            pruned = job.cut(problem.budget, problem.trainer)
            pruned.artifact = at_precision(pruned.artifact, job.precision)
        else:
            pruned = _within_drop(job, options.max_drop, by_time=is_default or options.target is not None)

    models = [pruned.artifact, *[at_precision(job.given, job.precision)] * has_rival]
    measured = [job.original, *map(job.bench.measured, models)]
    if options.latency or problem.budget.of_kind("latency"):
        measured = job.bench.timed(measured)
    original, final, *rivals = measured
    for rival in rivals:
        pruned.details["quantised_alone"] = rival.measurement.to_dict()
    return job.result(pruned, final, original, problem.budget)


def _within_drop(job: Job, points: float, by_time: bool) -> Pruned:
    """Return the fastest model, or else the smallest, that loses at most so many points on validation data."""
    search, bench = job.search()
    figure = deciding_figure(search.original)
    note(
        f"This finds the {'fastest' if by_time else 'smallest'} model within {points:g} of {figure.replace('_', ' ')}."
    )
    found = search.within(points)
    if not found:
        warn(f"No model in {job.precision} is within the drop, so this is the original, without quantising.")
        found = replace(search, precisions=job.target.precisions[:1]).unpruned()
    sizes = [float(each.bytes) for each in found]
    if by_time and len(found) > 1:
        sizes = [each["latency_ms"] for each in bench.times([each.pruned.artifact for each in found])]
    best = found[sizes.index(min(sizes))]
    record: dict[str, Any] = {"points": points, "of": figure, "drop_pp": best.drop, "margin_pp": best.margin}
    record["validation_samples"] = len(bench.examples)
    return replace(best.pruned, details=best.pruned.details | {"max_drop": record}, steps=job.problem.trainer.spent)


def frontier(session: Session, model: ModelLike, data: DataLike) -> FrontierResult:
    """The baselines are the unpruned model at each of the target's precisions."""
    count = session.options.points
    job = Job(session, model, data, cuts=count)
    with job.resumable(count):
        job.keep_to_time(results=count + len(job.target.precisions) - 1)
        search, bench = job.search()
        whole = search.baselines(job.given, job.target.precisions)
        trials = search.sweep(count)
    times = dict(zip([*whole, *trials], bench.times([each.pruned.artifact for each in (*whole, *trials)]), strict=True))
    chosen = _unbeaten(trials, whole, {trial: each["latency_ms"] for trial, each in times.items()}, count)

    wanted = [*whole, *chosen]
    measured = job.bench.timed([job.original, *(job.bench.measured(each.pruned.artifact) for each in wanted[1:])])
    found = [_point(job, trial, each, measured[0]) for trial, each in zip(wanted, measured, strict=True)]
    baselines = [
        replace(each, name=each.result.precision if n else "original") for n, each in enumerate(found[: len(whole)])
    ]
    ranked = sorted(found[len(whole) :], key=lambda each: each.speedup)
    points = [replace(each, name=f"point-{number}") for number, each in enumerate(ranked, 1)]
    cautions = [] if points else ["No cut was both faster and better than the unpruned model at some precision."]
    for caution in cautions:
        warn(caution)
    steps, figure = job.problem.trainer.spent, deciding_figure(search.original)
    return FrontierResult(points, baselines, figure, job.target.name, steps, job.seconds, cautions)


def _unbeaten(trials: list[Trial], others: list[Trial], times: dict[Trial, float], count: int) -> list[Trial]:
    """Return up to so many of the trials that no other model beats in both time and drop, spread over their times."""
    unbeaten = [
        trial
        for trial in sorted(trials, key=times.__getitem__)
        if not any(times[each] < times[trial] and each.drop <= trial.drop for each in (*trials, *others))
    ]
    while len(unbeaten) > count:
        # Of the two that are nearest in time, the faster one goes.
        gaps = [times[slower] / times[faster] for faster, slower in pairwise(unbeaten)]
        del unbeaten[gaps.index(min(gaps))]
    return unbeaten


def _point(job: Job, trial: Trial, measured: Measured, original: Measured) -> FrontierPoint:
    result = job.result(trial.pruned, measured, original, job.problem.budget)
    kept = {name: (left, whole) for name, (left, whole) in result.details["kept"].items()}
    tokens = result.details.get("vocabulary")
    kept |= {"tokens": (tokens["tokens"], tokens["of"])} if tokens else {}
    return FrontierPoint("", job.given.manifest.base.name, result, result.speedup or 1.0, trial.drop, kept)
