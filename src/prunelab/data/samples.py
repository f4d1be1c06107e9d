"""Labelled samples: a store of inputs, and the rows of it that belong to one split."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from prunelab.data.preprocessing import ArrayPreprocessing, Preprocessing

GLIMPSED = 64


class Store(Protocol):
    def read(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        """Inputs before scaling, batched. Only stores that decode files need the preprocessing."""

    def shape(self) -> tuple[int, ...]:
        """The shape of one input as stored."""

    def digest(self) -> bytes:
        """Changes when the inputs do."""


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
    """A torch Dataset, read on demand so that its own transforms run each time."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def read(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        return torch.as_tensor(self.collate([self.dataset[row] for row in rows.tolist()])[0])

    def shape(self) -> tuple[int, ...]:
        return tuple(self.collate([self.dataset[0]])[0].shape[1:])

    def digest(self) -> bytes:
        # Random transforms make the values useless for this; the labels identify the set.
        return repr(self.shape()).encode()


@dataclass(frozen=True)
class Samples:
    store: Store
    rows: Tensor
    labels: Tensor

    @classmethod
    def of(cls, store: Store, labels: Tensor) -> "Samples":
        return cls(store, torch.arange(len(labels)), labels)

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, positions: Tensor | np.ndarray) -> "Samples":
        return replace(self, rows=self.rows[positions], labels=self.labels[positions])

    def limited(self, count: int | None, seed: int) -> "Samples":
        """A seeded sample of at most `count`."""
        if count is None or count >= len(self):
            return self
        return self.subset(np.sort(np.random.RandomState(seed).permutation(len(self))[:count]))

    def balanced(self, count: int, seed: int) -> "Samples":
        """A seeded sample of at most `count` that takes from each class in turn."""
        order = np.random.RandomState(seed).permutation(len(self))
        labels = self.labels.numpy()[order]
        turn = np.empty(len(self), np.int64)
        for label in np.unique(labels):
            turn[labels == label] = np.arange((labels == label).sum())
        return self.subset(order[np.argsort(turn, kind="stable")[:count]])

    def glimpse(self) -> str:
        """Tells apart Datasets with the same labels, as a fingerprint does not. It may draw random numbers."""
        if not isinstance(self.store, DatasetStore):
            return ""
        inputs = self.store.read(self.limited(GLIMPSED, seed=0).rows, ArrayPreprocessing())
        return TensorStore(inputs).digest().hex()

    def fingerprint(self) -> str:
        content = self.store.digest() + self.rows.numpy().tobytes() + self.labels.numpy().tobytes()
        return hashlib.sha256(content).hexdigest()[:24]
