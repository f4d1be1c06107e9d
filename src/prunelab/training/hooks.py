"""Ways into the training loop, for masks and regularisers."""

import torch
from torch import Tensor, nn


class Hook:
    """Override what is needed. `step` counts from 0 within one phase."""

    def before_step(self, step: int) -> None:
        """Before the forward pass."""

    def penalty(self) -> Tensor | float:
        """Added to the loss."""
        return 0.0

    def after_backward(self) -> None:
        """While the gradients can be changed."""

    def after_step(self, step: int) -> None:
        """After the optimiser has moved the weights."""

    def after_epoch(self, epoch: int) -> None:
        """After each whole pass over the data."""


class KeepZeros(Hook):
    """Hold the zeros of sparse weights. A weight that is all zero is an initialisation, and is left to learn."""

    def __init__(self, model: nn.Module) -> None:
        weights = [p for name, p in model.named_parameters() if p.ndim > 1 and "weight" in name]
        self._masks = [(weight, weight != 0) for weight in weights if weight.any() and not weight.all()]

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        for weight, mask in self._masks:
            weight.mul_(mask)
