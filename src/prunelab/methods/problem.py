"""What a method is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeAlias

from torch import nn

from prunelab.artifact import Manifest, Model
from prunelab.artifact.quantization import NumberFormat
from prunelab.data import ArrayPreprocessing, Feed
from prunelab.data.batch import Inputs
from prunelab.evaluation.criterion import Criterion
from prunelab.methods.budget import Budget, Limit
from prunelab.quantization.integer_graph import Assignment
from prunelab.repair.calibration import Calibration
from prunelab.repair.origins import Origin, follow, origins_in
from prunelab.repair.refitting import Repairer
from prunelab.repair.teacher import Teacher
from prunelab.structure.cost import measure_cost
from prunelab.structure.edits.kinds import Edit, SplitLayer
from prunelab.structure.edits.resizing import Shape, resizing_edits
from prunelab.structure.graph.linear_ops import Owner
from prunelab.structure.modules.running import clone
from prunelab.structure.modules.tensors import sharing_copy, weights_digest
from prunelab.targets.deployed import Deployed
from prunelab.targets.registry import as_shipped
from prunelab.targets.target import Target
from prunelab.tasks import Task
from prunelab.training import Loss, Trainer, TrainingSettings, distillation, label_loss
from prunelab.training.keep_best import Validation


@dataclass(frozen=True)
class Feeds:
    """Training and validation data at one input size. There is no test data here, so that can decide nothing."""

    train: Feed
    val: Feed
    # The inputs on which graphs are captured and FLOPs are counted.
    example: Inputs
    # Whether the labels are the classes of the model's inputs.
    has_classes: bool

    def at_shape(self, shape: Shape) -> "Feeds":
        """Return the same images at another size."""
        train, val = self.train.at_shape(shape), self.val.at_shape(shape)
        return Feeds(train, val, train.example(), self.has_classes)


@dataclass
class Candidate(Model):
    """A model that a method changes, with the data at its input size. Its manifest follows every change."""

    model: nn.Module
    manifest: Manifest
    data: Feeds
    # Where each weight was in the problem's original, and how many edits that had.
    origins: dict[Owner, Origin] = field(default_factory=dict)
    earlier_edits: int = 0
    # The method's own record, which the result shows.
    details: dict[str, Any] = field(default_factory=dict)
    # Its size in each kind of budget that has to be measured.
    measured: dict[str, float] = field(default_factory=dict)
    # The budget that it meets, if that says more than the problem's.
    budget: Budget | None = None
    # The layers that are to be int8.
    assignment: Assignment | None = None
    # How it was trained.
    training: TrainingSettings | None = None
    steps: int = 0
    diverged: bool = False
    _export: tuple[object, Deployed] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, original: nn.Module, manifest: Manifest, data: Feeds) -> "Candidate":
        """Wrap a problem's original, without copying it."""
        return cls(original, manifest, data, origins_in(original), len(manifest.edits))

    @property
    def new_edits(self) -> tuple[Edit, ...]:
        """The edits that made it from the original."""
        return self.edits[self.earlier_edits :]

    def set_fields(self, **fields: Any) -> None:
        """Change these fields of the manifest."""
        self.manifest = self.manifest.with_fields(**fields)

    def copy(self, copy_model: Callable[[nn.Module], nn.Module] = clone) -> "Candidate":
        """Return a copy to cut further. It has no scales, and no record of training."""
        model = copy_model(self.model)
        twins = dict(zip(self.model.modules(), model.modules(), strict=True))
        origins = {(twins[module], key): origin for (module, key), origin in self.origins.items() if module in twins}
        manifest = self.manifest.with_fields(quantization=None)
        copy = Candidate(model, manifest, self.data, origins, self.earlier_edits)
        copy.details, copy.measured = dict(self.details), dict(self.measured)
        copy.assignment = self.assignment and self.assignment.moved(twins)
        return copy

    def apply(self, *edits: Edit) -> None:
        """Change the model's shape. Nothing else may."""
        for edit in edits:
            whole = self.model.get_submodule(edit.layer) if isinstance(edit, SplitLayer) else None
            self.model = follow(edit, self.model, self.origins)
            self.set_fields(edits=(*self.edits, edit))
            if self.assignment and whole and isinstance(edit, SplitLayer):
                self.assignment = self.assignment.split(whole, self.model.get_submodule(edit.layer))

    def resize(self, shape: Shape) -> None:
        """Make the model take a smaller input."""
        self.apply(*resizing_edits(self.model, self.data.example, shape))
        self.data = self.data.at_shape(shape)
        signature = self.manifest.signature and self.manifest.signature.with_shape(shape)
        self.set_fields(preprocessing=self.data.train.preprocessing, signature=signature)

    def shipped(self, target: Target | None = None) -> nn.Module:
        """Return what gives its scores: the model, or if that is int8, its export."""
        return as_shipped(self.model, self.deployed(), target) if self.quantization else self.model

    def deployed(self) -> Deployed:
        """Return the model in the form that a target exports. While nothing changes, it is exported only once."""
        key = weights_digest(self.model), len(self.edits), self.quantization, self.preprocessing, self.manifest.familiar
        if self._export is None or self._export[0] != key:
            self._export = key, Deployed(self.model, self.manifest)
        return self._export[1]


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
    precision: NumberFormat
    protect: tuple[str, ...]
    # Cut widths are multiples of this. If it is None, `auto` picks widths that runtimes are fast at.
    round_to: int | None

    # It counts the gradient steps, and refuses those beyond the budget.
    trainer: Trainer
    recovery: Recovery
    # Set if a cut is to be repaired in closed form before it is fine-tuned.
    repairer: Repairer | None
    teacher: Teacher

    # If either is set, models are judged by it and not by accuracy.
    val_metric: BoundMetric | None
    criterion: Criterion | None

    # Whether only such shapes are allowed as the model's own library can load.
    stock: bool = False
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
        return Validation(self.held_out, self.original, self.task.across_sizes() or self.task)

    def balanced_sample(self, samples: int) -> Feed:
        """Return a class-balanced sample of the training data."""
        return self.train.over(self.train.samples.balanced(samples, self.seed))

    def calibration(self, samples: int | None) -> Calibration:
        """Return the inputs to repair or quantise on: so many, or by default as many as the original's FLOPs afford."""
        return Calibration.of(self.original, self.train, self.budget.start.flops, self.task, self.seed, samples)

    def at_size_of(self, candidate: Candidate) -> "Problem":
        """Return this problem, or a copy whose data and original take the candidate's smaller input."""
        if candidate.data is self.given.data:
            return self
        given = self.given.copy(sharing_copy)
        given.resize(candidate.data.train.preprocessing.shape or ())
        trainer = replace(self.trainer.part(1), feed=given.data.train)
        return replace(self, given=given, trainer=trainer, uses_teacher=True)

    def continuing_from(self, last: Candidate, share: float = 0, limits: tuple[Limit, ...] = ()) -> "Problem":
        """Return the problem of cutting a candidate further, in float32, with a share of the training that is left."""
        return replace(
            self,
            given=Candidate.of(last.model, last.manifest.with_fields(quantization=None), last.data),
            budget=Budget(limits, measure_cost(last.model, last.data.example)),
            trainer=replace(self.trainer.part(share), feed=last.data.train),
            precision=NumberFormat.FLOAT32,
            uses_teacher=True,
        )
