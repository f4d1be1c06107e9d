"""`auto`'s gradient steps after the repair: how many the allowance pays for, and taking them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from prunelab.methods import Candidate, Problem, fine_tune
from prunelab.methods.auto.analysis import NEAR_ENOUGH
from prunelab.quantization.simulation import SimulatedInt8
from prunelab.repair.distillation import Deterministic, distillation_with_hints
from prunelab.repair.teacher import Lesson
from prunelab.structure.graph.capturing import capture
from prunelab.structure.modules.tensors import prunable_weights, pruned_zeros
from prunelab.support.console import note
from prunelab.support.errors import first_line
from prunelab.tasks import Classify, Detect
from prunelab.training import Turn
from prunelab.training.keep_best import MOST_SAMPLES, Validation
from prunelab.training.pricing import IN_FLOAT32, WITH_ROUNDING, pass_work, price_of_steps, step_work
from prunelab.training.settings import USUAL_BATCH, attends, is_convolutional, suits_mixed_precision
from prunelab.training.soap import typical_size

# The repaired model is near an optimum, and a usual rate would throw it out. So the peak rate is this share of
# the weights' typical size for a hundred steps, and grows with the fourth root of their number.
RELATIVE_RATE = 0.045
# A network that SGD's usual rate would wreck, as many published ones, takes this share of that.
DELICATE = 2 / 3
# So does any in int8, and any after several cuts or at a smaller input, where no feature maps steady it. A delicate one
# takes this share there. In 200 steps, it takes timm's ResNet-18 at a fifth of its FLOPs from a divergence of 0.96 to
# 0.53. Half as much gives 0.59, and 2.5 times as much 0.66; that also makes a milder cut worse than it was.
DELICATE_IN_ROUNDS = 0.11
# In int8, much of a feature map's error is rounding that no step removes, so hints count this share as much.
ROUNDED_HINTS = 1 / 3
# A step moves the map between two models' features by up to this share of its typical size.
MAP_RATE = 0.01
# Steps are judged on the validation inputs that take the teacher so many nominal seconds, and at most so many times: at
# the start, at the end, and after epochs between them. A few inputs near the classes' border make most of a mean
# divergence, so a small sample undoes steps that helped.
JUDGING_SECONDS, FEWEST_JUDGED, JUDGEMENTS = 1.5, 64, 4


def distil(problem: Problem, candidate: Candidate) -> Candidate:
    """Spend the training that is left on the candidate, in place. An int8 one trains with its rounding."""
    trainer = problem.trainer
    if not trainer.trains:
        return candidate
    train = _distil if problem.recovery == "distill" else _fine_tune
    if trainer.allowance is None:
        train(problem, candidate)
        return candidate
    # Steps that nobody asked for must not spoil a run that would have ended well without them.
    if not len(problem.val):
        note("There is no validation data to judge training by, so there is none. `--steps` trains all the same.")
        return candidate
    before, scales = _weights(candidate.model), candidate.quantization
    try:
        train(problem, candidate)
        fault = "its loss did not stay finite" if trainer.diverged else None
    except Exception as error:  # a model, a task or a Dataset fails in any way it likes
        fault = first_line(error)
    if fault:
        note(f"The model cannot be trained, and stays as it was: {fault}.")
        candidate.model.load_state_dict(before)
        candidate.model.zero_grad()
        candidate.set_fields(quantization=scales)
        trainer.diverged = False
    return candidate


def _fine_tune(problem: Problem, candidate: Candidate) -> None:
    trainer, model = problem.trainer, candidate.model
    steps = trainer.remaining
    if trainer.allowance:
        turn = Turn(problem.train, trainer.settings)
        teacher = None if problem.recovery == "labels" else problem.original
        steps = trainer.steps_for(model, problem.loss, turn, price_of_steps(model, turn, teacher))
    if steps:
        # These steps do not see the quantisation, which has to be made again.
        candidate.set_fields(quantization=None)
        fine_tune(problem, candidate, steps)


def _distil(problem: Problem, candidate: Candidate) -> None:
    trainer, model, scales = problem.trainer, candidate.model, candidate.quantization
    simulated = SimulatedInt8(capture(model, problem.example), scales) if scales else None
    judge = _judge(problem, simulated)
    # A detector's rare classes hardly show in a mean divergence.
    near_enough = 0.0 if problem.criterion else NEAR_ENOUGH * problem.task.tolerance
    if trainer.allowance and -judge(model).score <= near_enough:
        return
    with _lesson(problem, candidate) as taught:
        lesson = taught.run_as(simulated) if simulated else taught
        steps, batch_size = _afforded(problem, candidate, lesson, judge)
        if not steps:
            note("There is time for too few steps to help, so none is taken. Give more with `--time`.")
            return
        turn = _turn(problem, candidate, lesson, steps, batch_size)
        candidate.training = turn.settings
        # Rounding makes zeros of its own, which are free to change.
        keep_zeros = not simulated or _has_pruned_weights(problem.original)
        trainer.take_turns(
            model, steps, lesson.loss, [turn], keep_zeros=keep_zeros, label="Distilling", validation=judge
        )
    if simulated:
        simulated.round_weights()


def _teacher(problem: Problem) -> nn.Module:
    return problem.teacher.model if problem.uses_teacher else problem.original


def _judge(problem: Problem, simulated: SimulatedInt8 | None) -> Validation:
    feed = problem.teacher.feed if problem.uses_teacher else problem.train
    seconds = IN_FLOAT32 * pass_work(_teacher(problem), feed, problem.trainer.settings.batch_size).sample
    count = min(max(JUDGING_SECONDS / max(seconds, 1e-9), FEWEST_JUDGED), MOST_SAMPLES)
    return replace(problem.validation.limited(int(count), problem.seed), spacing=1 / (JUDGEMENTS - 1), run_as=simulated)


def _afforded(problem: Problem, candidate: Candidate, lesson: Lesson, judge: Validation) -> tuple[int, int]:
    """Return the steps that the trainer has left for this lesson, and their batch size."""
    trainer, model, size = problem.trainer, candidate.model, problem.trainer.settings.batch_size
    if trainer.allowance is None:
        return trainer.remaining, size
    teaching = pass_work(_teacher(problem), lesson.feed if lesson.stored is None else problem.teacher.feed, size)
    forward = pass_work(model, problem.train, size) * (WITH_ROUNDING if candidate.quantization else 1)
    work = step_work(model, _turn(problem, candidate, lesson, 1, size), forward)
    if lesson.stored is None:
        work += teaching
    if "batch_size" not in trainer.chosen:
        size = work.economical_batch(size)
    turn = _turn(problem, candidate, lesson, 1, size)
    price = replace(work.price(turn), fixed=JUDGEMENTS * IN_FLOAT32 * forward.over(len(judge.feed)))
    if lesson.stored is not None:
        missing = max(1 - len(lesson.stored) / len(lesson.feed), 0)
        storing = missing * IN_FLOAT32 * teaching.price(turn).step
        price = replace(price, storing=storing, storing_steps=price.steps_per_epoch)
    return trainer.steps_for(model, lesson.loss, turn, price), size


def _turn(problem: Problem, candidate: Candidate, lesson: Lesson, steps: int, batch_size: int) -> Turn:
    settings = problem.trainer.settings_with(_defaults(problem, candidate, lesson, steps, batch_size))
    # SOAP scales its steps to each weight's size by itself.
    aux_rate = 1.0 if settings.optimizer == "soap" else MAP_RATE * typical_size([*lesson.aux]) / settings.lr
    hooks, frozen = [Deterministic(candidate.model)], _token_tables(candidate.model)
    return Turn(lesson.feed, settings, aux=lesson.aux, aux_rate=aux_rate, hooks=hooks, frozen=frozen)


def _token_tables(model: nn.Module) -> list[Tensor]:
    """Return a transformer's embedding tables. A batch reaches few of their rows, yet they take half a step's time."""
    tables = [each.weight for each in model.modules() if isinstance(each, nn.Embedding)]
    return tables if attends(model) else []


def _weights(model: nn.Module) -> dict[str, Any]:
    return {key: value.clone() for key, value in model.state_dict().items()}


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
    strength = ROUNDED_HINTS if candidate.quantization else 1.0
    with distillation_with_hints(teacher, student, candidate.origins, problem.example, problem.task, strength) as loss:
        yield Lesson(problem.train, loss)


def _has_pruned_weights(model: nn.Module) -> bool:
    return any(mask is not None for mask in pruned_zeros(list(prunable_weights(model).values())))


def _defaults(problem: Problem, candidate: Candidate, lesson: Lesson, steps: int, batch: int) -> dict[str, Any]:
    """Return the settings for those that the user did not choose: SOAP for a convolutional network, and a rate."""
    settings, model = problem.trainer.settings, candidate.model
    defaults: dict[str, Any] = {"batch_size": batch, "mixed_precision": suits_mixed_precision(model, problem.train)}
    if isinstance(problem.task, Classify | Detect) and attends(problem.original):
        # A few samples near the classes' border give most of the gradient, so a small batch needs a lower rate. With
        # batches of 8, 1e-4 more than doubles a repaired DistilBERT's divergence, and 1e-5 lowers it by a sixth. So it
        # is with DETR's undecided queries.
        defaults["lr"] = settings.lr * batch / max(settings.batch_size, USUAL_BATCH)
    if lesson.stored is not None:
        # A shifted image is no longer the one that the teacher saw.
        defaults["augment"] = "flip" if "flip" in settings.augment else "none"
    if problem.trainer.chosen & {"optimizer", "lr"} or not is_convolutional(problem.original):
        # Without batch statistics, nothing else keeps a step of SGD in bounds.
        return defaults | {"clip": 1.0} if settings.optimizer == "sgd" else defaults
    if settings.optimizer == "sgd":
        share = DELICATE if problem.uses_teacher or candidate.quantization else 1.0
    else:
        share = DELICATE_IN_ROUNDS if problem.uses_teacher else DELICATE
    rate = share * RELATIVE_RATE * (steps / 100) ** 0.25 * typical_size([*model.parameters()])
    return defaults | {"optimizer": "soap", "lr": rate, "schedule": "onecycle", "weight_decay": 0.0}
