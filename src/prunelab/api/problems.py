"""From a model with its data to the problem that a method is given, with all that is refused before any work."""

import time
from dataclasses import replace

from prunelab.api.checks import require_class_labels
from prunelab.api.comparing import Comparer
from prunelab.api.deadline import keep_to_time
from prunelab.api.options import Options
from prunelab.api.outcome import ResultBuilder
from prunelab.api.session import Session
from prunelab.api.subject import Subject
from prunelab.api.user_metric import bound_metric
from prunelab.api.vocabulary import with_fewer_tokens
from prunelab.artifact import Manifest
from prunelab.artifact.quantization import NumberFormat
from prunelab.data import Splits
from prunelab.intrusion.baselines import wanted_baselines
from prunelab.intrusion.calibration import DetectorPlan, without_threshold
from prunelab.libraries.registry import library_of
from prunelab.methods import METHODS, Budget, Candidate, Problem
from prunelab.methods.problem import Feeds
from prunelab.repair.refitting import Repairer
from prunelab.repair.teacher import Teacher
from prunelab.structure.cost import count_params, measure_cost
from prunelab.structure.graph.capturing import capture
from prunelab.structure.modules.tensors import count_weights
from prunelab.support.console import note, warn
from prunelab.support.errors import PrunelabError
from prunelab.targets.registry import timer_for
from prunelab.targets.target import TimedTarget


def set_up(
    session: Session,
    subject: Subject,
    splits: Splits,
    manifest: Manifest,
    detection: DetectorPlan,
    has_classes: bool,
    caches_images: bool = False,
    results: int = 1,
) -> ResultBuilder:
    """Return the problem of pruning a subject, inside the builder of its `results`, of which there will be so many."""
    options = session.options
    baselines = wanted_baselines(options.baselines, subject, lambda: splits)
    comparer = Comparer(subject, splits, detection, options)
    if options.method_options.trims_vocabulary:
        fewer = with_fewer_tokens(subject, splits, manifest, options)
        problem = problem_of(session, fewer, splits, fewer.manifest, detection, has_classes, caches_images)
        # A share of the parameters is one of the model's as it was given.
        start = replace(problem.budget.start, params=count_params(subject.model))
        problem = replace(problem, budget=replace(problem.budget, start=start))
    else:
        problem = problem_of(session, subject, splits, manifest, detection, has_classes, caches_images)
    started = time.monotonic()
    timer, used = _checked_timer(problem, options), replace(splits, train=problem.train.samples)
    builder = ResultBuilder(options, problem, comparer, detection, timer, baselines, used)
    keep_to_time(builder, results, export_seconds=time.monotonic() - started)
    return builder


def problem_of(
    session: Session,
    subject: Subject,
    splits: Splits,
    manifest: Manifest,
    detection: DetectorPlan,
    has_classes: bool,
    caches_images: bool = False,
) -> Problem:
    """Return what a method is given.

    `has_classes` says whether the validation labels are the model's classes. `caches_images` is for many passes.
    """
    options = session.options
    method, seed = options.chosen_method, options.seed
    subject = without_threshold(subject)
    model, task = subject.model, subject.task
    train = subject.feed(splits.train.limited(options.train_limit, seed)).on_device()
    val = subject.feed(splits.val)
    if caches_images or options.trains:
        train, val = train.cached(), val.cached()
    untrained = "weights" in method.budgets and options.trains and subject.is_untrained(train)
    _check_start(subject, options, untrained)

    example = train.example()
    target = options.chosen_target(options.timing)
    target.require_suited(manifest, lambda: subject.deployed(model), options.chosen_precision)
    cost = measure_cost(model, example)
    data = Feeds(train, val, example, has_classes)
    return Problem(
        given=Candidate.of(model, manifest.with_fields(detector=detection.detector), data),
        task=task,
        seed=seed,
        budget=Budget(options.limits, cost, count_weights(model)),
        target=target,
        precision=options.chosen_precision,
        protect=options.patterns,
        round_to=options.round_to or (None if method.picks_widths else 1),
        trainer=session.trainer(subject, train, from_scratch=method.from_scratch or untrained),
        recovery=options.chosen_recovery,
        repairer=Repairer(model, train, cost.flops, task, seed) if options.adds_repair else None,
        teacher=Teacher(model, train, val, task),
        val_metric=bound_metric(options.val_metric, subject, "val_metric"),
        criterion=detection.criterion,
        stock=options.stock and not library_of(model).loads_any_cut,
        untrained=untrained,
    )


def check_task(subject: Subject, options: Options) -> None:
    """Say what the task is, and refuse a method or a recovery that needs more than it has."""
    method, recovery = options.chosen_method, options.chosen_recovery
    signature = subject.manifest.signature
    note(f"Task: {subject.task.name}" + (f", measured at {signature.describe()}" if signature else ""))
    others = ", ".join(each.name for each in METHODS.values() if each.any_task)
    if not method.any_task:
        if not subject.is_plain:
            raise PrunelabError(
                f"{method.name} needs class labels, and a classifier of one tensor with one output. For any other "
                f"model use {others}."
            )
        require_class_labels(subject.data, f"{method.name} needs class labels. These methods do not: {others}.")
    lacks = not subject.has_classes(subject.data.main) or (recovery == "tofd" and not subject.is_plain)
    if options.trains and recovery != "distill" and lacks:
        raise PrunelabError(f"`--recovery {recovery}` needs class labels and a classifier. Use `--recovery distill`.")


def _check_start(subject: Subject, options: Options, untrained: bool) -> None:
    """Refuse what these weights cannot be pruned with, and warn of what may make the figures mislead."""
    base = subject.manifest.base
    if subject.has_new_head and not untrained:
        raise PrunelabError(f"The head of {base.name} is new, and its weights are random. Train the model first.")
    recovery = options.chosen_recovery
    if untrained and recovery != "labels":
        raise PrunelabError(f"`--recovery {recovery}` learns from an original that is untrained. Use labels.")
    if options.stock:
        _require_stock(subject)
    if options.adds_repair:
        # Some methods do without the graph, and would only find it missing after all their work.
        capture(subject.model, subject.example)
    if not (untrained or subject.trained or subject.bare or base.custom):
        warn(f"{base.name} has no weights, so a random model is pruned. Give `--weights`, or train it.")
    if not untrained:
        subject.warn_if_test_samples_may_be_known()
    if options.max_drop is not None and (untrained or subject.has_classes(subject.data.main) or subject.has_boxes):
        check_validation_data(subject, untrained)


def _require_stock(subject: Subject) -> None:
    name, library = subject.manifest.base.name, library_of(subject.model)
    if library.format is None:
        raise PrunelabError(
            f"`--stock` is for Hugging Face models. {name} has no configuration to express a cut, so leave it out."
        )
    try:
        library.stock(subject.model)
    except PrunelabError as error:
        raise PrunelabError(f"`--stock` starts from a model that its library can load. {error}") from error


def _checked_timer(problem: Problem, options: Options) -> TimedTarget | None:
    """Refuse a model that the target cannot run, and return the target that will time the result, if one will."""
    timer, limits = timer_for(problem.target), problem.budget.of_kind("latency")
    latency = options.latency or options.searches_by_time
    if options.target is not None or problem.precision.is_quantised:
        problem.target.check(problem.given.deployed(), problem.precision)
    # The time in another runtime says nothing about a microcontroller's.
    if (not latency or (latency == "auto" and problem.target.fully_integer)) and not limits:
        return None
    try:
        timer.check(problem.given.deployed(), NumberFormat.FLOAT32)
    except PrunelabError as error:
        if latency != "auto" or limits:
            raise
        note(f"The speed-up will not be measured. {error}")
        return None
    return timer


def check_validation_data(subject: Subject, untrained: bool) -> None:
    if untrained:
        raise PrunelabError("`--max-drop` measures from the accuracy of a trained model. Train this one first.")
    first = next(iter(subject.manifest.provenance), {})
    was_trained = first.get("command") == "train" and first.get("steps")
    held_out = was_trained and first.get("data_fingerprint") == subject.data.main.fingerprint()
    if not subject.data.val and not held_out:
        warn(
            "The validation samples come out of the training data, and the model may have been trained on them. "
            "The drop on new data can then be larger or smaller. Name unseen data with `--val`."
        )
