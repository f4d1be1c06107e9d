"""Batches that are ready for a model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from prunelab.data.augmentation import Augmentation, augment
from prunelab.data.preprocessing import Preprocessing
from prunelab.data.samples import Samples, TensorStore

MOST_DEVICE_BYTES = 2**30
# A batch without gradients holds about this many input values, which keeps activations near the cache.
VALUES_PER_BATCH = 2**17


@dataclass(frozen=True)
class Feed:
    samples: Samples
    preprocessing: Preprocessing
    device: torch.device

    def __len__(self) -> int:
        return len(self.samples)

    def resident(self) -> "Feed":
        """The same feed with its inputs on the device, as they are stored, if they are small."""
        store = self.samples.store
        if not isinstance(store, TensorStore) or store.inputs.nbytes > MOST_DEVICE_BYTES:
            return self
        return self.over(replace(self.samples, store=TensorStore(store.inputs.to(self.device))))

    def over(self, samples: Samples) -> "Feed":
        return replace(self, samples=samples)

    def take(self, positions: Tensor, augmentation: Augmentation = "none") -> tuple[Tensor, Tensor]:
        stored = self.samples.store.read(self.samples.rows[positions], self.preprocessing).to(self.device)
        labels = self.samples.labels[positions].to(self.device)
        return self.preprocessing(augment(stored, augmentation)), labels

    def example(self, count: int = 2) -> Tensor:
        return self.take(torch.arange(count) % len(self))[0]

    def inference_batch(self) -> int:
        scale = 1 if self.device.type == "cpu" else 16
        shape = self.preprocessing.shape or self.samples.store.shape()
        # Rows of features do not grow into large activations as images do.
        values = math.prod(shape) if len(shape) > 1 else shape[0] // 8 + 1
        return min(max(VALUES_PER_BATCH // values, 4), 1024) * scale

    def batches(self, size: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        for positions in torch.arange(len(self)).split(size or self.inference_batch()):
            yield self.take(positions)

    def shuffled(self, size: int, augmentation: Augmentation) -> "Shuffled":
        return Shuffled(self, self.steps_per_epoch(size), augmentation)

    def steps_per_epoch(self, size: int) -> int:
        return math.ceil(len(self) / size)

    def moments(self, most: int = 10_000) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and deviation along the first axis of an input. A constant gets deviation 1."""
        count = 0
        total = squares = torch.zeros((), dtype=torch.float64)
        for inputs, _ in self.over(self.samples.limited(most, seed=0)).batches():
            values = inputs.cpu().double().transpose(0, 1).flatten(1)
            count += values.shape[1]
            total, squares = total + values.sum(1), squares + values.square().sum(1)
        mean = total / count
        std = (squares / count - mean.square()).clamp(min=0).sqrt()
        return tuple(mean.tolist()), tuple(std.where(std > 1e-6 * mean.abs(), 1.0).tolist())


class Shuffled(Iterator[tuple[Tensor, Tensor]]):
    """Epoch after epoch. An epoch's batches differ in size by at most one, so none is a lone sample."""

    def __init__(self, feed: Feed, per_epoch: int, augmentation: Augmentation) -> None:
        self._feed, self._per_epoch, self._augmentation = feed, per_epoch, augmentation
        # What is left of this epoch.
        self._positions, self._batches = torch.arange(0), 0

    def __next__(self) -> tuple[Tensor, Tensor]:
        if not self._batches:
            self._positions, self._batches = torch.randperm(len(self._feed)), self._per_epoch
        size = math.ceil(len(self._positions) / self._batches)
        positions, self._positions, self._batches = self._positions[:size], self._positions[size:], self._batches - 1
        return self._feed.take(positions, self._augmentation)

    def state_dict(self) -> dict[str, Any]:
        return {"positions": self._positions.clone(), "batches": self._batches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._positions, self._batches = state["positions"].cpu(), state["batches"]
