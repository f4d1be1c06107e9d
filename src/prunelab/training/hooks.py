"""Ways into the training loop, for masks and regularisers."""

import torch
from torch import Tensor, nn

from prunelab.structure.modules.weights import prunable_weights, pruned_zeros
from prunelab.training.journal import State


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
