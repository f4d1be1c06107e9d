"""A loss for a repaired model: the original's softened scores, and its feature maps where they can be matched."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from prunelab.repair.hints import hints_between
from prunelab.repair.origins import Origin
from prunelab.structure.linear_ops import Owner
from prunelab.structure.running import channels_last, logits_of
from prunelab.training import Hook, Loss
from prunelab.training.losses import Forward, softened_divergence

# The weight of the feature maps' relative squared error, beside the divergence; but it counts at most so many times
# as much, or a head that needs little of the maps would be pulled away from the scores.
HINT_WEIGHT, MOST_HINT_RATIO = 1000.0, 100.0


class Deterministic(Hook):
    """The repair fitted the weights to BatchNorm's stored statistics and without dropout, and so it stays."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def before_step(self, step: int) -> None:
        for module in self._model.modules() if self._model.training else ():
            # cuDNN has no backward pass for a recurrent layer in eval mode.
            module.training = isinstance(module, nn.RNNBase)


@contextmanager
def distillation_with_hints(
    teacher: nn.Module, student: nn.Module, origins: Mapping[Owner, Origin], example: Tensor
) -> Iterator[Loss]:
    with hints_between(teacher, student, origins, example) as hints, channels_last(teacher, example):

        def loss(model: Forward, inputs: Tensor, labels: Tensor) -> Tensor:
            with torch.no_grad():
                target = logits_of(teacher(inputs.clone()))
            divergence = softened_divergence(logits_of(model(inputs)), target)
            if not hints:
                return divergence
            error = torch.stack([hint.error for hint in hints if hint.error is not None]).mean()
            weight = (MOST_HINT_RATIO * divergence / error.clamp(min=1e-12)).clamp(max=HINT_WEIGHT)
            return divergence + weight.detach() * error

        yield loss
