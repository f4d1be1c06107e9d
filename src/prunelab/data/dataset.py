"""Samples, the data set that they make up as it was published, and its three splits."""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from prunelab.data.batch import as_batch
from prunelab.data.preprocessing import ArrayPreprocessing, Preprocessing
from prunelab.data.tables.options import TableOptions, folded
from prunelab.support.errors import PrunelabError, listing

# The kinds of rows of features. Each is also the `kind` of a stored preprocessing.
RowKind: TypeAlias = Literal["packets", "table"]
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

    @property
    def has_targets(self) -> bool:
        """Whether the store has labels of its own, such as masks or boxes."""
        return bool(getattr(self.store, "has_labels", False))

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


Classes: TypeAlias = tuple[str, ...] | None


def class_key(name: str) -> str:
    """Normalise a class name, so that case, width, outer spaces and the encoding of accents make no difference."""
    return unicodedata.normalize("NFC", folded(name)).casefold()


@dataclass(frozen=True)
class Reading:
    """The file that a table's rows came from, and the options that it was read with."""

    path: Path
    digest: str
    options: TableOptions
    # Set if undersampling ends after the split: (most training rows of a class, test rows of each at the natural mix).
    undersampling: tuple[int, np.ndarray] | None = None
    # The options before the reading filled any in.
    asked: TableOptions = field(default_factory=TableOptions)


@dataclass(frozen=True)
class Data:
    """A data set, as `load_data` returns it.

    Attributes:
        source: Its path or name, for messages.
        kind: What it holds. `"tensors"` is data that came from Python, which is used as given.
        main: The training part, or all of a set that has no parts.
        val: Its own validation part, if it has one.
        test: Its own test part, if it has one.
        classes: The class names in the order of their indices, if the files give names.
        reading: For tables and captures, the file and the options that it was read with.
        labelled: Whether the labels of `main` are class indices. If not, they are all zero.
        no_classes: Why they are not, for messages.
        unlabelled_parts: Those of `"val"` and `"test"` whose labels are not class indices.

    Examples:
        >>> import prunelab
        >>> data = prunelab.load_data("digits")
        >>> data.kind, len(data.main), data.class_count
        ('images', 1437, 10)
    """

    source: str
    kind: Literal["images", "arrays", "tensors", "text"] | RowKind
    main: Samples
    val: Samples | None = None
    test: Samples | None = None
    classes: tuple[str, ...] | None = None
    reading: Reading | None = None
    labelled: bool = True
    no_classes: str = "The data has inputs and no labels."
    unlabelled_parts: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if any(len(part) == 0 for part in self.parts()):
            raise PrunelabError(f"{self.source} has a split with no samples.")

    def parts(self) -> list[Samples]:
        """Return those of `main`, `val` and `test` that exist."""
        return [part for part in (self.main, self.val, self.test) if part is not None]

    def has_classes(self, samples: Samples) -> bool:
        """Return whether the labels of some samples are class indices.

        Args:
            samples: One of the parts, or a subset of one.
        """
        for name in ("test", "val"):
            part = getattr(self, name)
            if part is not None and part.store is samples.store is not self.main.store:
                return name not in self.unlabelled_parts
        return self.labelled

    def spelling(self) -> TableOptions:
        """Return the options for reading another file that was saved alike: encoding, header and decimal mark."""
        return self.reading.options.spelling() if self.reading else TableOptions()

    @property
    def class_count(self) -> int:
        """The number of classes."""
        if self.classes is not None:
            return len(self.classes)
        return max(int(part.labels.max()) for part in self.parts()) + 1

    def labelled_as(self, classes: tuple[str, ...] | None) -> "Data":
        """Return the data with its labels numbered as a model's. Only tables and captures may have further classes.

        Args:
            classes: The model's class names, after which any further ones are numbered. None changes nothing.
        """
        if classes is None or self.classes is None or classes == self.classes:
            return self
        index = {class_key(name): i for i, name in enumerate(classes)}
        exact = {name: i for i, name in enumerate(classes)}
        numbers = torch.tensor([exact.get(n, index.get(class_key(n), -1)) for n in self.classes])
        present = torch.cat([part.labels for part in self.parts()]).unique().tolist()
        unknown = [self.classes[label] for label in present if numbers[label] < 0]
        if self.reading:
            numbers[[self.classes.index(name) for name in unknown]] = len(classes) + torch.arange(len(unknown))
            classes = (*classes, *unknown)
        elif unknown:
            raise PrunelabError(
                f"{self.source} has classes that the model does not know: {listing(unknown)}. "
                f"Its {len(classes)} classes are {listing(classes, 10)}. Use data with those classes."
            )
        main = replace(self.main, labels=numbers[self.main.labels])
        val, test = (part and replace(part, labels=numbers[part.labels]) for part in (self.val, self.test))
        reading = self.reading
        if reading and reading.undersampling:
            sizes = np.zeros(len(classes), np.int64)
            sizes[numbers.numpy()[: len(reading.undersampling[1])]] = reading.undersampling[1]
            reading = replace(reading, undersampling=(reading.undersampling[0], sizes))
        return replace(self, main=main, val=val, test=test, classes=classes, reading=reading)


@dataclass(frozen=True)
class Splits:
    train: Samples
    val: Samples
    test: Samples


DataLike: TypeAlias = Data | str | PathLike[str] | Dataset[Any] | DataLoader[Any] | Iterable[Any]
