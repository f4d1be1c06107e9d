"""A loss runs the model on a batch, so that a method can change how the model is run."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

from prunelab.structure.running import logits_of

Forward: TypeAlias = Callable[[Tensor], Any]
Loss: TypeAlias = Callable[[Forward, Tensor, Tensor], Tensor]

TEMPERATURE = 4.0


def label_loss(model: Forward, inputs: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits_of(model(inputs)), labels)


def softened_divergence(logits: Tensor, target: Tensor) -> Tensor:
    """T² KL(target ‖ logits) at temperature T (Hinton et al. 2015)."""
    student, teacher = ((scores.float() / TEMPERATURE).log_softmax(1) for scores in (logits, target))
    return TEMPERATURE**2 * kl_div(student, teacher, reduction="batchmean", log_target=True)


def distillation(teacher: nn.Module) -> Loss:
    """Match the softened logits of `teacher`, which must be in eval mode. Labels are not used."""

    def loss(model: Forward, inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            target = logits_of(teacher(inputs.clone()))
        return softened_divergence(logits_of(model(inputs)), target)

    return loss
