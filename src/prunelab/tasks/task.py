"""The interface of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from prunelab.data.batch import Batch
from prunelab.structure.modules.outputs import Outputs, is_fixed, without_fixed
from prunelab.tasks.metrics import Metric, PositionAccuracy

# The size of the noise by which a divergence's curvature is found, as a share of an output's deviation.
NOISE_SCALE = 0.03


class Task(ABC):
    """What a model's outputs mean, and so what pruning has to keep. A task of your own needs only `divergence`.

    Outputs come as a dict of tensors: under their keys, as `output` if the model returns one tensor, or as
    `output_0`, `output_1` and so on from a tuple.

    Attributes:
        name: What the task is called.
        tolerance: The divergence that int8 may add.
        negligible: Under this divergence no figure changes, so `auto` goes by speed too.
        hint_ratio: In distillation, inner feature maps count at most so many times as much as the outputs.
        invariant: Whether a vector for a whole image holds for that image shifted, mirrored or at another size too.

    Examples:
        >>> class Loudness(Task):
        ...     name = "loudness"
        ...     def divergence(self, student, teacher, batch):
        ...         return (student["output"].abs() - teacher["output"].abs()).square().mean()
        >>> sound = torch.ones(2, 8)
        >>> Loudness().divergence({"output": -sound}, {"output": sound}, Batch.of(sound))
        tensor(0.)
    """

    name: ClassVar[str] = "custom"
    tolerance: ClassVar[float] = 0.002
    negligible: ClassVar[float] = 0.0
    hint_ratio: ClassVar[float] = 1.0
    invariant: ClassVar[bool] = False
    # In their order of precedence. `figures` and `likeness` are a short way to add means.
    metrics: ClassVar[tuple[type[Metric], ...]] = (PositionAccuracy,)

    @abstractmethod
    def divergence(self, student: Outputs, teacher: Outputs, batch: Batch) -> Tensor:
        """Return how far the pruned model's outputs are from the original's, as a differentiable mean over the batch.

        Args:
            student: The pruned model's outputs, by name.
            teacher: The original's outputs, by name.
            batch: The inputs that gave them, with any labels and padding mask.
        """

    def counted(self, outputs: Outputs) -> list[str]:
        """Return the names of the outputs that the divergence looks at: by default, all floating-point ones.

        Args:
            outputs: A model's outputs, by name.
        """
        return [name for name, output in outputs.items() if output.is_floating_point()]

    def prepared(self, outputs: Outputs, batch: Batch) -> Self:
        """Return the task for a model that gives these outputs. It may refuse them, or take their scale.

        Args:
            outputs: A model's outputs, by name.
            batch: The inputs that gave them, with any labels and padding mask.
        """
        return self

    def probe(self, outputs: Outputs, batch: Batch) -> Outputs:
        """Draw random vectors to propagate back, by output, whose covariance is the Hessian of each input's divergence.

        By default they are its gradient after a small random change, scaled to have that Hessian's trace.

        Args:
            outputs: A model's outputs, by name.
            batch: The inputs that gave them, with any labels and padding mask.
        """
        deviations = {name: without_fixed(outputs[name]).std().nan_to_num() for name in self.counted(outputs)}
        sizes = {name: NOISE_SCALE * (float(deviation) or 1.0) for name, deviation in deviations.items()}
        noise = {name: torch.randn_like(outputs[name]).requires_grad_() for name in sizes}
        with torch.enable_grad():
            perturbed = {name: outputs[name] + size * noise[name] for name, size in sizes.items()}
            total = len(batch) * self.divergence({**outputs, **perturbed}, outputs, batch)
            gradients = torch.autograd.grad(total, list(noise.values()), materialize_grads=True)
        least = len(batch) * self.divergence(outputs, outputs, batch)
        length = torch.stack([grad.square().sum() for grad in gradients]).sum().clamp(min=1e-30)
        factor = (2 * (total.detach() - least).clamp(min=0) / length).sqrt()
        return {name: factor * grad / size for (name, size), grad in zip(sizes.items(), gradients, strict=True)}

    def softened(self, temperature: float) -> Self:
        """Return the task with its probabilities, if it has any, at another temperature.

        Args:
            temperature: What the logits are divided by before the softmax.
        """
        return self

    def across_sizes(self) -> Self | None:
        """Return the task in a form that compares outputs for one image at two sizes, if it has one."""
        return None

    def rescaled(self, outputs: Outputs, before: Sequence[int], after: Sequence[int]) -> Outputs:
        """Return the outputs for the same images at another size. Only values in pixels change.

        Args:
            outputs: A model's outputs, by name.
            before: The shape of the images that gave them.
            after: The other shape.
        """
        return outputs

    def scores(self, outputs: Outputs, batch: Batch) -> Tensor | None:
        """Return the class scores with the classes on the last axis, or None if the task has none.

        Args:
            outputs: A model's outputs, by name.
            batch: The inputs that gave them, with any labels and padding mask.
        """
        return None

    def figures(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Return the task's own measures of one model, by name. Each has a value for each item; the mean is reported.

        Args:
            outputs: A model's outputs, by name.
            batch: The inputs that gave them, with any labels and padding mask.
        """
        return {}

    def likeness(self, student: Outputs, teacher: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Return measures, as `figures` does, of how alike two models' outputs are. The first is 1 for equal ones.

        Args:
            student: The pruned model's outputs, by name.
            teacher: The original's outputs, by name.
            batch: The inputs that gave them, with any labels and padding mask.
        """
        return {}


def real_entries(output: Tensor, batch: Batch) -> Tensor:
    """Return 1 where an output is not padding and 0 where it is, in the output's shape."""
    real = output.new_ones((), dtype=torch.float32)
    features_last = batch.mask_for(output.shape[:-1]) if output.ndim == 3 else None
    features_first = batch.mask_for([len(output), *output.shape[2:]]) if output.ndim > 2 else None
    if batch.mask is not None and output.shape == batch.mask.shape:
        real = batch.mask
    elif features_last is not None:
        real = features_last[..., None]
    elif features_first is not None:
        real = features_first[:, None]
    return real.float().expand(output.shape)


def free_entries(output: Tensor, batch: Batch) -> Tensor:
    """Return True at the entries of an output that count: those that are neither padding nor fixed by a mask."""
    return (real_entries(output, batch) > 0) & ~is_fixed(output)
