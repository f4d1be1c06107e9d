"""Pruning a model to a budget: `prune`."""

import time
from dataclasses import replace

import torch

from prunelab.api.keywords import PruneKeywords
from prunelab.api.options import Options, takes
from prunelab.api.problems import check_task, set_up
from prunelab.api.reading import ModelLike
from prunelab.api.results import PruneResult
from prunelab.api.session import Session
from prunelab.data import DataLike
from prunelab.evaluation.history import History
from prunelab.intrusion.calibration import DetectorPlan
from prunelab.methods import Candidate
from prunelab.methods.problem import Problem
from prunelab.methods.recovery import solve
from prunelab.methods.search.max_drop import prune_within_drop
from prunelab.structure.modules.tensors import named_tensors
from prunelab.support.console import note
from prunelab.support.distributed import broadcast


@takes(PruneKeywords)
def prune(model: ModelLike, data: DataLike, options: Options) -> PruneResult:
    """Prune a copy of a model to a budget, and measure it beside the original. By default it does not train.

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
    with Session.open(options) as session:
        subject = session.subject(model, session.read([model], data))
        check_task(subject, options)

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

        with session.resumable(subject, problem.trainer, problem.val, *results.run_key(), detection.detector):
            started = time.perf_counter()
            candidate = _solved(problem, options)
            seconds = time.perf_counter() - started + problem.trainer.journal.earlier_seconds
            if problem.untrained and options.original is None:
                candidate.details["control_history"] = _train_control(problem)
                control = replace(subject, model=problem.original).with_detector(None)
                results.comparer.subject = detection.original(control, splits)
        return results.build(candidate, options.original, seconds)


def _solved(problem: Problem, options: Options) -> Candidate:
    """Run the method or the search. The random generators are put back, so that a control gets the same batches."""
    method, own, device = options.chosen_method, options.method_options, problem.example.device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if options.max_drop is not None:
            candidate = prune_within_drop(problem, method, own, options.max_drop, options.searches_by_time)
        else:
            candidate = solve(problem, lambda each: method.run(each, own))
            is_whole = not candidate.edits and candidate.data is problem.given.data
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
