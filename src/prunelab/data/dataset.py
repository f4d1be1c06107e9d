"""A data set as it was published, and the three splits that are made of it."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from prunelab.data.samples import Samples
from prunelab.data.tables.options import TableOptions, folded
from prunelab.errors import PrunelabError, listing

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
    kind: Literal["images", "arrays", "tensors", "packets", "table", "text"]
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
            if (part := getattr(self, name)) is not None and part.store is samples.store is not self.main.store:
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
