"""The losses. Each runs the model on a batch itself, so that a method can change how the model is run."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from prunelab.data.batch import Batch, Inputs, called
from prunelab.structure.modules.backends import without_nested_tensors
from prunelab.structure.modules.outputs import named_outputs
from prunelab.structure.modules.running import logits_of
from prunelab.tasks import Classify, Task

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
