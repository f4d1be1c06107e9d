"""Stores whose inputs are not one tensor of one shape, and batches of differing sizes as one batch."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from prunelab.data.batch import Batch, as_batch
from prunelab.data.dataset import Store, TensorStore, collated
from prunelab.data.preprocessing import Preprocessing

# `one_size` chooses the length at which the sequences that fit have this share of the tokens.
TOKENS_HELD = 0.75
# For unmasked inputs it chooses the size that all but this share of them reach.
TOO_SMALL = 0.25


class BatchStore(Store):
    """A store that gives a `Batch`, and says which rows can share one, since their sizes may differ."""

    @abstractmethod
    def parts(self, rows: Tensor, size: int) -> list[Tensor] | None:
        """Group the positions in `rows` into batches, of about `size` if there is a choice. None if any will do."""

    @abstractmethod
    def read_all(self, parts: Iterable[Tensor], preprocessing: Preprocessing) -> Iterator[Batch]:
        """Yield a batch for each tensor of rows."""

    @property
    @abstractmethod
    def has_labels(self) -> bool:
        """Whether the batches come with labels, of any kind."""

    def read(self, rows: Tensor, preprocessing: Preprocessing) -> Any:
        (batch,) = self.read_all([rows], preprocessing)
        return batch


@dataclass(frozen=True)
class ListStore(BatchStore):
    """Batches in memory. Rows count through them all."""

    batches: Sequence[Batch]

    @cached_property
    def _starts(self) -> Tensor:
        return torch.tensor([0, *map(len, self.batches)]).cumsum(0)

    def parts(self, rows: Tensor, size: int) -> list[Tensor] | None:
        return _by_number(torch.searchsorted(self._starts, rows, right=True)) if len(self.batches) > 1 else None

    def read_all(self, parts: Iterable[Tensor], preprocessing: Preprocessing) -> Iterator[Batch]:
        for rows in parts:
            number = int(torch.searchsorted(self._starts, rows[0], right=True)) - 1
            yield self.batches[number][rows - self._starts[number]]

    def shape(self) -> tuple[int, ...]:
        return tuple(self.batches[0].tensors[0].shape[1:])

    def digest(self) -> bytes:
        return digest_of(self.batches)

    @property
    def has_labels(self) -> bool:
        return self.batches[0].labels is not None


@dataclass(frozen=True)
class LoaderStore(BatchStore):
    """A DataLoader's own batches, made on demand by its workers."""

    loader: DataLoader[Any]
    numbers: Tensor  # for each row, the batch that it came in
    first: Batch
    digests: np.ndarray | None = field(default=None, compare=False, repr=False)  # of each of the Dataset's inputs

    def parts(self, rows: Tensor, size: int) -> list[Tensor]:
        return _by_number(self.numbers[rows])

    def read_all(self, parts: Iterable[Tensor], preprocessing: Preprocessing) -> Iterator[Batch]:
        return map(as_batch, collated(self.loader, parts))

    def shape(self) -> tuple[int, ...]:
        return tuple(self.first.tensors[0].shape[1:])

    def digest(self) -> bytes:
        # Shuffling and random transforms make the values and sizes useless for this.
        return repr([list(self.first.kwargs), [(each.ndim, each.dtype) for each in self.first.tensors]]).encode()

    @property
    def has_labels(self) -> bool:
        return self.first.labels is not None


def digest_of(batches: Iterable[Batch]) -> bytes:
    content = hashlib.sha256()
    for batch in batches:
        labels = [batch.labels] if isinstance(batch.labels, Tensor) else []
        for tensor in batch.tensors + labels:
            content.update(TensorStore(tensor.detach().ravel()).digest())
    return content.digest()


def _by_number(numbers: Tensor) -> list[Tensor]:
    """Group the positions that have the same number."""
    return list(numbers.argsort(stable=True).split(numbers.unique(return_counts=True)[1].tolist()))


# Batches of differing sizes, as one batch. A captured graph takes only one size.


def one_size(batches: Sequence[Batch], length: int | None = None) -> Batch:
    """Join batches into one without labels. Masked sequences are padded or cut to `length`, or to one that suits them.

    Anything else is cropped, since only the model could say how to pad it. The smallest inputs are then left out.
    """
    first = batches[0]
    shapes = [_usual_shape([batch.tensors[place] for batch in batches]) for place in range(len(first.tensors))]
    lengths = sequence_lengths(batches)
    if lengths is not None:
        rising = lengths.sort().values
        shorter = (rising.cumsum(0) < TOKENS_HELD * rising.sum()).sum()
        length = length or int(rising[shorter])
        for place, shape in enumerate(shapes):
            if all(each.mask is not None and each.tensors[place].shape[1:2] == each.mask.shape[1:] for each in batches):
                shape[1] = max(length, 2)
    resized = (_crop_or_pad(batch, shapes, pads=lengths is not None) for batch in batches)
    fitted = [tensors for tensors in resized if tensors]
    for place in _length_arguments(batches):
        for each in fitted:
            each[place] = each[place].clamp(max=shapes[0][1])
    columns = zip(first.tensors, zip(*fitted, strict=True), strict=True)
    tensors = [torch.cat(parts) if first.is_batched(tensor) else parts[0] for tensor, parts in columns]
    return Batch(first.args, first.kwargs).with_tensors(tensors)


def sequence_lengths(batches: Sequence[Batch]) -> Tensor | None:
    """Return each sample's length without its padding, or None unless all batches are masked sequences."""
    lengths = []
    for batch in batches:
        mask = batch.mask
        if mask is None or mask.ndim != 2:
            return None
        lengths.append(mask.sum(1).cpu())
    return torch.cat(lengths)


def _usual_shape(tensors: list[Tensor]) -> list[int]:
    """Return, for each axis, the size that most of the tensors reach."""
    by_axis = zip(*(tensor.shape for tensor in tensors), strict=True)
    return [sorted(sizes)[int(TOO_SMALL * len(sizes))] for sizes in by_axis]


def _length_arguments(batches: Sequence[Batch]) -> list[int]:
    """Return the indices of the tensors that look like sequence lengths: an integer for each sample, within range."""

    def fits(tensor: Tensor, first: Tensor) -> bool:
        is_count = tensor.shape == first.shape[:1] and not tensor.is_floating_point() and tensor.dtype != torch.bool
        return is_count and first.ndim > 1 and bool(tensor.min() > 0 and tensor.max() <= first.shape[1])

    places = range(len(batches[0].tensors))
    return [place for place in places if all(fits(each.tensors[place], each.tensors[0]) for each in batches)]


def _crop_or_pad(batch: Batch, shapes: list[list[int]], pads: bool) -> list[Tensor] | None:
    """Crop or pad a batch's tensors to `shapes`. Return None if one is too small and may not be padded."""
    tensors = []
    for tensor, shape in zip(batch.tensors, shapes, strict=True):
        fill = batch.padding.fill if batch.padding and tensor is batch.padding.tensor else 0
        first_axis = 1 if batch.is_batched(tensor) else 0
        for axis in range(first_axis, tensor.ndim):
            spare = tensor.shape[axis] - shape[axis]
            if spare < 0 and not pads:
                return None
            if spare < 0:
                missing = [-spare if each == axis else size for each, size in enumerate(tensor.shape)]
                tensor = torch.cat([tensor, tensor.new_full(missing, fill)], axis)
            else:
                tensor = tensor.narrow(axis, _crop_start(batch, spare), shape[axis])
        tensors.append(tensor)
    return tensors


def _crop_start(batch: Batch, spare: int) -> int:
    """Return where a crop starts: it is central, or at the end that has no padding."""
    if batch.mask is None:
        return spare // 2
    return 0 if batch.mask.flatten(1)[:, 0].all() else spare
