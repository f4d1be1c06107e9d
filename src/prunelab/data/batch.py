"""The arguments of one call of a model with their labels, and the forms in which users give them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils import _pytree as pytree

from prunelab.support.errors import PrunelabError

# Hugging Face's masks, by their number of axes. They are 0 at padding, on whichever side that is.
NAMED_MASKS = {"attention_mask": 2, "pixel_mask": 3}
# PyTorch's masks, which are True at padding, on whichever side that is.
KEY_PADDING_MASKS = ("key_padding_mask", "src_key_padding_mask")
# A mask that is added to attention's scores is at most this at padding. BERT's was the mildest.
ADDITIVE_FILL = -1e4
FORMS = (
    "A batch is a tensor, (inputs, labels), ((a, b), labels), or a mapping of keywords with any labels under `labels`."
)


@dataclass(frozen=True, eq=False)
class Batch:
    """The arguments of one call `model(*args, **kwargs)`, with their labels.

    The samples lie along the first axis of each tensor. A tensor whose first axis has another length than the first
    tensor's is shared by all samples. `len` counts the samples, and a slice or a tensor of indices selects some.

    Attributes:
        args: The positional arguments.
        kwargs: The keyword arguments.
        labels: The targets, in any form, or None.

    Examples:
        >>> batch = Batch(kwargs={"ids": torch.ones(2, 3), "attention_mask": torch.tensor([[1, 1, 0], [1, 0, 0]])})
        >>> len(batch), batch[1:].mask.tolist()
        (2, [[True, False, False]])
    """

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    labels: Any = None

    @classmethod
    def of(cls, inputs: "Inputs") -> "Batch":
        """Return the inputs as a batch.

        Args:
            inputs: A batch, or a tensor, which becomes the only argument.
        """
        return inputs if isinstance(inputs, Batch) else cls((inputs,))

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The tensors among the arguments, in the order in which torch.export takes them."""
        return [leaf for leaf in pytree.tree_leaves((self.args, dict(self.kwargs))) if isinstance(leaf, Tensor)]

    @property
    def device(self) -> torch.device:
        """The device of the first tensor."""
        return self.tensors[0].device

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, samples: slice | Tensor) -> "Batch":
        part = self.mapped(lambda tensor: tensor[samples] if self.is_batched(tensor) else tensor)
        if isinstance(self.labels, tuple | list) and len(self.labels) == len(self):
            return replace(part, labels=[self.labels[row] for row in torch.arange(len(self))[samples].tolist()])
        return part

    def is_batched(self, tensor: Tensor) -> bool:
        """Return whether a tensor has a row for each sample, and so is not shared by all.

        Args:
            tensor: One of `tensors`.
        """
        return tensor.shape[:1] == (len(self),)

    def clone(self) -> "Batch":
        """Return a copy of the arguments that a model may change in place."""
        return self.with_tensors([tensor.clone() for tensor in self.tensors])

    def to(self, device: torch.device | str) -> "Batch":
        """Return the batch on another device.

        Args:
            device: Where its tensors go.
        """
        return self.mapped(lambda tensor: tensor.to(device))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """Return the batch with its tensors transformed.

        Args:
            function: Applied to each tensor, and to the labels if they are a tensor.
        """
        labels = function(self.labels) if isinstance(self.labels, Tensor) else self.labels
        return replace(self.with_tensors(list(map(function, self.tensors))), labels=labels)

    def with_tensors(self, tensors: Sequence[Any]) -> "Batch":
        """Return the batch with other tensors, and the same labels.

        Args:
            tensors: A replacement for each of `Batch.tensors`, in order.
        """
        waiting = iter(tensors)
        args, kwargs = pytree.tree_map_only(Tensor, lambda _: next(waiting), (self.args, dict(self.kwargs)))
        return Batch(args, kwargs, self.labels)

    @cached_property
    def padding(self) -> "Padding | None":
        """The mask that marks padding, or None. It is sought among the positional arguments and "mask" keywords."""
        for name, value in self.kwargs.items():
            if isinstance(value, Tensor) and NAMED_MASKS.get(name) == value.ndim:
                return Padding(value, 0)
            if isinstance(value, Tensor) and name in KEY_PADDING_MASKS and value.dtype == torch.bool:
                return Padding(value, 1)
        first = self.tensors[0]
        given = [*self.args, *(value for name, value in self.kwargs.items() if "mask" in name)]
        tensors = [value for value in given if isinstance(value, Tensor) and value is not first]
        candidates = [value for value in tensors if value.ndim == 2 and value.shape == first.shape[:2]]
        return next(filter(None, [*map(_binary_padding, candidates), *map(_additive_padding, candidates)]), None)

    @property
    def mask(self) -> Tensor | None:
        """True at the positions that are not padding, or None if the batch has no mask."""
        return None if self.padding is None else self.padding.tensor != self.padding.fill

    def mask_for(self, positions: Sequence[int]) -> Tensor | None:
        """Return the mask for an activation, or None if the batch has none that applies to it.

        Args:
            positions: The activation's shape without its channel axis.
        """
        mask = self.mask
        if mask is None:
            return None
        shape = tuple(positions)
        if shape == mask.shape:
            return mask
        if mask.ndim == 2 and shape == mask.shape[::-1]:
            return mask.T
        # Sound and pictures are downsampled on their way through a model. Tokens are not.
        is_smaller = len(shape) == mask.ndim and all(a <= b for a, b in zip(shape, mask.shape, strict=True))
        if is_smaller and shape[0] == len(mask) and self.tensors[0].is_floating_point():
            return interpolate(mask[:, None].float(), shape[1:])[:, 0] > 0
        return None


@dataclass(frozen=True, eq=False)
class Padding:
    """The argument that marks padding, and the value that it has at padded positions."""

    tensor: Tensor
    fill: float

    @property
    def real(self) -> int:
        """The value at the other positions."""
        return int(self.fill == 0)


def _binary_padding(mask: Tensor) -> Padding | None:
    """Recognise a mask of two values with padding on the right, where each first position is real."""
    padding = Padding(mask, int(mask.dtype == torch.bool and not mask[:, 0].any()))
    real = mask == padding.real
    is_binary = (real | (mask == padding.fill)).all()
    return padding if is_binary and real[:, 0].all() and (real[:, 1:] <= real[:, :-1]).all() else None


def _additive_padding(mask: Tensor) -> Padding | None:
    """Recognise a mask that is 0 at real positions, and −inf or a stand-in for it at padding."""
    if not mask.is_floating_point() or not mask.numel():
        return None
    fill = float(mask.detach().min()) or -math.inf
    # bfloat16 rounds the mildest fill to -9984.
    is_additive = fill <= 0.99 * ADDITIVE_FILL and ((mask == 0) | (mask == fill)).all()
    return Padding(mask, fill) if is_additive and (mask == 0).any(1).all() else None


# A lone tensor stands for the batch that has it as its only argument.
Inputs: TypeAlias = Tensor | Batch


def called(model: Callable[..., Any], inputs: Inputs) -> Any:
    batch = Batch.of(inputs)
    return model(*batch.args, **batch.kwargs)


def first_tensor(inputs: Inputs) -> Tensor:
    return Batch.of(inputs).tensors[0]


def as_batch(given: Any, what: str = "A batch") -> Batch:
    """Convert any of the `FORMS` to a Batch. What follows the labels in a tuple, such as indices, is left out."""
    if isinstance(given, Batch):
        return given
    inputs, labels = given, None
    if isinstance(given, tuple | list) and given:
        inputs = given[0]
        labels = given[1] if len(given) > 1 else None
    if isinstance(inputs, Mapping):
        keywords = {name: _tensors(value) for name, value in inputs.items()}
        batch = Batch((), keywords, keywords.pop("labels", _tensors(labels)))
    elif isinstance(inputs, tuple | list) and any(isinstance(each, Tensor | Mapping) for each in inputs):
        batch = Batch(tuple(map(_tensors, inputs)), labels=_tensors(labels))
    else:
        lone = torch.as_tensor(inputs) if isinstance(inputs, tuple | list) else _tensors(inputs)
        batch = Batch((lone,), labels=_tensors(labels))
    if not batch.tensors or not batch.tensors[0].ndim:
        raise PrunelabError(f"{what} is of the type {type(given).__name__}, with no tensor of samples. {FORMS}")
    return batch


def describe(batch: Batch) -> str:
    """Format a batch as the arguments of a call, with each tensor's dtype and shape."""

    def shown(value: Any) -> str:
        if isinstance(value, Tensor):
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        return repr(value) if isinstance(value, int | float) else type(value).__name__

    return ", ".join([*map(shown, batch.args), *(f"{name}={shown(value)}" for name, value in batch.kwargs.items())])


def _tensors(value: Any) -> Any:
    """Convert arrays to tensors, with float32 for doubles, and a tokeniser's mapping to a dict for torch.export."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.as_tensor(value).float() if value.dtype == float else torch.as_tensor(value)
    if isinstance(value, Mapping):
        return {name: _tensors(each) for name, each in value.items()}
    return value.detach() if isinstance(value, Tensor) else value
