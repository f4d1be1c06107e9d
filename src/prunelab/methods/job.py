"""What a method is given. It holds no test data, so the test split can decide nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch import Tensor, nn

from prunelab.artifact.detector import Familiar
from prunelab.artifact.quantization import Precision, Quantization
from prunelab.console import note
from prunelab.data import ArrayPreprocessing, Feed
from prunelab.data.batch import Inputs
from prunelab.data.signature import Signature
from prunelab.evaluation.detection import Alarms
from prunelab.evaluation.measurement import class_logits
from prunelab.methods.budget import Budget, Limit
from prunelab.repair.any_cut import Repairer
from prunelab.repair.calibration import Calibration
from prunelab.repair.teacher import Teacher
from prunelab.structure.cost.counting import measure_cost
from prunelab.structure.edits.kinds import Edit
from prunelab.structure.modules.tensors import weights_digest
from prunelab.targets.deployed import Deployed
from prunelab.targets.deployed_call import deploy
from prunelab.targets.onnx_runtime.target import OnnxRuntime
from prunelab.targets.target import Target
from prunelab.targets.timing import LatencyOptions
from prunelab.tasks import Classify, Task
from prunelab.training import Hook, Loss, Recipe, Trainer, distillation, label_loss
from prunelab.training.keep_best import Validation
from prunelab.training.tofd import fit_with_tofd

Recovery: TypeAlias = Literal["labels", "distill", "tofd"]
JUDGED_SAMPLES = 256


class BoundMetric(Protocol):
    def __call__(self, model: nn.Module, resizing: ArrayPreprocessing | None = None) -> float:
        """The user's measure of a model. With `resizing`, the images that it is given are first brought to its size."""


@dataclass
class Job:
    """`model` is the method's own copy. `original` stays as it was given, in eval mode."""

    model: nn.Module
    original: nn.Module
    example: Inputs
    budget: Budget
    train: Feed
    val: Feed
    trainer: Trainer
    recovery: Recovery
    seed: int
    protect: tuple[str, ...] = ()
    round_to: int = 1
    untrained: bool = False
    edits: list[Edit] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    task: Task = field(default_factory=Classify)
    signature: Signature | None = None
    # Whether the labels of `train` and `val` are the classes of the model's inputs.
    has_classes: bool = True
    # The user's own measure of a model on validation data.
    val_metric: BoundMetric | None = None
    classes: list[str] | None = None
    target: Target = field(default_factory=lambda: OnnxRuntime(LatencyOptions()))
    precision: Precision = "float32"
    # Without `round_to`, `auto` picks widths that runtimes are fast at.
    fast_widths: bool = False
    # The scales of `model`, once it is int8, and those that `original` was given with.
    quantization: Quantization | None = None
    original_quantization: Quantization | None = None
    chosen_training: frozenset[str] = frozenset()
    # By kind of budget that only the method can measure: the result's size, its ceiling and the original's.
    measured: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    # Set where `original` is not the model that the user gave, but a step on the way from it.
    teacher: Teacher | None = None
    # With a false-alarm rate, models are judged by their detection at it.
    alarms: Alarms | None = None
    # It takes flash in the C.
    familiar: Familiar | None = None
    # Whether the cut is repaired in closed form before it is fine-tuned.
    repair: bool = False
    # What does not depend on the budget, kept between the trials of one search.
    memo: dict[str, Any] = field(default_factory=dict)

    def apply(self, edit: Edit) -> None:
        self.model = edit.apply(self.model)
        self.edits.append(edit)

    def deployed(self, model: nn.Module, quantization: Quantization | None = None) -> Deployed:
        return deploy(model, self.signature, self.train.preprocessing, self.classes, quantization, self.familiar)

    @property
    def deployed_original(self) -> Deployed:
        """Always the same one, so that it is exported once."""
        if "original" not in self.memo:
            self.memo["original"] = self.deployed(self.original, self.original_quantization)
        deployed: Deployed = self.memo["original"]
        return deployed

    def deployed_result(self, model: nn.Module, quantization: Quantization | None) -> Deployed:
        """The same one for as long as the weights stay the same, so that it is exported once."""
        key = weights_digest(model), quantization, self.familiar
        if self.memo.get("result", (None,))[0] != key:
            self.memo["result"] = key, self.deployed(model, quantization)
        deployed: Deployed = self.memo["result"][1]
        return deployed

    def continued(self, steps: int = 0, limits: tuple[Limit, ...] = ()) -> "Job":
        """A job in float32 whose original is this one's result, with its own steps and its own budget."""
        return replace(
            self,
            original=self.model,
            budget=Budget(limits, measure_cost(self.model, self.example)),
            trainer=replace(self.trainer.another(steps), feed=self.train),
            edits=list(self.edits),
            details={},
            measured={},
            precision="float32",
            quantization=None,
            original_quantization=None,
            memo={},
        )

    def take_result_of(self, other: "Job") -> None:
        """The other's model, and its inputs, which may be smaller. The original keeps its own."""
        if other.train.preprocessing != self.train.preprocessing:
            self.memo["original"] = self.deployed_original
        self.train, self.val, self.example, self.signature = other.train, other.val, other.example, other.signature
        self.model, self.edits, self.quantization = other.model, other.edits, other.quantization
        self.details, self.trainer.recipe = other.details, other.trainer.recipe

    def recipe_with(self, defaults: Mapping[str, Any]) -> Recipe:
        """The trainer's, with a method's own defaults for the settings that the user did not choose."""
        return replace(self.trainer.recipe, **{k: v for k, v in defaults.items() if k not in self.chosen_training})

    def calibration(self, samples: int) -> Feed:
        """A class-balanced sample of the training data."""
        return self.train.over(self.train.samples.balanced(samples, self.seed))

    @property
    def is_judged_by_detection(self) -> bool:
        return self.alarms is not None and not self.alarms.harmless.all()

    def detected(self, model: nn.Module) -> Tensor:
        """For each attack in the validation data, whether the model catches it at the false-alarm rate."""
        assert self.alarms is not None
        return torch.from_numpy(self.alarms.detected(class_logits(model, self.val).numpy()))

    @property
    def loss(self) -> Loss:
        """For a method's own phases, where `tofd`, which needs a phase to itself, falls back on the logits."""
        return label_loss if self.recovery == "labels" else distillation(self.original, self.task)

    @property
    def validation(self) -> Validation:
        """Distillation reads no labels, so it is judged without them too."""
        if self.teacher and self.recovery == "distill":
            return self.teacher.validation(self.val)
        return Validation(self.val, self.original if self.recovery == "distill" else None, self.task)

    def repair_cut(self) -> None:
        """Refit the cut model to the original in closed form, if that was asked for and is not done yet."""
        if not self.repair or not self.edits or "repaired" in self.details:
            return
        if "repairer" not in self.memo:
            calibration = Calibration.of(self.original, self.train, self.budget.start.flops, self.seed, None)
            self.memo["repairer"] = Repairer(self.original, calibration, self.task, self.trainer.journal)
        repaired = self.memo["repairer"].repaired(self.model, self.edits)
        # A model that has trained on labels may be better than the original, and is judged as its training was.
        held_out = self.val if len(self.val) else self.train
        judge = (
            self.validation if self.trainer.spent and len(self.val) else Validation(held_out, self.original, self.task)
        )
        before, after = map(judge.limited(JUDGED_SAMPLES, self.seed), (self.model, repaired))
        self.details["repaired"] = after.score >= before.score
        if self.details["repaired"]:
            self.model.load_state_dict(repaired.state_dict())
        else:
            note("On validation inputs the repair did not help, so it was undone.")

    def fine_tune(self, steps: int | None = None, hooks: Sequence[Hook] = (), keep_zeros: bool = True) -> None:
        """Train the model with the chosen recovery, by default for all the steps that are left.

        `hooks` change the model as it trains, so with them the last weights are kept, and not the best.
        """
        self.repair_cut()
        steps = self.trainer.remaining if steps is None else steps
        validation = None if hooks else self.validation
        if self.recovery == "tofd" and steps:
            fit_with_tofd(self.trainer, self.model, self.original, steps, hooks, keep_zeros, validation)
        else:
            self.trainer.fit(
                self.model,
                steps,
                self.loss,
                hooks=hooks,
                keep_zeros=keep_zeros,
                label="Fine-tuning",
                validation=validation,
            )
