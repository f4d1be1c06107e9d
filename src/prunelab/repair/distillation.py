"""A loss for a repaired model: the original's outputs, and its feature maps where they can be matched."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from prunelab import distributed
from prunelab.data.batch import Inputs
from prunelab.repair.hints import hints_between
from prunelab.repair.origins import Origin
from prunelab.structure.graph.linear_ops import Owner
from prunelab.structure.modules.running import channels_last
from prunelab.tasks import Task
from prunelab.training import Hook, Loss
from prunelab.training.losses import Forward, distillation

# The weight of the feature maps' relative squared error, beside the divergence; but the task limits their ratio, or
# a head that needs little of the maps would be pulled away from its outputs.
HINT_WEIGHT = 1000.0


class Deterministic(Hook):
    """A hook that trains with BatchNorm's stored statistics and without dropout, as the repair fitted the weights."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def before_step(self, step: int) -> None:
        for module in self._model.modules() if self._model.training else ():
            # cuDNN has no backward pass for a recurrent layer in eval mode.
            module.training = isinstance(module, nn.RNNBase)


@contextmanager
def distillation_with_hints(
    teacher: nn.Module, student: nn.Module, origins: Mapping[Owner, Origin], example: Inputs, task: Task
) -> Iterator[Loss]:
    with hints_between(teacher, student, origins, example) as hints, channels_last(teacher, example):

        def loss(model: Forward, inputs: Inputs, labels: Tensor) -> Tensor:
            divergence = distillation(teacher, task)(model, inputs, labels)
            if not hints:
                return divergence
            errors = torch.stack([hint.error for hint in hints if hint.error is not None])
            powers = torch.stack([hint.power for hint in hints if hint.power is not None])
            # These set the weights of the terms, which must be the same on every rank.
            all_errors, overall = errors.detach().clone(), divergence.detach().clone()
            distributed.average([powers, all_errors, overall], len(labels))
            relative, all_relative = ((each / powers.clamp(min=1e-12)).mean() for each in (errors, all_errors))
            weight = (task.hint_ratio * overall / all_relative.clamp(min=1e-12)).clamp(max=HINT_WEIGHT)
            return divergence + weight * relative

        yield loss
