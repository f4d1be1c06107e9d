"""What the user may set about training, and the defaults for the rest."""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from pydantic import BaseModel, Field, field_validator
from torch import nn

from prunelab.data.feed import Augmentation, Feed
from prunelab.structure.cost import measure_cost
from prunelab.structure.modules.running import CONVOLUTIONS
from prunelab.training.batchnorm import batch_norms
from prunelab.training.soap import Soap

Optimizer: TypeAlias = Literal["sgd", "adam", "adamw", "soap"]
Schedule: TypeAlias = Literal["cosine", "onecycle", "step", "constant"]

# For timm's and torchvision's weights. Many were trained at scales that SGD's usual rate wrecks.
PUBLISHED_RATE = 3e-4
USUAL_BATCH = 64
WEIGHT_DECAYS = {"sgd": 5e-4, "adamw": 0.01}
# In a smaller model, converting to bfloat16 and back takes as long as it saves.
FEWEST_BFLOAT16_FLOPS = 10**6


def suits_mixed_precision(model: nn.Module, feed: Feed) -> bool:
    """Return whether steps are faster in 16 bits: on CUDA always, and on a CPU if it has bfloat16 instructions."""
    if feed.device.type != "cpu":
        return feed.device.type == "cuda"
    # Eight bits of precision would merge a column's nearby values, such as two ports.
    if feed.preprocessing.kind in ("packets", "table") or not torch.cpu.get_capabilities().get("avx512_bf16"):
        return False
    # Depthwise convolutions are slower in bfloat16: a step of MobileNetV3 takes twice as long.
    if any(isinstance(module, CONVOLUTIONS) and module.groups > 1 for module in model.modules()):
        return False
    return measure_cost(model, feed.example()).flops >= FEWEST_BFLOAT16_FLOPS


def suits_sgd(model: nn.Module) -> bool:
    return is_convolutional(model) and bool(batch_norms(model))


def is_convolutional(model: nn.Module) -> bool:
    """Return whether the model has convolutions, and no attention."""
    return any(isinstance(module, CONVOLUTIONS) for module in model.modules()) and not attends(model)


def attends(model: nn.Module) -> bool:
    return any(isinstance(module, nn.LayerNorm | nn.MultiheadAttention) for module in model.modules())


class TrainingOptions(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The user's training settings. Any that is None gets a default that suits the model and the data."""

    batch_size: int | None = Field(None, ge=1)
    lr: float | None = Field(None, gt=0)
    optimizer: Optimizer | None = None
    schedule: Schedule | None = None
    weight_decay: float | None = Field(None, ge=0)
    augment: Augmentation | None = None
    mixed_precision: bool | None = None
    clip: float | None = Field(None, ge=0)
    decay_epochs: int | None = Field(None, ge=1)
    keep_best: bool | None = None

    @field_validator("optimizer", "schedule", "augment", mode="before")
    @classmethod
    def _spelling(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return "crop,flip" if value else "none"
        if not isinstance(value, str):
            return value
        words = value.lower().replace("one-cycle", "onecycle").replace("-", ",").replace("+", ",").split(",")
        return ",".join(sorted(word.strip() for word in words))

    def filled_in(
        self, model: nn.Module, *, fresh: bool, photos: bool, rows: bool, device: torch.device, published: bool = False
    ) -> "TrainingSettings":
        """Fill in the rest. `fresh` is for untrained weights, `photos` for colour images, `rows` for tables.

        `published` is for weights that began as a library's. A rate that is given without an optimiser is SGD's
        wherever that suits the model.
        """
        published = published and not fresh
        optimizer = self.optimizer or ("sgd" if suits_sgd(model) and (self.lr or not published) else "adamw")
        if optimizer == "sgd":
            lr = 0.1 if fresh else 0.01
        elif rows:
            lr = 2e-3
        elif attends(model) and not fresh:
            lr = 1e-4
        else:
            lr = PUBLISHED_RATE if published else 1e-3
        decay = WEIGHT_DECAYS.get(optimizer, 0.0)
        schedule: Schedule = "onecycle" if rows else "cosine"
        if self.decay_epochs:
            schedule = "step"
        clip = 1.0 if rows and not fresh else 0.0
        return TrainingSettings(
            batch_size=self.batch_size or (100 if rows else USUAL_BATCH),
            lr=self.lr or lr,
            optimizer=optimizer,
            schedule=self.schedule or schedule,
            weight_decay=decay if self.weight_decay is None else self.weight_decay,
            augment=self.augment or ("crop,flip" if photos else "none"),
            mixed_precision=device.type == "cuda" if self.mixed_precision is None else self.mixed_precision,
            clip=clip if self.clip is None else self.clip,
            keep_best=self.keep_best is not False,
        )


@dataclass(frozen=True)
class TrainingSettings:
    """The settings of a training, with every default filled in."""

    batch_size: int
    lr: float
    optimizer: Optimizer
    schedule: Schedule
    weight_decay: float
    augment: Augmentation
    mixed_precision: bool
    # The largest norm of a step's gradient; 0 for no limit.
    clip: float = 0.0
    # For the step schedule: the steps between divisions by 10. By default they come at 50% and 75%.
    decay_steps: int = 0
    # The steps of each phase, if they are not shares of a total. The schedule starts again after so many.
    period: int = 0
    # Whether a phase ends with its best weights on validation data, or with its last.
    keep_best: bool = True

    def make_optimizer(self, parameters: list[dict[str, Any]]) -> torch.optim.Optimizer:
        if self.optimizer == "sgd":
            return torch.optim.SGD(parameters, self.lr, 0.9, weight_decay=self.weight_decay, nesterov=True)
        if self.optimizer == "soap":
            return Soap(parameters, self.lr, self.weight_decay, self.mixed_precision)
        adam = torch.optim.AdamW if self.optimizer == "adamw" else torch.optim.Adam
        return adam(parameters, self.lr, weight_decay=self.weight_decay, fused=True)

    def rate(self, step: int, steps: int) -> float:
        """Return the learning rate at `step` of a phase of `steps`."""
        if self.period:
            step, steps = step % self.period, self.period
        if self.schedule == "step" and self.decay_steps:
            return self.lr * 0.1 ** (step // self.decay_steps)
        if self.schedule == "constant":
            return self.lr
        if self.schedule == "step":
            return self.lr * 0.1 ** ((step >= 0.5 * steps) + (step >= 0.75 * steps))
        rising = int(steps * (0.3 if self.schedule == "onecycle" else 0.05))
        if step < rising:
            return self.lr * (step + 1) / (rising + 1)
        return self.lr * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
