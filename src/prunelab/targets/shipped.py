"""An export, behind the interface of a module."""

from typing import Any

import torch
from torch import Tensor, nn

from prunelab.data.batch import called, first_tensor
from prunelab.structure.modules.outputs import map_outputs, named_outputs
from prunelab.structure.modules.running import logits_of
from prunelab.targets.deployed import Deployed, Runner


class Shipped(nn.Module):
    """A module that is called as the model is, and gives the outputs of `run`, which computes what an export does.

    A lone score becomes two logits, unless `raw` is set. Rounding has no gradient, so an attack gets the float
    model's (a straight-through estimator).
    """

    def __init__(self, deployed: Deployed, run: Runner, raw: bool = False) -> None:
        super().__init__()
        # In a list, so that it is no submodule, and stays on the CPU.
        self._deployed, self._run, self._raw = [deployed], run, raw
        # A user's metric may ask where the model is, by its first parameter or as Hugging Face's models answer.
        self.dummy = nn.Parameter(torch.empty(0), requires_grad=False)
        self.device, self.dtype = self.dummy.device, self.dummy.dtype

    def as_raw(self) -> "Shipped":
        return Shipped(self._deployed[0], self._run, raw=True)

    @property
    def config(self) -> Any:
        """The configuration of a Hugging Face model, which a user's metric may read."""
        return self._deployed[0].model.config

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (deployed,) = self._deployed
        inputs = deployed.arranged(args, kwargs)
        x, names = first_tensor(inputs), named_outputs(deployed.sample_output)
        found = named_outputs(self._run(deployed.unscaled(inputs.to("cpu")))).values()
        values = dict(zip(names, found, strict=False))
        if torch.is_grad_enabled() and x.requires_grad:
            floats = named_outputs(called(deployed.model, inputs.to("cpu")))
            values = {name: y + (floats[name] - floats[name].detach()).view_as(y) for name, y in values.items()}

        def filled(name: str, like: Tensor) -> Tensor:
            """Return an output in the model's own shape. A classifier's export has its scores in rows."""
            value = values.get(name, like)
            return (value if value.ndim == like.ndim else value.reshape(-1, *like.shape[1:])).to(x.device)

        output = map_outputs(deployed.sample_output, filled, plain=False)
        return output if self._raw or not deployed.one_score else deployed.one_score.logits(logits_of(output))
