"""Labelled samples: a store of inputs, and the rows of it that belong to one split."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from prunelab.data.batch_forms import as_batch
from prunelab.data.preprocessing import ArrayPreprocessing, Preprocessing

GLIMPSED = 64  # the number of inputs that `sample_digest` reads


class Store(Protocol):
    def read(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        """Return these rows' inputs, unscaled. Only stores that decode files need the preprocessing."""

    def shape(self) -> tuple[int, ...]:
        """Return the shape of one input as stored. For a batch, that is of its first tensor."""

    def digest(self) -> bytes:
        """Return bytes that change when the inputs do."""


@dataclass(frozen=True)
class TensorStore:
    inputs: Tensor

    def read(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        return self.inputs[rows.to(self.inputs.device)]

    def shape(self) -> tuple[int, ...]:
        return tuple(self.inputs.shape[1:])

    def digest(self) -> bytes:
        return hashlib.sha256(self.inputs.cpu().contiguous().view(torch.uint8).numpy().data).digest()


@dataclass(frozen=True)
class DatasetStore:
    """A loader's Dataset, read on demand so that its own transforms run each time. A sample is one tensor."""

    loader: DataLoader[Any]
    # By either of these, copies are found: the digest of each of the Dataset's inputs, or the file that it comes from.
    digests: np.ndarray | None = field(default=None, compare=False, repr=False)
    files: Sequence[str] | None = field(default=None, compare=False, repr=False)

    def read(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        return as_batch(self.loader.collate_fn([self.loader.dataset[row] for row in rows.tolist()])).tensors[0]

    def read_all(self, parts: Iterable[Tensor], preprocessing: Preprocessing) -> Iterator[Tensor]:
        return (as_batch(each).tensors[0] for each in collated(self.loader, parts))

    def shape(self) -> tuple[int, ...]:
        return tuple(self.read(torch.zeros(1, dtype=torch.long), ArrayPreprocessing()).shape[1:])

    def digest(self) -> bytes:
        # Random transforms make the values useless for this; the labels identify the set.
        return repr(self.shape()).encode()


def collated(loader: DataLoader[Any], parts: Iterable[Tensor]) -> Iterator[Any]:
    """Yield the loader's batch for each tensor of rows, by its own workers and its own collate function."""
    if not loader.num_workers:
        return (loader.collate_fn([loader.dataset[row] for row in rows.tolist()]) for rows in parts)
    names = "num_workers", "collate_fn", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor"
    settings = {name: getattr(loader, name) for name in names}
    return iter(DataLoader(loader.dataset, batch_sampler=[rows.tolist() for rows in parts], **settings))


@dataclass(frozen=True)
class Samples:
    """Some rows of a store, with the class index of each."""

    store: Store
    rows: Tensor
    labels: Tensor
    ungrouped: np.ndarray | None = None  # if labels were grouped, the original label of each of the store's rows

    @classmethod
    def of(cls, store: Store, labels: Tensor) -> "Samples":
        return cls(store, torch.arange(len(labels)), labels)

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, positions: Tensor | np.ndarray) -> "Samples":
        return replace(self, rows=self.rows[positions], labels=self.labels[positions])

    def limited(self, count: int | None, seed: int) -> "Samples":
        """Return a seeded sample of at most `count`."""
        if count is None or count >= len(self):
            return self
        return self.subset(np.sort(np.random.RandomState(seed).permutation(len(self))[:count]))

    def balanced(self, count: int, seed: int) -> "Samples":
        """Return a seeded sample of at most `count` that takes from each class in turn."""
        order = np.random.RandomState(seed).permutation(len(self))
        labels = self.labels.numpy()[order]
        turn = np.empty(len(self), np.int64)
        for label in np.unique(labels):
            turn[labels == label] = np.arange((labels == label).sum())
        return self.subset(order[np.argsort(turn, kind="stable")[:count]])

    def sample_digest(self) -> str:
        """Hash a few of a Dataset's inputs, which `fingerprint` does not read. This may draw random numbers."""
        if not isinstance(self.store, DatasetStore):
            return ""
        inputs = self.store.read(self.limited(GLIMPSED, seed=0).rows, ArrayPreprocessing())
        return TensorStore(inputs).digest().hex()

    def fingerprint(self) -> str:
        content = self.store.digest() + self.rows.numpy().tobytes() + self.labels.numpy().tobytes()
        return hashlib.sha256(content).hexdigest()[:24]
