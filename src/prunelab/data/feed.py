"""Batches that are ready for a model, with random crops and flips for training."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from prunelab.data.batch import Batch
from prunelab.data.batch_stores import BatchStore, ListStore, LoaderStore, digest_of, one_size, sequence_lengths
from prunelab.data.boxes import resized_labels
from prunelab.data.dataset import GLIMPSED, DatasetStore, Samples, TensorStore
from prunelab.data.image_files import FolderStore
from prunelab.data.preprocessing import Preprocessing
from prunelab.data.signature import Signature
from prunelab.data.tables.scaling import PacketPreprocessing, kept_features
from prunelab.support import distributed
from prunelab.support.errors import PrunelabError

Augmentation: TypeAlias = Literal["none", "crop", "flip", "crop,flip"]


def augment(images: Tensor, augmentation: Augmentation, within: tuple[int, slice] | None = None) -> Tensor:
    """Augment a batch. For one rank's slice, `within` is (whole size, slice), so that each image gets the same draw."""
    if augmentation == "none":
        return images
    if images.ndim != 4:
        raise PrunelabError(f"Augmentation {augmentation!r} needs images. Use `--augment none` for this data.")
    count, _, height, width = images.shape
    whole, own = within or (count, slice(count))
    if "crop" in augmentation:
        margin = max(1, min(height, width) // 8)
        # (count, channels, top, left, height, width), as a view
        windows = pad(images, (margin,) * 4).unfold(2, height, 1).unfold(3, width, 1)
        top, left = torch.randint(2 * margin + 1, (2, whole), device=images.device)[:, own]
        images = windows[torch.arange(count, device=images.device), :, top, left]
    if "flip" in augmentation:
        mirrored = torch.rand(whole, 1, 1, 1, device=images.device)[own] < 0.5
        images = torch.where(mirrored, images.flip(3), images)
    return images


MOST_DEVICE_BYTES = 2**30
# A batch without gradients holds about this many input values, which keeps activations near the cache.
VALUES_PER_BATCH = 2**17
# One token's activations take about as much memory as those of this many values of an image.
VALUES_PER_TOKEN = 128


@dataclass(frozen=True)
class Feed:
    """A loader of preprocessed batches on a device. Inputs are a `Batch` from a `BatchStore`, and else a tensor."""

    samples: Samples
    preprocessing: Preprocessing
    device: torch.device
    # The call at which the model's cost is measured, if its manifest stores one.
    signature: Signature | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def on_device(self) -> "Feed":
        """Return the feed with its stored inputs moved to the device, if they are small enough."""
        store = self.samples.store
        if not isinstance(store, TensorStore) or store.inputs.nbytes > MOST_DEVICE_BYTES:
            return self
        return self.over(replace(self.samples, store=TensorStore(store.inputs.to(self.device))))

    def cached(self) -> "Feed":
        """Return the feed with a cache of decoded image files, as far as they fit in memory, for many passes."""
        store, preprocessing = self.samples.store, self.preprocessing
        if not (isinstance(store, FolderStore) and preprocessing.kind == "array" and preprocessing.shape):
            return self
        return self.over(replace(self.samples, store=store.cached(preprocessing)))

    def holds_pixels(self) -> bool:
        """Return whether the stored inputs are image files, 8-bit values, or values within 0..1."""
        if isinstance(self.samples.store, FolderStore):
            return True
        stored = self.samples.store.read(self.samples.rows[:GLIMPSED], self.preprocessing)
        return stored.dtype == torch.uint8 or bool(0 <= stored.min() <= stored.max() <= 1)

    def at_shape(self, shape: tuple[int, ...]) -> "Feed":
        """Return a feed of the same images at another size."""
        preprocessing = self.preprocessing.model_copy(update={"shape": shape, "resize": True})
        return replace(self, preprocessing=preprocessing, signature=self.signature and self.signature.with_shape(shape))

    def over(self, samples: Samples) -> "Feed":
        return replace(self, samples=samples)

    def take(self, positions: Tensor, augmentation: Augmentation = "none") -> tuple[Any, Tensor]:
        """Return the inputs and class indices at `positions`. For a `BatchStore`, those must lie in one of `parts`."""
        stored = self.samples.store.read(self.samples.rows[positions], self.preprocessing)
        return self._prepared(stored, positions, None, augmentation)

    def stream(self, parts: Sequence[Tensor], augmentation: Augmentation = "none") -> Iterator[tuple[Any, Tensor]]:
        """Yield what `take` gives for each part, with image files and a DataLoader's batches read ahead."""
        return self._read(parts, augmentation, [None] * len(parts))

    def rank_stream(self, parts: Sequence[Tensor], augmentation: Augmentation) -> Iterator[tuple[Any, Tensor]]:
        """Yield this rank's slice of each batch of `stream`."""
        slices = [(len(positions), distributed.slice_of(len(positions))) for positions in parts]
        return self._read([each[own] for each, (_, own) in zip(parts, slices, strict=True)], augmentation, slices)

    def _read(
        self, parts: Sequence[Tensor], augmentation: Augmentation, slices: Sequence[tuple[int, slice] | None]
    ) -> Iterator[tuple[Any, Tensor]]:
        store, rows = self.samples.store, (self.samples.rows[positions] for positions in parts)
        batches: Iterator[Any] = (store.read(each, self.preprocessing) for each in rows)
        if isinstance(store, BatchStore | DatasetStore | FolderStore):
            batches = store.read_all(list(rows), self.preprocessing)
        return (self._prepared(*each, augmentation) for each in zip(batches, parts, slices, strict=True))

    def _prepared(
        self, stored: Any, positions: Tensor, within: tuple[int, slice] | None, augmentation: Augmentation
    ) -> tuple[Any, Tensor]:
        stored, labels = stored.to(self.device), self.samples.labels[positions].to(self.device)
        if not isinstance(stored, Batch):
            return self.preprocessing(augment(stored, augmentation, within)), labels
        first, *others = stored.tensors
        prepared = self.preprocessing(augment(first, augmentation, within))
        stored = replace(stored, labels=resized_labels(stored.labels, first.shape, prepared.shape))
        return stored.with_tensors([prepared, *others]), labels

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input's first tensor, at the size at which the model's cost is measured."""
        return self.signature.shape if self.signature else self.preprocessing.shape or self.samples.store.shape()

    def example(self, count: int = 2) -> Any:
        """Return inputs at that size: the first ones, or made-up ones if the data has other sizes or padding."""
        first = torch.arange(count) % len(self)
        if self.signature is None:
            return self.take(first)[0]
        if not isinstance(self.samples.store, BatchStore):
            inputs, _ = self.take(first)
            if inputs.shape[1:] == self.shape:
                return inputs
        return self.signature.random_inputs(count).to(self.device)

    def inference_batch(self) -> int:
        """Return the batch size for passes without gradients."""
        scale, shape = 1 if self.device.type == "cpu" else 16, self.shape
        # Rows of features do not grow into large activations as images do.
        values = math.prod(shape) if len(shape) != 1 else shape[0] // 8 + 1
        if self.preprocessing.kind == "text" or (self.signature and self.signature.random_inputs(1).mask is not None):
            values = max(values, VALUES_PER_TOKEN * shape[0] // 2) if 0 < len(shape) < 3 else values
        return min(max(VALUES_PER_BATCH // values, 4), 1024) * scale

    def own_parts(self, size: int) -> list[Tensor] | None:
        """Return the positions of each batch if the store decides which go together, or else None."""
        store = self.samples.store
        return store.parts(self.samples.rows, size) if isinstance(store, BatchStore) else None

    def parts(self, size: int | None = None) -> list[Tensor]:
        """Return the positions of each of `batches`."""
        size = size or self.inference_batch()
        own = self.own_parts(size)
        return list(torch.arange(len(self)).split(size)) if own is None else own

    def batches(self, size: int | None = None) -> Iterator[tuple[Any, Tensor]]:
        return self.stream(self.parts(size))

    def shuffled(self, size: int, augmentation: Augmentation) -> "Shuffled":
        return Shuffled(self, size, augmentation)

    def steps_per_epoch(self, size: int) -> int:
        own = self.training_parts(size)
        return math.ceil(len(self) / size) if own is None else len(own)

    def training_parts(self, size: int) -> list[Tensor] | None:
        """Return `own_parts` without the batches that a split left with one sample, since BatchNorm needs two."""
        own = self.own_parts(size)
        return own and ([part for part in own if len(part) > 1] or own)

    def lengths(self) -> Tensor | None:
        """Return each input's length without its padding, or None if the inputs are not masked sequences."""
        return sequence_lengths([Batch.of(inputs) for inputs, _ in self.batches()])

    def at_one_size(self, length: int | None = None) -> "Feed":
        """Return an unlabelled feed whose inputs all have one size, or this feed if its store is of plain tensors."""
        store = self.samples.store
        if not isinstance(store, BatchStore):
            return self
        stored = store.read_all([self.samples.rows[positions] for positions in self.parts()], self.preprocessing)
        batch = one_size(list(stored), length)
        return self.over(Samples.of(ListStore([batch]), torch.zeros(len(batch), dtype=torch.long)))

    def sample_digest(self) -> str:
        """Return a digest of a few inputs, as `Samples.sample_digest` does, and also for a `LoaderStore`."""
        if not isinstance(self.samples.store, LoaderStore):
            return self.samples.sample_digest()
        few = self.over(self.samples.limited(GLIMPSED, seed=0))
        return digest_of(Batch.of(inputs) for inputs, _ in few.batches()).hex()

    def moments(self, most: int = 10_000) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return each channel's mean and standard deviation. A constant channel gets a deviation of 1."""
        count = 0
        total = squares = torch.zeros((), dtype=torch.float64)
        for inputs, _ in self.over(self.samples.limited(most, seed=0)).batches():
            values = inputs.cpu().double().transpose(0, 1).flatten(1)
            count += values.shape[1]
            total, squares = total + values.sum(1), squares + values.square().sum(1)
        mean = total / count
        std = (squares / count - mean.square()).clamp(min=0).sqrt()
        return tuple(mean.tolist()), tuple(std.where(std > 1e-6 * mean.abs(), 1.0).tolist())


class Shuffled(Iterator[tuple[Any, Tensor]]):
    """An endless, resumable iterator of shuffled training batches. Each of several ranks gets its slice of a batch.

    Batches differ in size by at most one, so none is a lone sample. A store's own batches are shuffled whole.
    """

    def __init__(self, feed: Feed, size: int, augmentation: Augmentation) -> None:
        self._feed = feed
        self._per_epoch = feed.steps_per_epoch(size)
        self._augmentation = augmentation
        self._own = feed.training_parts(size)
        # What is left of this epoch: the positions, or the numbers of the store's own batches.
        self._positions, self._batches = torch.arange(0), 0
        self._stream: Iterator[tuple[Any, Tensor]] | None = None

    def __next__(self) -> tuple[Any, Tensor]:
        if not self._batches:
            self._positions = torch.randperm(len(self._own or self._feed))
            self._batches, self._stream = self._per_epoch, None
        if self._stream is None:
            own, left = self._own, self._positions
            parts = [own[number] for number in left.tolist()] if own else left.tensor_split(self._batches)
            self._stream = self._feed.rank_stream(parts, self._augmentation)
        self._positions = self._positions[math.ceil(len(self._positions) / self._batches) :]
        self._batches -= 1
        return next(self._stream)

    def state_dict(self) -> dict[str, Any]:
        return {"positions": self._positions.clone(), "batches": self._batches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._positions = state["positions"].cpu()
        self._batches = state["batches"]
        self._stream = None


def raw_features(feed: Feed, places: np.ndarray | tuple[int, ...]) -> np.ndarray:
    """Return the unscaled features at these indices among an export's inputs, as (rows, places)."""
    store, chosen = feed.samples.store, torch.tensor(places)
    parts = (store.read(rows, feed.preprocessing).flatten(1)[:, chosen] for rows in feed.samples.rows.split(4096))
    return torch.cat([part.float().cpu() for part in parts]).numpy()


def feature_places(feed: Feed) -> np.ndarray:
    """Return the indices of the model's inputs among the export's."""
    if isinstance(feed.preprocessing, PacketPreprocessing):
        return kept_features(feed.preprocessing.drop)
    return np.arange(feed.example()[0].numel())
