"""`auto`'s gradient steps after the repair. Under int8 they see the quantisation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import nn

from prunelab.methods import Candidate, Problem, fine_tune
from prunelab.methods.auto.cutting import divergences
from prunelab.quantization.simulation import SimulatedInt8
from prunelab.repair.distillation import Deterministic, distillation_with_hints
from prunelab.repair.teacher import Lesson
from prunelab.structure.graph.capturing import capture
from prunelab.structure.modules.running import clone
from prunelab.structure.modules.tensors import prunable_weights, pruned_zeros
from prunelab.support.console import note
from prunelab.training import TrainingSettings, Turn
from prunelab.training.settings import is_convolutional, suits_sgd
from prunelab.training.soap import typical_size

# The repaired model is near an optimum, and a usual rate would throw it out. So the peak rate is this share of
# the weights' typical size for a hundred steps, and grows with the fourth root of their number.
RELATIVE_RATE = 0.03
# The same, for a published network after several cuts or at a smaller input. Three times as much wrecks a ResNet-18.
ROUND_RATE = 0.012
# A step moves the map between two models' features by up to this share of its typical size.
MAP_RATE = 0.01
COMPARED_SAMPLES = 512


def distil(problem: Problem, candidate: Candidate) -> Candidate:
    """Spend the steps that are left on the candidate, in place."""
    steps = problem.trainer.remaining
    if not steps:
        return candidate
    if problem.recovery != "distill":
        # These steps do not see the quantisation, which has to be made again.
        candidate.quantization = None
        return fine_tune(problem, candidate)
    model, scales = candidate.model, candidate.quantization
    simulated = SimulatedInt8(capture(model, problem.example), scales) if scales else None
    before = clone(model) if scales else None
    with _lesson(problem, candidate) as lesson:
        loss = lesson.loss
        settings = _settings(problem, model, steps)
        if lesson.is_stored and "augment" not in problem.trainer.chosen:
            # A shifted image is no longer the one that the teacher saw.
            settings = replace(settings, augment="flip" if "flip" in settings.augment else "none")
        # SOAP scales its steps to each weight's size by itself.
        aux_rate = 1.0 if settings.optimizer == "soap" else MAP_RATE * typical_size([*lesson.aux]) / settings.lr
        turn = Turn(lesson.feed, settings, aux=lesson.aux, aux_rate=aux_rate, hooks=[Deterministic(model)])
        candidate.training = settings
        problem.trainer.take_turns(
            model,
            steps,
            (lambda _, inputs, labels: loss(simulated, inputs, labels)) if simulated else loss,
            [turn],
            # Rounding makes zeros of its own, which are free to change.
            keep_zeros=not simulated or _has_pruned_weights(problem.original),
            label="Distilling",
            # An int8 model is judged below, with its rounding.
            validation=None if simulated else problem.validation,
        )
    if scales and simulated and before:
        simulated.round_weights()
        untrained = SimulatedInt8(capture(before, problem.example), scales)
        first, last = divergences(problem, [untrained, simulated], COMPARED_SAMPLES)
        if first < last:
            note("On validation inputs the steps did not help the int8 model, so they were undone.")
            model.load_state_dict(before.state_dict())
    return candidate


@contextmanager
def _lesson(problem: Problem, candidate: Candidate) -> Iterator[Lesson]:
    """Yield what to train on. Feature maps can be matched only with the model from which the candidate was cut."""
    if problem.uses_teacher:
        with problem.teacher.lesson(
            problem.train, candidate.model, problem.trainer.settings.augment != "none"
        ) as lesson:
            yield lesson
        return
    teacher, student = problem.original, candidate.model
    with distillation_with_hints(teacher, student, candidate.origins, problem.example, problem.task) as loss:
        yield Lesson(problem.train, loss)


def _has_pruned_weights(model: nn.Module) -> bool:
    return any(mask is not None for mask in pruned_zeros(list(prunable_weights(model).values())))


def _settings(problem: Problem, model: nn.Module, steps: int) -> TrainingSettings:
    """Choose SOAP for a convolutional network (for a plain classifier, one with BatchNorm), unless the user chose."""
    settings, chosen = problem.trainer.settings, problem.trainer.chosen
    suits_soap = is_convolutional if problem.train.signature else suits_sgd
    if chosen & {"optimizer", "lr"} or not suits_soap(problem.original):
        # Without batch statistics, nothing else keeps a step of SGD in bounds.
        return problem.trainer.settings_with({"clip": 1.0}) if settings.optimizer == "sgd" else settings
    share = ROUND_RATE if settings.optimizer == "adamw" and problem.uses_teacher else RELATIVE_RATE
    rate = share * (steps / 100) ** 0.25 * typical_size([*model.parameters()])
    return problem.trainer.settings_with({"optimizer": "soap", "lr": rate, "schedule": "onecycle", "weight_decay": 0.0})
