"""From a model with its data, and the settings, to the problem that a method is given."""

from prunelab.api.detecting import DetectorPlan
from prunelab.api.settings import PruneSettings
from prunelab.api.subject import Subject
from prunelab.api.user_metric import bound_metric
from prunelab.artifact import Manifest
from prunelab.data import Feed
from prunelab.methods import Budget, Candidate, Problem
from prunelab.methods.problem import Feeds
from prunelab.repair.refitting import Repairer
from prunelab.repair.teacher import Teacher
from prunelab.structure.cost import measure_cost
from prunelab.structure.modules.tensors import count_weights


def new_problem(
    subject: Subject,
    settings: PruneSettings,
    manifest: Manifest,
    detection: DetectorPlan,
    train: Feed,
    val: Feed,
    has_classes: bool,
    untrained: bool = False,
) -> Problem:
    """Build the problem of pruning a subject. `has_classes` says whether the labels of `val` are its classes."""
    request, model, task = settings.request, subject.model, subject.task
    example, target = train.example(), request.target(settings.timing)
    target.require_suited(manifest, lambda: subject.deployed(model), request.precision)
    familiar, cost = detection.detector.familiar if detection.detector else None, measure_cost(model, example)
    data = Feeds(train, val, example, manifest.signature, subject.given.classes, has_classes, familiar)
    return Problem(
        given=Candidate.of(model, data, manifest.quantization),
        task=task,
        seed=settings.seed,
        budget=Budget(request.limits, cost, count_weights(model)),
        target=target,
        precision=request.precision,
        protect=settings.protect,
        round_to=settings.round_to or (None if request.method.picks_widths else 1),
        trainer=settings.schedule.trainer(subject, train, fresh=request.method.from_scratch or untrained),
        recovery=request.recovery,
        repairer=Repairer(model, train, cost.flops, task, settings.seed) if request.repair else None,
        teacher=Teacher(model, train, val, task),
        val_metric=bound_metric(settings.val_metric, subject, "val_metric"),
        alarms=detection.alarms if detection.alarms and not detection.alarms.is_benign.all() else None,
        untrained=untrained,
    )
