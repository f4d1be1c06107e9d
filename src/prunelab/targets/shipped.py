"""An export behind the interface of a module, also one that takes a single input of one size."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.data.batch import Batch, Inputs, called, first_tensor
from prunelab.structure.modules.outputs import map_outputs, named_outputs
from prunelab.structure.modules.running import logits_of
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, explained
from prunelab.targets.deployed import OUTPUT, Deployed, Runner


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
        inputs = deployed.arranged(Batch(args, kwargs))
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


class FixedSize:
    """A `Runner` for such a file. It gives a classifier's scores as a tensor, and any other outputs by name."""

    def __init__(
        self, deployed: Deployed, run: Callable[[Sequence[np.ndarray]], list[np.ndarray]], runtime: str
    ) -> None:
        self._deployed, self._run, self._runtime = deployed, run, runtime
        self._shapes = [each.shape for each in deployed.example_inputs(1).tensors]
        self._has_warned = False

    def __call__(self, inputs: Inputs) -> Any:
        batch, names = Batch.of(inputs), self._deployed.ports[1]
        mask = batch.mask if batch.mask is not None and batch.mask.ndim == 2 else None
        rows = [self._run_sample(batch[row : row + 1], mask, row) for row in range(len(batch))]
        # An output that is not one for each input, such as a loss, is the mean.
        outputs = [torch.cat(each) if each[0].ndim else torch.stack(each).mean() for each in zip(*rows, strict=True)]
        return outputs[0] if names == [OUTPUT] else dict(zip(names, outputs, strict=True))

    def _run_sample(self, sample: Batch, mask: Tensor | None, row: int) -> list[Tensor]:
        """Run one sample, with its tokens padded or cut to the file's length, and put per-token outputs back."""
        if mask is None or [each.shape for each in sample.tensors] == self._shapes:
            return self._run_file(sample.tensors)
        length, real = self._shapes[0][1], mask[row].nonzero()[:, 0]
        if len(real) > length and not self._has_warned:
            self._has_warned = True
            warn(f"The file takes {length} tokens, and longer inputs are cut. For more, prune with `--input-shape`.")
        real, padding = real[:length], sample.padding

        def fitted(tensor: Tensor, shape: torch.Size) -> Tensor:
            if tensor.shape == shape:
                return tensor
            filled = tensor.new_full(shape, padding.fill if padding and tensor is padding.tensor else 0)
            filled[:, : len(real)] = tensor[:, real]
            return filled

        def restored(output: Tensor) -> Tensor:
            whole = output.new_zeros(1, mask.shape[1], *output.shape[2:])
            whole[:, real] = output[:, : len(real)]
            return whole

        outputs = zip(self._run_file(list(map(fitted, sample.tensors, self._shapes))), self._is_per_token, strict=True)
        return [restored(each) if is_per_token else each for each, is_per_token in outputs]

    def _run_file(self, tensors: list[Tensor]) -> list[Tensor]:
        for tensor, shape in zip(tensors, self._shapes, strict=True):
            if tensor.shape != shape:
                raise PrunelabError(
                    f"A file for {self._runtime} takes inputs of one size, here {tuple(shape[1:])}, and the data has "
                    f"{tuple(tensor.shape[1:])}. Bring the inputs to one size, or use ONNX Runtime."
                )
        with explained(f"{self._runtime} cannot run the export on these inputs"):
            return list(map(torch.tensor, self._run([each.detach().contiguous().numpy() for each in tensors])))

    @cached_property
    def _is_per_token(self) -> list[bool]:
        """For each output, whether its second axis is the inputs' length."""
        deployed = self._deployed
        with torch.no_grad():
            trials = [called(deployed, each) for each in (deployed.example_inputs(2), *deployed.other_sizes[:1])]
        by_output = zip(*(named_outputs(each).values() for each in trials), strict=True)
        return [len({tensor.shape[1:2] for tensor in tensors}) > 1 for tensors in by_output]
