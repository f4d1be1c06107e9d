"""An export, behind the interface of a module."""

import torch
from torch import Tensor, nn

from prunelab.structure.running import logits_of
from prunelab.targets.deployed import Deployed, Runner


class Shipped(nn.Module):
    """Takes the model's inputs, and gives the class scores of `run`, which computes what an export does.

    An attack gets the gradient of the float model, since rounding has none.
    """

    def __init__(self, deployed: Deployed, run: Runner) -> None:
        super().__init__()
        # In a list, so that it is no submodule, and stays on the CPU.
        self._deployed, self._run = [deployed], run

    def forward(self, x: Tensor) -> Tensor:
        (deployed,) = self._deployed
        scores = deployed.class_scores(self._run(deployed.unscaled(x.detach().cpu())))
        if torch.is_grad_enabled() and x.requires_grad:
            smooth = deployed.class_scores(logits_of(deployed.model(x.cpu().float())).reshape(len(x), -1))
            scores = scores + (smooth - smooth.detach())
        return scores.to(x.device)
