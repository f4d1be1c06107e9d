"""What a method is given."""

from dataclasses import dataclass, replace
from typing import Literal, Protocol, TypeAlias

import torch
from torch import Tensor, nn

from prunelab.artifact.quantization import Precision
from prunelab.data import ArrayPreprocessing, Feed
from prunelab.data.batch import Inputs
from prunelab.evaluation.detection import Alarms
from prunelab.evaluation.measurement import class_logits
from prunelab.methods.budget import Budget, Limit
from prunelab.methods.candidate import Candidate
from prunelab.repair.any_cut import Repairer
from prunelab.repair.calibration import Calibration
from prunelab.repair.teacher import Teacher
from prunelab.structure.cost.counting import measure_cost
from prunelab.structure.modules.tensors import sharing_copy
from prunelab.targets.target import Target
from prunelab.tasks import Task
from prunelab.training import Loss, Trainer, distillation, label_loss
from prunelab.training.keep_best import Validation

Recovery: TypeAlias = Literal["labels", "distill", "tofd"]


class BoundMetric(Protocol):
    def __call__(self, model: nn.Module, resizing: ArrayPreprocessing | None = None) -> float:
        """Measure a model as the user does. With `resizing`, its images are first brought to that size."""


@dataclass(frozen=True)
class Problem:
    """A model to prune, and the terms on which to do it. A method works on `given.copy()`, and returns that."""

    # The original with its data. A method leaves it as it is, in eval mode.
    given: Candidate
    task: Task
    seed: int

    budget: Budget
    target: Target
    precision: Precision
    protect: tuple[str, ...]
    # Cut widths are multiples of this. If it is None, `auto` picks widths that runtimes are fast at.
    round_to: int | None

    # It counts the gradient steps, and refuses those beyond the budget.
    trainer: Trainer
    recovery: Recovery
    # Set if a cut is to be repaired in closed form before it is fine-tuned.
    repairer: Repairer | None
    teacher: Teacher

    # If either is set, models are judged by it and not by accuracy. `alarms` needs attacks in the validation data.
    val_metric: BoundMetric | None
    alarms: Alarms | None

    untrained: bool = False
    # Whether the original is itself cut or resized, so that `teacher` is the model to learn from.
    uses_teacher: bool = False

    @property
    def original(self) -> nn.Module:
        return self.given.model

    @property
    def train(self) -> Feed:
        return self.given.data.train

    @property
    def val(self) -> Feed:
        return self.given.data.val

    @property
    def example(self) -> Inputs:
        return self.given.data.example

    @property
    def held_out(self) -> Feed:
        """The validation data, or the training data if there is none."""
        return self.val if len(self.val) else self.train

    @property
    def loss(self) -> Loss:
        """The recovery's loss for a method's own phases. `tofd` needs a phase to itself, so here it only distils."""
        return label_loss if self.recovery == "labels" else distillation(self.original, self.task)

    @property
    def validation(self) -> Validation:
        """The judge of a model in training. Distillation reads no labels, so it is judged without them too."""
        if self.uses_teacher and self.recovery == "distill":
            return self.teacher.validation(self.val)
        return Validation(self.val, self.original if self.recovery == "distill" else None, self.task)

    @property
    def nearness(self) -> Validation:
        """The judge of how near a model's outputs are to the original's, or to the teacher's. It reads no labels."""
        if self.uses_teacher:
            return self.teacher.validation(self.val)
        return Validation(self.held_out, self.original, self.task)

    def detected(self, model: nn.Module, val: Feed) -> Tensor:
        """Return, for each attack in the model's validation feed, whether it is caught at the false-alarm rate."""
        assert self.alarms is not None
        return torch.from_numpy(self.alarms.detected(class_logits(model, val).numpy()))

    def balanced_sample(self, samples: int) -> Feed:
        """Return a class-balanced sample of the training data."""
        return self.train.over(self.train.samples.balanced(samples, self.seed))

    def calibration(self, samples: int | None) -> Calibration:
        """Return the inputs to repair or quantise on: so many, or by default as many as the original's FLOPs afford."""
        return Calibration.of(self.original, self.train, self.budget.start.flops, self.seed, samples)

    def at_size_of(self, candidate: Candidate) -> "Problem":
        """Return this problem, or a copy whose data and original take the candidate's smaller input."""
        if candidate.data is self.given.data:
            return self
        given = self.given.copy(sharing_copy)
        given.resize(candidate.data.train.preprocessing.shape or ())
        return replace(self, given=given, trainer=replace(self.trainer, feed=given.data.train), uses_teacher=True)

    def continuing_from(self, last: Candidate, steps: int = 0, limits: tuple[Limit, ...] = ()) -> "Problem":
        """Return the problem of cutting a candidate further, in float32, with steps and a budget of its own."""
        return replace(
            self,
            given=Candidate.of(last.model, last.data),
            budget=Budget(limits, measure_cost(last.model, last.data.example)),
            trainer=replace(self.trainer.another(steps), feed=last.data.train),
            precision="float32",
            uses_teacher=True,
        )
