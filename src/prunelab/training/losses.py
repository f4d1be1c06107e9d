"""Ways into the training loop: losses, and hooks for masks and regularisers.

A loss runs the model on a batch itself, so that a method can change how the model is run.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from prunelab.data.batch import Batch, Inputs, called
from prunelab.structure.modules.outputs import named_outputs
from prunelab.structure.modules.running import logits_of, without_nested_tensors
from prunelab.structure.modules.tensors import prunable_weights, pruned_zeros
from prunelab.tasks import Classify, Task
from prunelab.training.journal import State

Forward: TypeAlias = Callable[..., Any]
# Of the model, a batch's inputs and their class numbers. A method that takes only classifiers gets a tensor.
Loss: TypeAlias = Callable[[Forward, Any, Tensor], Tensor]


def label_loss(model: Forward, inputs: Inputs, labels: Tensor) -> Tensor:
    return cross_entropy(logits_of(called(model, inputs)), labels)


def distillation(teacher: nn.Module, task: Task | None = None) -> Loss:
    """Return a loss that matches the outputs of `teacher`, which must be in eval mode. Labels are not used."""

    def loss(model: Forward, inputs: Inputs, labels: Tensor) -> Tensor:
        with torch.no_grad(), without_nested_tensors(teacher):
            target = named_outputs(called(teacher, inputs.clone()))
        return (task or Classify()).divergence(named_outputs(called(model, inputs)), target, Batch.of(inputs))

    return loss


class Hook:
    """A callback of the training loop. Override what is needed; `step` counts from 0 within one phase.

    `remembered` names the attributes that change during a phase. A checkpoint holds them, so they must be tensors or
    plain data.
    """

    remembered: tuple[str, ...] = ()

    def state_dict(self) -> State:
        return {name: getattr(self, name) for name in self.remembered}

    def load_state_dict(self, state: State) -> None:
        for name in self.remembered:
            setattr(self, name, state[name])

    def before_step(self, step: int) -> None:
        """Act before the forward pass."""

    def penalty(self) -> Tensor | float:
        """Return a term to add to the loss."""
        return 0.0

    def after_backward(self) -> None:
        """Act while the gradients can be changed."""

    def after_step(self, step: int) -> None:
        """Act after the optimiser has moved the weights."""

    def after_epoch(self, epoch: int) -> None:
        """Act after each whole pass over the data."""


class KeepZeros(Hook):
    """A hook that keeps pruned weights at zero."""

    def __init__(self, model: nn.Module) -> None:
        weights = list(prunable_weights(model).values())
        pairs = zip(weights, pruned_zeros(weights), strict=True)
        self._masks = [(weight, mask.to(weight.dtype)) for weight, mask in pairs if mask is not None]

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        for weight, mask in self._masks:
            weight.mul_(mask)
