"""The one training loop. Losses and per-step hooks plug into it."""

from prunelab.training.journal import Journal
from prunelab.training.loop import Trainer, Turn
from prunelab.training.losses import Hook, Loss, distillation, label_loss
from prunelab.training.settings import TrainingOptions, TrainingSettings

__all__ = [
    "Hook",
    "Journal",
    "Loss",
    "Trainer",
    "TrainingOptions",
    "TrainingSettings",
    "Turn",
    "distillation",
    "label_loss",
]
