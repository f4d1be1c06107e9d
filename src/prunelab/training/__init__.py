"""The one training loop. Losses and per-step hooks plug into it."""

from prunelab.training.descent import Turn
from prunelab.training.hooks import Hook
from prunelab.training.journal import Journal
from prunelab.training.loop import Trainer
from prunelab.training.losses import Loss, distillation, label_loss
from prunelab.training.settings import Recipe, TrainingOptions

__all__ = [
    "Hook",
    "Journal",
    "Loss",
    "Recipe",
    "Trainer",
    "TrainingOptions",
    "Turn",
    "distillation",
    "label_loss",
]
