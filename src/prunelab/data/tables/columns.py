"""A general table in memory, and the preprocessing that is fitted to it."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from prunelab.console import warn
from prunelab.data.preprocessing import Preprocessing
from prunelab.data.tables.chunks import numbered
from prunelab.data.tables.scaling import Column, TablePreprocessing
from prunelab.errors import PrunelabError, listing

MOST_CATEGORIES = 256


@dataclass(frozen=True)
class ColumnStore:
    """By column key, in sorted order: float32 numbers, or an object array of categories."""

    source: str
    columns: dict[str, np.ndarray]

    def read(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        assert isinstance(preprocessing, TablePreprocessing)
        chosen = rows.numpy()
        features = np.zeros((len(chosen), *preprocessing.shape), np.float32)
        start = 0
        for column in preprocessing.columns:
            values = self._values(column)[chosen]
            if column.categories is None:
                features[:, start] = values
            else:
                # A category that training did not see has no feature, and so gives all zeros.
                places = np.array([column.place(value) for value in values])
                features[places >= 0, start + places[places >= 0]] = 1
            start += column.width
        return torch.from_numpy(features)

    def unseen(self, preprocessing: TablePreprocessing) -> Counter[str]:
        """By column, how many cells hold a category that has no feature."""
        kinds = [column for column in preprocessing.columns if column.categories is not None]
        return +Counter({c.name: sum(c.place(value) < 0 for value in self._values(c)) for c in kinds})

    def _values(self, column: Column) -> np.ndarray:
        if column.name not in self.columns:
            raise PrunelabError(f"{self.source} has no column {column.name}, which the model reads.")
        values = self.columns[column.name]
        if (values.dtype == object) != (column.categories is not None):
            held, read = ("text", "numbers") if values.dtype == object else ("numbers", "categories")
            raise PrunelabError(f"In {self.source}, {column.name} holds {held}, and the model reads it as {read}.")
        return values

    def shape(self) -> tuple[int, ...]:
        return (len(self.columns),)

    def digest(self) -> bytes:
        return self._digest

    @cached_property
    def _digest(self) -> bytes:
        content = hashlib.sha256()
        for values in self.columns.values():
            content.update("\0".join(values).encode() if values.dtype == object else values.tobytes())
        return content.digest()

    def select(self, rows: np.ndarray) -> Self:
        return replace(self, columns={name: values[rows] for name, values in self.columns.items()})

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = parts[0].columns
        return cls(parts[0].source, {name: np.concatenate([part.columns[name] for part in parts]) for name in names})

    def identities(self) -> np.ndarray:
        # Adding zero makes -0.0 and 0.0 the same bytes.
        return numbered(row.tobytes() for row in np.hstack(list(self.views().values())) + 0)

    def views(self) -> dict[str, np.ndarray]:
        return {
            name: (numbered(iter(values)).astype(np.float32) if values.dtype == object else values)[:, None]
            for name, values in self.columns.items()
        }

    def fit(self, rows: np.ndarray) -> TablePreprocessing:
        columns, mean, std = [], [], []
        for name, everything in self.columns.items():
            values = everything[rows]
            if values.dtype == object:
                counts = Counter(unicodedata.normalize("NFC", value) for value in values)
                if len(counts) > MOST_CATEGORIES:
                    warn(
                        f"{name} has {len(counts):,} different values, and only the {MOST_CATEGORIES} most common get "
                        f"a feature. If it is an identifier or a time, leave it out with --drop {name}."
                    )
                column = Column(name=name, categories=tuple(sorted(dict(counts.most_common(MOST_CATEGORIES)))))
                centre, spread = 0.0, 1.0
            else:
                finite = values[np.isfinite(values)].astype(float) if np.isfinite(values).any() else np.zeros(1)
                column = Column(name=name, low=finite.min(), high=finite.max())
                centre, spread = finite.mean(), finite.std() if column.low < column.high else 1.0
            columns.append(column)
            mean += [centre] * column.width
            std += [spread] * column.width
        return TablePreprocessing(columns=tuple(columns), mean=tuple(mean), std=tuple(std))


def warn_of_unseen(unseen: Counter[str]) -> None:
    if unseen:
        warn(f"{unseen.total():,} cells, in {listing(unseen)}, hold a category that the model has no feature for.")
