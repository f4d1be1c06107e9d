"""Finding the fastest model for each accuracy: `frontier`."""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import cast

from torch import nn

from prunelab.api.comparing import PairedTiming, warn_if_busy
from prunelab.api.frontier_folder import FrontierPoint, FrontierResult
from prunelab.api.keywords import FrontierKeywords
from prunelab.api.language import prune as language
from prunelab.api.options import Options, takes
from prunelab.api.outcome import ResultBuilder
from prunelab.api.problems import check_task, check_validation_data, set_up
from prunelab.api.reading import ModelLike, generates
from prunelab.api.session import Session
from prunelab.api.subject import Subject
from prunelab.artifact.folder import claimed
from prunelab.data import DataLike, Samples, Splits
from prunelab.intrusion.calibration import DetectorPlan
from prunelab.methods import Problem
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.search.accuracy import ONE_SIDED_95
from prunelab.methods.search.frontier import SMALLER_SIDES, Sweep, Swept
from prunelab.methods.search.rounds import Trial
from prunelab.structure.edits.layers import DEPTHS, is_pair, merges_tokens
from prunelab.structure.modules.running import WEIGHT_LAYERS, clone
from prunelab.structure.modules.tensors import weights_digest
from prunelab.support.console import note, progress, warn
from prunelab.support.distributed import only_on_rank_zero, rank
from prunelab.support.errors import PrunelabError
from prunelab.targets.registry import timer_for
from prunelab.targets.timing import interleaved

# Neighbouring points are about so many points of accuracy apart, and answer about this share of the inputs otherwise.
USUAL_GAP, USUAL_DISAGREEMENT = 2.0, 0.1


@takes(FrontierKeywords)
def frontier(models: ModelLike | Sequence[ModelLike], data: DataLike, options: Options) -> FrontierResult:
    """Find the fastest model for each accuracy, from the original down to collapse.

    The method is `auto`. Its option `resize` is on, unless `options` says otherwise.
    The steps or the time are for all points together.

    Args:
        models: One model as for `prune`, or several for one task. The first is the original.
        data: A name or path as for `load_data`, a `Data`, `(inputs, labels)`, a `Dataset` or a `DataLoader`.
        options: KEYWORDS

    Examples:
        >>> import prunelab
        >>> model = prunelab.train("mlp:256", "digits", epochs=5).artifact
        >>> found = frontier(model, "digits", points=1, precision="float32", latency_options={"seconds": 0.01})
        >>> found.baselines[0].name
        'original'
    """
    listed = list(models) if isinstance(models, list | tuple) else [cast(ModelLike, models)]
    if not listed:
        raise PrunelabError("Give at least one model.")
    out = options.out

    def claim() -> AbstractContextManager[None]:
        inputs = [*listed, data, options.val, options.test]
        return nullcontext() if out is None else claimed(Path(out).expanduser(), options.force, inputs)

    with Session.open(replace(options, latency=True)) as session, only_on_rank_zero(claim):
        if not any(generates(model, options.task) for model in listed):
            result = _swept(session, listed, data)
        elif len(listed) == 1:
            result = language.frontier(session, listed[0], data)
        else:
            raise PrunelabError("A frontier takes one model that generates. Make one for each.")
        if out is not None and not rank():
            note(f"Saved {result.save(out, force=options.force)}")
    return result


def _swept(session: Session, models: Sequence[ModelLike], data: DataLike) -> FrontierResult:
    options, started = session.options, time.perf_counter()
    precisions = [options.chosen_precision] if options.precision else list(options.chosen_target.precisions)
    if options.stock and not options.precision:
        # A library's own folder holds floats.
        precisions = precisions[:1]
    own = {"resize": not options.stock, **(options.options or {})}
    options = replace(options, options=own, precision=precisions[0])
    session, auto_options = replace(session, options=options), cast(AutoOptions, options.method_options)

    dataset = session.read(models, data)
    subjects = [session.subject(model, dataset) for model in models]
    builders = _set_up_all(session, subjects)
    problems = [builder.problem for builder in builders]
    first, cautions = problems[0], _cautions(problems[0])

    digests = [weights_digest(subject.model) for subject in subjects]
    run_key = *builders[0].run_key(), digests, options.points, precisions
    with session.resumable(subjects[0], first.trainer, first.val, *run_key):
        for problem in problems:
            problem.trainer.journal = first.trainer.journal
        swept = Sweep(problems, auto_options, precisions).run(options.points)

    points, baselines = _measured(swept, builders, _names(subjects))
    if not points:
        cautions.append("No model was faster than the original without collapsing. Try more steps.")
        warn(cautions[-1])
    seconds = time.perf_counter() - started + first.trainer.journal.earlier_seconds
    return FrontierResult(points, baselines, swept.metric, first.target.name, first.trainer.spent, seconds, cautions)


def _set_up_all(session: Session, subjects: Sequence[Subject]) -> list[ResultBuilder]:
    """Set up each model's problem, on the first one's validation and test samples, and at its false-alarm rate."""
    options = session.options
    planned = [subject.splits(options.seed) for subject in subjects]
    first, splits = subjects[0], planned[0][0]
    _require_one_task(subjects, [own for own, _ in planned], has_metric=bool(options.metric or options.val_metric))
    check_task(first, options)
    if first.data.labelled or first.has_boxes:
        check_validation_data(first, untrained=False)
    val = first.labelled(splits.val)
    test = first.labelled(splits.test.limited(options.limit, options.seed))
    # The baselines are int8 and the smaller inputs.
    results = options.points + 1 + len(SMALLER_SIDES)
    builders = []
    for subject, (own, manifest) in zip(subjects, planned, strict=True):
        own = Splits(own.train, _like(val, own.val), _like(test, own.test))
        detection = DetectorPlan.of(subject.with_fields(detector=first.detector), own, options.rates)
        has_classes = subject.class_count is not None
        builder = set_up(session, subject, own, manifest, detection, has_classes, caches_images=True, results=results)
        builders.append(builder)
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
    names = [subject.manifest.base.name for subject in subjects]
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
    timings = interleaved(exports, timer.timing.seconds)
    warn_if_busy(*timings)
    starts = dict(zip(sources, timings, strict=False))
    times = [timings[0], *timings[len(sources) :]]
    known = {source: builders[source].comparer.given() for source in sources}
    sizes = {point: timing.median / times[0].median for point, timing in zip(wanted, times, strict=True)}
    kept_points = swept.without_repeats(sizes)
    found = dict[Trial, FrontierPoint]()
    for point, timing in zip(wanted, times, strict=True):
        if point not in kept_points and point not in swept.baselines.values():
            continue
        builder = builders[point.source]
        final = replace(point.candidate, model=clone(point.candidate.model), details={})
        result = builder.build(final, known[point.source], 0.0, PairedTiming(starts[point.source], timing))
        before, after = _sizes(builder.problem.original), _sizes(final.model)
        kept = {name: (after[name], before[name]) for name in before}
        kept |= {"merges": (len(DEPTHS), 0)} if merges_tokens(final.model) else {}
        speedup = timings[0].median / timing.median
        found[point] = FrontierPoint("", names[point.source], result, speedup, point.drop, kept)
    ranked = sorted((found[point] for point in kept_points), key=lambda each: each.speedup)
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
