"""A data set as it was published, and the three splits that are made of it."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from prunelab.data.samples import Samples
from prunelab.data.tables.options import TableOptions
from prunelab.errors import PrunelabError, listing

Classes: TypeAlias = tuple[str, ...] | None


def class_key(name: str) -> str:
    """Names are the same class if they differ only in case, outer spaces or the way that an accent is encoded."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


@dataclass(frozen=True)
class Reading:
    """Where rows came from and how they were read.

    `undersampling` is set if that is still to be finished after the split: the most training rows of a class,
    and each class's test rows at the natural mix.
    """

    path: Path
    digest: str
    options: TableOptions
    undersampling: tuple[int, np.ndarray] | None = None


@dataclass(frozen=True)
class Data:
    """What `load_data` returns. `main` is the training part, or all of a set that has no parts.

    `classes` names the labels in order, where the files do. `kind` is "tensors" for data that came
    from Python, which is used as given. Unless `labelled`, the labels of `main` are only zeros, and
    `no_classes` says why. The same goes for those of "val" and "test" that are among `unlabelled_parts`.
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
        for part in self.parts():
            if len(part) == 0:
                raise PrunelabError(f"{self.source} has a split with no samples.")

    def parts(self) -> list[Samples]:
        return [part for part in (self.main, self.val, self.test) if part is not None]

    def has_classes(self, samples: Samples) -> bool:
        """Whether the labels of these samples, which are of one of the parts, are class numbers."""
        for name in ("test", "val"):
            if (part := getattr(self, name)) is not None and part.store is samples.store is not self.main.store:
                return name not in self.unlabelled_parts
        return self.labelled

    def spelling(self) -> TableOptions:
        return self.reading.options.spelling() if self.reading else TableOptions()

    @property
    def class_count(self) -> int:
        if self.classes is not None:
            return len(self.classes)
        return max(int(part.labels.max()) for part in self.parts()) + 1

    def labelled_as(self, classes: tuple[str, ...] | None) -> "Data":
        """The same data, numbered by a model's class names instead of its own.

        In traffic, new labels turn up all the time. They are numbered after the model's.
        """
        if classes is None or self.classes is None or classes == self.classes:
            return self
        index = {class_key(name): i for i, name in enumerate(classes)}
        exact = {name: i for i, name in enumerate(classes)}
        numbers = torch.tensor([exact.get(n, index.get(class_key(n), -1)) for n in self.classes])
        present = torch.cat([part.labels for part in self.parts()]).unique().tolist()
        strangers = [self.classes[label] for label in present if numbers[label] < 0]
        if self.reading:
            numbers[[self.classes.index(name) for name in strangers]] = len(classes) + torch.arange(len(strangers))
            classes = (*classes, *strangers)
        elif strangers:
            raise PrunelabError(
                f"{self.source} has classes that the model does not know: {listing(strangers)}. "
                f"Its {len(classes)} classes are {listing(classes, 10)}. Use data with those classes."
            )

        def renumber(part: Samples) -> Samples:
            return replace(part, labels=numbers[part.labels])

        val, test = (part and renumber(part) for part in (self.val, self.test))
        reading = self.reading
        if reading and reading.undersampling:
            sizes = np.zeros(len(classes), np.int64)
            sizes[numbers.numpy()[: len(reading.undersampling[1])]] = reading.undersampling[1]
            reading = replace(reading, undersampling=(reading.undersampling[0], sizes))
        return replace(self, main=renumber(self.main), val=val, test=test, classes=classes, reading=reading)


@dataclass(frozen=True)
class Splits:
    train: Samples
    val: Samples
    test: Samples


DataLike: TypeAlias = Data | str | PathLike[str] | Dataset[Any] | DataLoader[Any] | Iterable[Any]
