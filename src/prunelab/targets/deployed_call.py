"""The exported form of a model that is more than a classifier of one tensor."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.artifact.detector import Familiar
from prunelab.artifact.quantization import Quantization
from prunelab.data import Batch, Preprocessing
from prunelab.data.batch import Inputs, called
from prunelab.data.signature import Signature
from prunelab.errors import PrunelabError
from prunelab.structure.graph.capturing import FreeAxes
from prunelab.structure.modules.outputs import map_outputs, named_outputs
from prunelab.structure.modules.running import runs
from prunelab.structure.modules.scores import attached_score
from prunelab.targets.deployed import Deployed


class DeployedCall(Deployed):
    """A `Deployed` with the model's own arguments, of which the first is scaled. Outputs are plain dicts and tuples."""

    def __init__(
        self,
        model: nn.Module,
        signature: Signature,
        preprocessing: Preprocessing,
        classes: list[str] | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        is_array = preprocessing.kind == "array"
        sized = preprocessing.model_copy(update={"shape": signature.shape}) if is_array else preprocessing
        super().__init__(model, sized, classes, quantization)
        self.signature, self.one_score = signature.in_float32(), attached_score(model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return map_outputs(called(self.model, self.scaled(Batch(args, kwargs))), lambda _, tensor: tensor)

    @cached_property
    def ports(self) -> tuple[list[str], list[str]]:
        outputs = list(named_outputs(self.sample_output))
        return [f"{name}_input" if name in outputs else name for name in self.signature.tensors], outputs

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.signature.random_inputs(1).tensors[0].dtype

    def scaled(self, x: Inputs) -> Batch:
        first, *others = (batch := Batch.of(x)).tensors
        return batch.with_tensors([super().scaled(first), *others])

    def unscaled(self, x: Inputs) -> Batch:
        first, *others = (batch := Batch.of(x)).tensors
        kinds = [getattr(torch, each.dtype) for each in self.signature.tensors.values()]
        return batch.with_tensors(list(map(Tensor.to, [super().unscaled(first), *others], kinds)))

    def example_inputs(self, count: int) -> Batch:
        return self.unscaled(self.signature.random_inputs(count))

    def arranged(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        return self.signature.arranged_for(self.model, Batch(args, kwargs))

    @cached_property
    def free_axes(self) -> FreeAxes:
        axes = [[] if each.shared else [0] for each in self.signature.tensors.values()]
        for resized in self.other_sizes:
            for own, before, after in zip(axes, self.example_inputs(2).tensors, resized.tensors, strict=True):
                own += [axis for axis, size in enumerate(after.shape) if size != before.shape[axis] and axis not in own]
        return axes

    @cached_property
    def other_sizes(self) -> list[Batch]:
        """For each length or image side that the model lets vary, a batch in which it differs."""
        found, free = [], set[tuple[str, int]]()
        for axes in self._alike_axes():
            size = next(self.signature.tensors[name].shape[axis] for name, axis in axes)
            # An odd size shows most, and a double one suits a model that halves it several times.
            for other in () if axes <= free else dict.fromkeys([size + 3, 2 * size, max(size // 2, 2)]):
                if other != size and runs(self.model, batch := self.signature.resized(axes, other).random_inputs(2)):
                    found.append(self.unscaled(batch))
                    free |= axes
                    break
        return found

    def _alike_axes(self) -> Iterator[set[tuple[str, int]]]:
        """Yield sets of axes that may have to change together: those of one size and index, then all of one size."""
        tensors = self.signature.tensors.items()
        sizes = {(name, axis): n for name, each in tensors for axis, n in enumerate(each.shape) if n > 1}
        for place, size in dict.fromkeys((axis, size) for (_, axis), size in sizes.items()):
            yield {key for key, each in sizes.items() if (key[1], each) == (place, size)}
        for size in dict.fromkeys(sizes.values()):
            yield {key for key, each in sizes.items() if each == size}

    def as_vectors(self) -> Deployed:
        output = self.sample_output
        takes_more = len(self.signature.arguments) > 1 or not self.signature.positional
        if takes_more or [each.ndim for each in named_outputs(output).values()] != [2]:
            raise PrunelabError(
                f"The C takes one tensor and gives one vector. This model takes {self.signature.describe()}, and gives "
                f"{', '.join(self.ports[1])}. `--format onnx` keeps them all."
            )
        flat = Deployed(self.model, self.preprocessing, self.classes, self.quantization)
        flat.one_score = self.one_score
        return flat


def deploy(
    model: nn.Module,
    signature: Signature | None,
    preprocessing: Preprocessing,
    classes: list[str] | None = None,
    quantization: Quantization | None = None,
    familiar: Familiar | None = None,
) -> Deployed:
    """Return the form of a model that is exported: with its own call if it has a `signature`, or as a classifier."""
    if signature is not None:
        return DeployedCall(model, signature, preprocessing, classes, quantization)
    deployed = Deployed(model, preprocessing, classes, quantization)
    deployed.familiar = familiar
    return deployed
