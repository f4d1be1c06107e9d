"""Finding the fastest model for each accuracy: `frontier`."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from prunelab.api.comparing import Comparer
from prunelab.api.detecting import DetectorPlan, Rates, without_threshold
from prunelab.api.frontier_folder import FrontierPoint, FrontierResult
from prunelab.api.outcome import ResultBuilder
from prunelab.api.preprocessing import PreprocessingLike
from prunelab.api.problems import new_problem
from prunelab.api.prune_checks import check_start, check_task, check_validation_data, checked_timer
from prunelab.api.reading import ModelLike, gather
from prunelab.api.request import frontier_request
from prunelab.api.resuming import Checkpoints
from prunelab.api.schedule import Schedule
from prunelab.api.session import require_at_least, runtime
from prunelab.api.settings import PruneSettings, patterns
from prunelab.api.subject import Subject
from prunelab.api.timing import PairedTiming, warn_if_busy
from prunelab.api.user_metric import Metric
from prunelab.artifact.folder import claimed
from prunelab.data import DataLike, Samples, Splits, TableOptions
from prunelab.methods import Problem
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.search.drops import ONE_SIDED_95
from prunelab.methods.search.frontier import Point, Sweep, Swept
from prunelab.structure.edits.layers import DEPTHS, is_pair, merges_tokens
from prunelab.structure.modules.running import WEIGHT_LAYERS, clone
from prunelab.structure.modules.tensors import weights_digest
from prunelab.support.console import note, progress, warn
from prunelab.support.distributed import joined, only_on_rank_zero, rank
from prunelab.support.errors import PrunelabError, validated
from prunelab.targets.registry import timer_for
from prunelab.targets.timing import LatencyOptions, interleaved
from prunelab.tasks import Task

# Neighbouring points are about so many points of accuracy apart, and answer about this share of the inputs otherwise.
USUAL_GAP, USUAL_DISAGREEMENT = 2.0, 0.1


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
    """Find the fastest model for each accuracy, from the original down to collapse.

    Args:
        models: One model as for `prune`, or several for one task. The first is the original.
        data: A name or path as for `load_data`, a `Data`, `(inputs, labels)`, a `Dataset` or a `DataLoader`.
        out: The folder in which to save the result.
        force: Replace an earlier frontier in that folder.
        points: The most models to return.
        steps: Gradient steps, for all points together. By default none.
        epochs: The same, in passes over the training split.
        target: The runtime to time and quantise for, or the timings file of a probe. By default ONNX Runtime.
        precision: "float32" or "int8". By default both are tried.
        task: "classify", "embed", "match" or a `Task`. By default the labels or the model's library say, or else match.
        metric: A function from a model to a number, of which more is better. It is reported for every model.
        val_metric: The same on validation data. The points are chosen by it.
        options: Those of `auto`. `resize`, `low_rank` and `merge_tokens` are on, unless these say otherwise.
        protect: Patterns for the names of layers that stay as they are, as in "layer4.*".
        training: Any of `lr`, `batch_size`, `optimizer`, `schedule`, `weight_decay`, `augment`, `keep_best`, `clip`,
            `decay_epochs` and `mixed_precision`.
        val: Separate validation data. By default some is held out of `data`.
        test: Separate test data. By default it is the test split of `data`, or is held out.
        preprocessing: How a bare module's inputs are prepared: an `ArrayPreprocessing`, "fit" or a tokeniser.
        limit: Test on a seeded sample of this size.
        train_limit: Train and calibrate on a seeded sample of this size.
        latency_options: Any of `batch`, `threads`, `seconds`, `watts` and `grid_intensity`.
        checkpoint: A folder in which the same call goes on from where an earlier one was stopped.
        checkpoint_every: The seconds between checkpoints.
        seed: Seeds the split, the samples and training.
        threads: CPU threads. By default PyTorch's setting stays.
        device: "cpu", "cuda" or "mps". By default the best that is present.
        distributed: Share the work among the processes of `torchrun`. Each must call this, and each gets the result.
        quiet: Show no notes or progress bars. Warnings are still shown.

    Examples:
        >>> import prunelab
        >>> model = prunelab.train("mlp:256", "digits", epochs=5).artifact
        >>> found = frontier(model, "digits", points=1, precision="float32", latency_options={"seconds": 0.01})
        >>> found.baselines[0].name
        'original'
    """
    listed = list(models) if isinstance(models, list | tuple) else [cast(ModelLike, models)]
    settings = PruneSettings(
        request=frontier_request(len(listed), options, target, precision),
        schedule=Schedule(steps, epochs, training),
        timing=validated(LatencyOptions, latency_options or {}, "latency setting"),
        checkpoints=Checkpoints(checkpoint, checkpoint_every),
        seed=seed,
        protect=patterns(protect),
        metric=metric,
        val_metric=val_metric,
        limit=limit,
        train_limit=train_limit,
    )
    require_at_least(1, points=points)
    request, reading = settings.request, TableOptions(seed=seed)
    precisions = list(request.target.precisions) if precision is None else [request.precision]

    def claim() -> AbstractContextManager[None]:
        return nullcontext() if out is None else claimed(Path(out).expanduser(), force, [*listed, data, val, test])

    with joined(distributed), only_on_rank_zero(claim), runtime(seed, threads, device, quiet) as where:
        started = time.perf_counter()
        dataset = gather(listed, data, val, test, reading, labels_optional=True, preprocessing=preprocessing)
        subjects = [Subject.of(model, dataset, preprocessing, where, seed, task=task) for model in listed]
        builders = _builders(subjects, settings)
        problems = [builder.problem for builder in builders]
        root, cautions = problems[0], _cautions(problems[0])
        digests = [weights_digest(subject.model) for subject in subjects]
        run_key = *builders[0].run_key(), digests, points, precisions
        with settings.checkpoints.kept_for(subjects[0], root.trainer, root.val, *run_key):
            for problem in problems:
                problem.trainer.journal = root.trainer.journal
            swept = Sweep(problems, cast(AutoOptions, request.options), precisions).run(points)
        if not swept.points:
            cautions.append("No model was faster than the original without collapsing. Try more steps.")
            warn(cautions[-1])
        found, baselines = _measured(swept, builders, _names(subjects))
        seconds = time.perf_counter() - started + root.trainer.journal.earlier_seconds
        result = FrontierResult(found, baselines, swept.metric, root.target.name, root.trainer.spent, seconds, cautions)
        if out is not None and not rank():
            note(f"Saved {result.save(out, force=force)}")
    return result


def _builders(subjects: Sequence[Subject], settings: PruneSettings) -> list[ResultBuilder]:
    """Set up each model's problem, on the first one's validation and test samples, and at its false-alarm rate."""
    seed, builders = settings.seed, []
    planned = [subject.splits(seed) for subject in subjects]
    first, splits = subjects[0], planned[0][0]
    _require_one_task(subjects, [own for own, _ in planned], has_metric=bool(settings.metric or settings.val_metric))
    check_task(first, settings)
    if first.data.labelled:
        check_validation_data(first, untrained=False)
    val, test = first.labelled(splits.val), first.labelled(splits.test.limited(settings.limit, seed))
    for subject, (own, manifest) in zip(subjects, planned, strict=True):
        check_start(subject, settings.request, untrained=False)
        own = Splits(own.train, _like(val, own.val), _like(test, own.test))
        train = subject.feed(own.train.limited(settings.train_limit, seed)).on_device().cached()
        detection = DetectorPlan.of(subject.with_detector(first.given.manifest.detector), own, Rates())
        feeds, has_classes = (train, subject.feed(own.val).cached()), subject.class_count is not None
        problem = new_problem(without_threshold(subject), settings, manifest, detection, *feeds, has_classes)
        timer, comparer = checked_timer(problem, settings), Comparer(subject, own, detection, settings)
        builders.append(ResultBuilder(settings, problem, manifest, comparer, detection, timer, (), own))
    return builders


def _require_one_task(subjects: Sequence[Subject], splits: Sequence[Splits], has_metric: bool) -> None:
    first = subjects[0]
    for number, (other, own) in enumerate(zip(subjects[1:], splits[1:], strict=True), 2):
        its, firsts = ((each.task.name, each.class_count, each.data.classes) for each in (other, first))
        if its != firsts:
            raise PrunelabError(
                f"Model {number} has another task than the first, or other classes, or another order of them. "
                "Train them all on the same data."
            )
        if not (first.class_count or has_metric):
            raise PrunelabError(
                "Several models can be compared only by a class for each input, or in Python by a val_metric."
            )
        if has_metric and not other.takes_inputs_like(first):
            raise PrunelabError(f"A metric gives all models the same inputs, and model {number} takes other ones.")
        if not (own.val.rows.equal(splits[0].val.rows) and own.test.rows.equal(splits[0].test.rows)):
            raise PrunelabError(
                f"Model {number} split this data otherwise than the first, so each was trained on some of what the "
                "other holds out. Train them with the same `--seed`, or name separate data with `--val` and `--test`."
            )


def _like(chosen: Samples, own: Samples) -> Samples:
    """Return the same rows and labels, as another model reads them."""
    return replace(chosen, store=own.store)


def _names(subjects: Sequence[Subject]) -> list[str]:
    names = [subject.given.manifest.base.name for subject in subjects]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def _cautions(problem: Problem) -> list[str]:
    needed = math.ceil(USUAL_DISAGREEMENT * (100 * ONE_SIDED_95 / USUAL_GAP) ** 2)
    if not problem.given.data.has_classes or problem.val_metric or len(problem.val) >= needed:
        return []
    gap = USUAL_GAP * math.sqrt(needed / max(len(problem.val), 1))
    caution = (
        f"{len(problem.val):,} validation samples cannot tell models apart that are within about {gap:.1f} points. "
        f"For {USUAL_GAP:g} points it takes {needed:,}. Give more validation data."
    )
    warn(caution)
    return [caution]


def _measured(
    swept: Swept, builders: list[ResultBuilder], names: list[str]
) -> tuple[list[FrontierPoint], list[FrontierPoint]]:
    """Measure the points and the baselines on the test samples, and in one fresh timing of all their exports."""
    timer = timer_for(builders[0].problem.target)
    # The first is the original, which is timed among the given models.
    wanted = list(dict.fromkeys([*swept.baselines.values(), *swept.points]))
    sources = sorted({point.source for point in wanted})
    models = [builders[source].problem.given for source in sources] + [point.candidate for point in wanted[1:]]
    exports = [timer.timed(each.deployed()) for each in progress(models, "Exporting", len(models))]
    warn_if_busy(*(timings := interleaved(exports, timer.timing.seconds)))
    starts, times = dict(zip(sources, timings, strict=False)), [timings[0], *timings[len(sources) :]]
    known, found = {source: builders[source].comparer.given() for source in sources}, dict[Point, FrontierPoint]()
    for point, timing in zip(wanted, times, strict=True):
        builder = builders[point.source]
        final = replace(point.candidate, model=clone(point.candidate.model), details={})
        result = builder.build(final, known[point.source], 0.0, PairedTiming(starts[point.source], timing))
        before, after = _sizes(builder.problem.original), _sizes(final.model)
        kept = {name: (after[name], before[name]) for name in before}
        kept |= {"merges": (len(DEPTHS), 0)} if merges_tokens(final.model) else {}
        speedup = timings[0].median / timing.median
        found[point] = FrontierPoint("", names[point.source], result, speedup, point.drop, kept)
    ranked = sorted((found[point] for point in swept.points), key=lambda each: each.speedup)
    points = [replace(each, name=f"point-{number}") for number, each in enumerate(ranked, 1)]
    return points, [replace(found[point], name=name) for name, point in swept.baselines.items()]


def _sizes(model: nn.Module) -> dict[str, int]:
    """Count layers, channels and splits. A split layer counts as one, with the channels of its second factor."""
    pairs = [module for module in model.modules() if isinstance(module, nn.Sequential) and is_pair(module)]
    firsts = {module for pair in pairs for module in pair[0].modules()}
    layers = [module for module in model.modules() if isinstance(module, WEIGHT_LAYERS) and module not in firsts]
    seconds = {module for pair in pairs for module in pair[1].modules()}
    channels = sum(len(layer.weight) for layer in layers)
    return {"layers": len(layers), "channels": channels, "splits": len(seconds.intersection(layers))}
