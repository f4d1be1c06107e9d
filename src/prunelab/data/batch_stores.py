"""Stores whose inputs are not one tensor of one shape. They give a `Batch`."""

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

from prunelab.data.batch import Batch
from prunelab.data.batch_forms import as_batch
from prunelab.data.preprocessing import Preprocessing
from prunelab.data.samples import Store, TensorStore, collated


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
        for tensor in [*batch.tensors, *[batch.labels] * isinstance(batch.labels, Tensor)]:
            content.update(TensorStore(tensor.detach().ravel()).digest())
    return content.digest()


def _by_number(numbers: Tensor) -> list[Tensor]:
    """Group the positions that have the same number."""
    return list(numbers.argsort(stable=True).split(numbers.unique(return_counts=True)[1].tolist()))
