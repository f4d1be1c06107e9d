"""An export, behind the interface of a module."""

import torch
from torch import Tensor, nn

from prunelab.structure.running import logits_of
from prunelab.targets.deployed import Runner


class Shipped(nn.Module):
    """Gives the scores of `run`. An attack gets the gradient of the float `model`, since rounding has none."""

    def __init__(self, model: nn.Module, run: Runner) -> None:
        super().__init__()
        self._model, self._run = [model], run

    def forward(self, x: Tensor) -> Tensor:
        scores = self._run(x.detach().cpu().float())
        if torch.is_grad_enabled() and x.requires_grad:
            smooth = logits_of(self._model[0](x.cpu().float())).reshape(len(x), -1)
            scores = scores + (smooth - smooth.detach())
        return scores.to(x.device)
