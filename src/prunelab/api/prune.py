"""Pruning a model to a budget, or as far as it goes within a drop: `prune`."""

import math
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from prunelab.api.keywords import PruneKeywords
from prunelab.api.language import prune as language
from prunelab.api.options import Options, takes
from prunelab.api.outcome import ResultBuilder
from prunelab.api.problems import check_task, set_up
from prunelab.api.reading import ModelLike, generates
from prunelab.api.results import PruneResult
from prunelab.api.session import Session
from prunelab.api.subject import Subject
from prunelab.artifact.quantization import NumberFormat
from prunelab.data import DataLike
from prunelab.evaluation.history import History
from prunelab.intrusion.calibration import DetectorPlan
from prunelab.methods import Candidate
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.problem import Problem
from prunelab.methods.recovery import solve
from prunelab.methods.search.alternatives import advice_on
from prunelab.methods.search.max_drop import Goal, prune_within_drop
from prunelab.structure.modules.tensors import named_tensors
from prunelab.support.console import note
from prunelab.support.distributed import broadcast
from prunelab.support.errors import PrunelabError
from prunelab.targets.c.chain import chain_of
from prunelab.targets.c.sources import CModel
from prunelab.targets.c.target import C

# The points that may go when there is no budget.
DEFAULT_DROP = 1.0


@takes(PruneKeywords)
def prune(model: ModelLike, data: DataLike, options: Options) -> PruneResult:
    """Prune a copy of a model, and measure it beside the original.

    With no budget, the result is the fastest model that loses at most one point on validation data.

    Args:
        model: An `nn.Module`, an `Artifact`, or a name or folder as for `load_model`.
        data: A name or path as for `load_data`, a `Data`, `(inputs, labels)`, a `Dataset` or a `DataLoader`.
        options: KEYWORDS

    Examples:
        >>> result = prune("resnet20", "digits", method="first-blocks", keep="flops=80%", steps=20)
        >>> round(result.flops_reduction_pct)
        23
    """
    options.check_pruning()
    asked = options
    if options.sets_no_size:
        options = _within_one_point(options)
    with Session.open(options) as session:
        if generates(model, options.task):
            return language.prune(session, model, data, is_default=asked.sets_no_size)
        subject = session.subject(model, session.read([model], data))
        check_task(subject, options)
        if _needs_int8(subject, options):
            note(
                "Four weights in int8 take the flash of one float, so this is int8. `--precision float32` keeps floats."
            )
            options = replace(options, precision=NumberFormat.INT8)
            session = replace(session, options=options)

        learns_from_labels = options.trains and options.chosen_recovery != "distill"
        splits, manifest = subject.splits(options.seed, options.rates.calibrates, learns_from_labels)
        detection = DetectorPlan.of(subject, splits, options.rates)
        # Where a classifier's held-out samples have no labels, its own answers stand in.
        splits = replace(splits, test=subject.labelled(splits.test.limited(options.limit, options.seed)))
        has_classes = subject.has_classes(splits.val)
        if options.max_drop is not None and options.val_metric is None:
            splits = replace(splits, val=subject.labelled(splits.val))
            has_classes = subject.class_count is not None
        results = set_up(session, subject, splits, manifest, detection, has_classes)
        problem = results.problem
        goal = _default_goal(results) if asked.sets_no_size else _asked_goal(options)

        with session.resumable(subject, problem.trainer, problem.val, *results.run_key(), detection.detector, goal):
            started = time.perf_counter()
            candidate = _solved(problem, options, goal)
            seconds = time.perf_counter() - started + problem.trainer.journal.earlier_seconds
            candidate.details |= _advice(results, candidate)
            if problem.untrained and options.original is None:
                candidate.details["control_history"] = _train_control(problem)
                control = replace(subject, model=problem.original).with_fields(detector=None)
                results.comparer.subject = detection.original(control, splits)
        return results.build(candidate, options.original, seconds)


def _within_one_point(options: Options) -> Options:
    """Return what a call with no budget stands for."""
    if options.val_metric is not None:
        raise PrunelabError("A val_metric has units of its own. Say how much of it may go with `--max-drop`.")
    return replace(options, max_drop=DEFAULT_DROP, latency=options.latency or "auto")


def _needs_int8(subject: Subject, options: Options) -> bool:
    """Say whether the precision was left open for a model of rows whose C is over its budget of flash in floats."""
    is_open = options.precision is None and options.chosen_method.quantises_alone and options.chosen_target is C
    if not (is_open and math.isfinite(options.flash_bytes) and subject.preprocessing.kind in ("packets", "table")):
        return False
    deployed = subject.deployed(subject.model)
    return deployed.only_scores and chain_of(deployed) is not None and CModel.of(deployed).flash > options.flash_bytes


def _asked_goal(options: Options) -> Goal | None:
    return None if options.max_drop is None else Goal(options.max_drop, options.searches_by_time)


def _default_goal(results: ResultBuilder) -> Goal:
    """Return the goal of a call with no budget, and say what it is."""
    options, target = results.options, results.problem.target
    method, is_timed = options.chosen_method, results.timer is not None and "latency" in target.resources
    # A library's own folder holds floats.
    may_quantise = options.precision is None and not options.stock
    if is_timed and "latency" in method.budgets:
        note(f"There is no budget, so this finds the fastest model within one point, as timed in {target.name}.")
        return Goal(DEFAULT_DROP, True, is_default=True, tries_int8=may_quantise)
    cause = f"{method.name} cannot aim at a time" if is_timed else f"{target.name} does not time this model here"
    size = "weights" if "weights" in method.budgets else "FLOPs"
    note(f"There is no budget, and {cause}, so this finds the model with the fewest {size} within one point.")
    # A target without timings is one for small devices, where int8 saves flash.
    tries_int8 = may_quantise and "latency" not in target.resources
    return Goal(DEFAULT_DROP, False, is_default=True, tries_int8=tries_int8)


def _advice(results: ResultBuilder, candidate: Candidate) -> dict[str, Any]:
    """Measure the alternatives to `auto`'s result, if that is timed and was cut for speed."""
    options, problem = results.options, results.problem
    own, kinds = options.method_options, {limit.kind for limit in options.limits}
    is_for_speed = bool(kinds) and kinds <= {"flops", "latency"} and "latency" in problem.target.resources
    if not (isinstance(own, AutoOptions) and is_for_speed and results.timer):
        return {}
    # A study, which gives the original's figures, has rivals of its own. And a span of time is spent by now.
    if options.original is not None or options.seconds:
        return {}
    with _generators_kept(problem):
        return advice_on(problem, own, candidate)


def _generators_kept(problem: Problem) -> AbstractContextManager[None]:
    device = problem.example.device
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def _solved(problem: Problem, options: Options, goal: Goal | None) -> Candidate:
    """Run the method or the search. The random generators are put back, so that a control gets the same batches."""
    method, own = options.chosen_method, options.method_options
    with _generators_kept(problem):
        if goal:
            candidate = prune_within_drop(problem, method, own, goal)
        else:
            candidate = solve(problem, lambda each: method.run(each, own))
            is_whole = not candidate.new_edits and candidate.data is problem.given.data
            if options.limits and is_whole and "weights" not in method.budgets:
                note("The model already meets the budget, so nothing was removed.")
    broadcast(named_tensors(candidate.model).values())
    return candidate


def _train_control(problem: Problem) -> list[dict[str, float | None]]:
    """Train the original as the method's model was trained, but for the pruning: same start, batches and steps."""
    history = History(problem.original, problem.train, problem.val)
    trainer = problem.trainer.another(problem.trainer.allowed)
    trainer.fit(problem.original, trainer.allowed, hooks=[history], keep_zeros=False, label="Training the control")
    return history.epochs
