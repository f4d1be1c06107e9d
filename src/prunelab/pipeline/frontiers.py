"""frontier()"""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from prunelab.artifact import Manifest
from prunelab.artifact.folder import claimed
from prunelab.console import note, progress, warn
from prunelab.data import DataLike, Samples, Splits, TableOptions
from prunelab.distributed import joined, only_on_rank_zero, rank
from prunelab.errors import PrunelabError, validated
from prunelab.methods.auto.options import AutoOptions
from prunelab.methods.drops import ONE_SIDED_95
from prunelab.methods.frontier.points import Point
from prunelab.methods.frontier.sweep import Sweep, Swept
from prunelab.methods.job import Job
from prunelab.pipeline.benchmarks import Benchmarks
from prunelab.pipeline.comparing import Comparer
from prunelab.pipeline.detecting import Detecting, Rates, without_threshold
from prunelab.pipeline.frontier_folder import FrontierPoint, FrontierResult
from prunelab.pipeline.gathering import ModelLike, gather
from prunelab.pipeline.jobs import new_job
from prunelab.pipeline.outcome import record_of, result_of
from prunelab.pipeline.prune_checks import check_start, check_task, check_validation_data, checked_timer
from prunelab.pipeline.request import Request, frontier_request
from prunelab.pipeline.resuming import Checkpoints
from prunelab.pipeline.runtime import require_at_least, runtime
from prunelab.pipeline.schedule import Schedule
from prunelab.pipeline.settling import PreprocessingLike
from prunelab.pipeline.subject import Subject
from prunelab.pipeline.timing import Race, warn_if_busy
from prunelab.pipeline.user_metric import Metric, bound_metric
from prunelab.structure.edits.factors import is_pair
from prunelab.structure.edits.merging import DEPTHS, merges_tokens
from prunelab.structure.modules.running import WEIGHT_LAYERS, clone
from prunelab.structure.modules.tensors import weights_digest
from prunelab.targets.registry import timer_for
from prunelab.targets.timing import LatencyOptions, interleaved
from prunelab.tasks import Task
from prunelab.wording import worded

# Neighbouring points are about so many points of accuracy apart, and answer about this share of the inputs otherwise.
USUAL_GAP, USUAL_DISAGREEMENT = 2.0, 0.1


@dataclass(frozen=True)
class Given:
    """One of the models that a frontier starts from."""

    name: str
    job: Job
    comparer: Comparer
    manifest: Manifest
    detecting: Detecting


def frontier(
    models: ModelLike | Sequence[ModelLike],
    data: DataLike,
    *,
    out: str | PathLike[str] | None = None,
    force: bool = False,
    points: int = 6,
    steps: int | None = None,
    epochs: int | None = None,
    target: str | PathLike[str] | None = None,
    precision: str | None = None,
    task: str | Task | None = None,
    metric: Metric | None = None,
    val_metric: Metric | None = None,
    options: Mapping[str, Any] | None = None,
    protect: str | Sequence[str] = (),
    training: Mapping[str, Any] | None = None,
    val: DataLike | None = None,
    test: DataLike | None = None,
    preprocessing: PreprocessingLike | None = None,
    limit: int | None = None,
    train_limit: int | None = None,
    latency_options: Mapping[str, Any] | None = None,
    checkpoint: str | PathLike[str] | None = None,
    checkpoint_every: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    device: str | torch.device | None = None,
    distributed: bool = False,
    quiet: bool = False,
) -> FrontierResult:
    """Find the fastest model for each accuracy: at most `points`, from the original down to collapse.

    Of several `models` of one task, the first is the original. `steps` (or `epochs`) are for all points together.
    Without `precision`, both are tried. `options` are `auto`'s, and `resize` is on unless they say otherwise. With
    `out`, the result is saved there. The other arguments are as for `prune`.
    """
    listed = list(models) if isinstance(models, list | tuple) else [cast(ModelLike, models)]
    request, schedule = frontier_request(len(listed), options, target, precision), Schedule(steps, epochs, training)
    timing = validated(LatencyOptions, latency_options or {}, "latency setting")
    checkpoints = Checkpoints(checkpoint, checkpoint_every)
    require_at_least(1, points=points, limit=limit, train_limit=train_limit)

    def claim() -> AbstractContextManager[None]:
        return nullcontext() if out is None else claimed(Path(out).expanduser(), force, [*listed, data, val, test])

    with joined(distributed), only_on_rank_zero(claim), runtime(seed, threads, device, quiet) as where:
        started = time.perf_counter()
        dataset = gather(
            listed, data, val, test, TableOptions(seed=seed), labels_optional=True, preprocessing=preprocessing
        )
        subjects = [Subject.of(model, dataset, preprocessing, where, seed, task=task) for model in listed]
        planned, given = [subject.splits(seed) for subject in subjects], list[Given]()
        first, splits = subjects[0], planned[0][0]
        _require_one_task(subjects, [own for own, _ in planned], has_metric=bool(metric or val_metric))
        check_task(first, request, schedule)
        if first.data.labelled:
            check_validation_data(first, untrained=False)
        splits = replace(splits, val=first.labelled(splits.val), test=first.labelled(splits.test.limited(limit, seed)))
        for name, subject, (own, manifest) in zip(_names(subjects), subjects, planned, strict=True):
            check_start(subject, request, untrained=False)
            own = Splits(own.train, _like(splits.val, own.val), _like(splits.test, own.test))
            feed = subject.feed(own.train.limited(train_limit, seed)).resident().keeping()
            # All take the first one's rates.
            detecting = Detecting.of(subject.with_detector(first.given.manifest.detector), own, Rates())
            job = new_job(
                without_threshold(subject),
                own.val,
                manifest,
                feed,
                request,
                schedule,
                timing,
                seed=seed,
                protect=protect,
                round_to=None,
                val_metric=val_metric,
                has_classes=subject.class_count is not None,
                detecting=detecting,
            )
            job.val = job.val.keeping()
            checked_timer(job, request, True, is_named=target is not None)
            benchmarks = Benchmarks((), None, subject, own.test, limit, seed)
            comparer = Comparer(
                detecting.original(subject, own), own.test, benchmarks, bound_metric(metric, subject, "metric")
            )
            given.append(Given(name, job, comparer, manifest, detecting))
        root, cautions = given[0].job, _cautions(given[0].job)
        precisions = list(request.target.precisions) if precision is None else [request.precision]
        digests = [weights_digest(subject.model) for subject in subjects]
        settings = record_of(request, root), sorted(schedule.chosen), timing, digests, points, precisions
        with checkpoints.kept_for(first, root.trainer, root.val, *settings):
            for each in given:
                each.job.trainer.journal = root.trainer.journal
            swept = Sweep([each.job for each in given], cast(AutoOptions, request.options), precisions).run(points)
        if not swept.points:
            cautions.append(worded("No model was faster than the original without collapsing. Try more `--steps`."))
            warn(cautions[-1])
        found, baselines = _measured(swept, given, request)
        seconds = time.perf_counter() - started + root.trainer.journal.earlier_seconds
        result = FrontierResult(found, baselines, swept.what, root.target.name, root.trainer.spent, seconds, cautions)
        if out is not None and not rank():
            note(f"Saved {result.save(out, force=force)}")
    return result


def _require_one_task(subjects: Sequence[Subject], splits: Sequence[Splits], has_metric: bool) -> None:
    first = subjects[0]
    for number, (other, own) in enumerate(zip(subjects[1:], splits[1:], strict=True), 2):
        if (other.task.name, other.class_count, other.data.classes) != (
            first.task.name,
            first.class_count,
            first.data.classes,
        ):
            raise PrunelabError(
                f"Model {number} has another task than the first, or other classes, or another order of them. "
                "Train them all on the same data."
            )
        if not (first.class_count or has_metric):
            raise PrunelabError("Several models can be compared only by a class for each input, or by val_metric=.")
        if has_metric and not other.takes_inputs_like(first):
            raise PrunelabError(f"A metric gives all models the same inputs, and model {number} takes other ones.")
        if not (own.val.rows.equal(splits[0].val.rows) and own.test.rows.equal(splits[0].test.rows)):
            raise PrunelabError(
                f"Model {number} split this data otherwise than the first, so each was trained on some of what the "
                "other holds out. Train them with the same `--seed`, or name separate data with `--val` and `--test`."
            )


def _like(chosen: Samples, own: Samples) -> Samples:
    """The same rows and labels, as another model reads them."""
    return replace(chosen, store=own.store)


def _names(subjects: Sequence[Subject]) -> list[str]:
    names = [subject.given.manifest.base.name for subject in subjects]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def _cautions(job: Job) -> list[str]:
    needed = math.ceil(USUAL_DISAGREEMENT * (100 * ONE_SIDED_95 / USUAL_GAP) ** 2)
    if not job.has_classes or job.val_metric or len(job.val) >= needed:
        return []
    gap = USUAL_GAP * math.sqrt(needed / max(len(job.val), 1))
    caution = (
        f"{len(job.val):,} validation samples cannot tell models apart that are within about {gap:.1f} points. "
        f"For {USUAL_GAP:g} points it takes {needed:,}. Give more with `--val`."
    )
    warn(caution)
    return [worded(caution)]


def _measured(
    swept: Swept, given: Sequence[Given], request: Request
) -> tuple[list[FrontierPoint], list[FrontierPoint]]:
    """On the test samples, and in one fresh timing of all the exports."""
    timer, wanted = timer_for(given[0].job.target), list(dict.fromkeys([*swept.baselines.values(), *swept.points]))
    sources = sorted({point.source for point in wanted})
    exports = [given[source].job.deployed_original for source in sources]
    exports += [point.job.deployed_result(point.job.model, point.job.quantization) for point in wanted[1:]]
    timings = interleaved(
        [timer.timed(each) for each in progress(exports, "Exporting", len(exports))], timer.timing.seconds
    )
    warn_if_busy(*timings)
    starts, times = dict(zip(sources, timings, strict=False)), [timings[0], *timings[len(sources) :]]
    known, found = {source: given[source].comparer.given() for source in sources}, dict[Point, FrontierPoint]()
    for point, timing in zip(wanted, times, strict=True):
        source = given[point.source]
        job = replace(point.job, model=clone(point.job.model), budget=source.job.budget, details={})
        race = Race(starts[point.source], timing)
        result = result_of(
            source.comparer, job, request, source.manifest, known[point.source], 0.0, timer, source.detecting, race
        )
        before, after = _sizes(source.job.original), _sizes(job.model)
        kept = {name: (after[name], before[name]) for name in before}
        kept |= {"merges": (len(DEPTHS), 0)} if merges_tokens(job.model) else {}
        found[point] = FrontierPoint("", source.name, result, timings[0].median / timing.median, point.drop, kept)
    ranked = sorted((found[point] for point in swept.points), key=lambda each: each.speedup)
    return (
        [replace(each, name=f"point-{number}") for number, each in enumerate(ranked, 1)],
        [replace(found[point], name=name) for name, point in swept.baselines.items()],
    )


def _sizes(model: nn.Module) -> dict[str, int]:
    """A split layer counts as one, with the channels of its second factor."""
    pairs = [module for module in model.modules() if isinstance(module, nn.Sequential) and is_pair(module)]
    firsts = {module for pair in pairs for module in pair[0].modules()}
    layers = [module for module in model.modules() if isinstance(module, WEIGHT_LAYERS) and module not in firsts]
    seconds = {module for pair in pairs for module in pair[1].modules()}
    channels = sum(len(layer.weight) for layer in layers)
    return {"layers": len(layers), "channels": channels, "splits": len(seconds.intersection(layers))}
