"""A general table in memory, and the preprocessing that is fitted to it."""

import hashlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from prunelab.data.dataset import RowKind, Samples
from prunelab.data.preprocessing import Preprocessing
from prunelab.data.tables.chunks import factorize
from prunelab.data.tables.scaling import (
    IGNORED,
    Column,
    TablePreprocessing,
    category_key,
    compressed,
    knee_of,
)
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, listing

MOST_CATEGORIES = 256
# A spelling that training shows fewer times than this counts as a typo.
FEWEST_USES = 3
UNSEEN = "hold a category that the model has no feature for"
CHANGED = "differ from the one value that training had there, and have no effect"


@dataclass(frozen=True)
class ColumnStore:
    """A general table in memory, column by column."""

    kind: ClassVar[RowKind] = "table"

    source: str
    columns: dict[str, np.ndarray]  # by key, in sorted order: float32 numbers, or categories in lower case
    spelt: dict[str, np.ndarray] = field(default_factory=dict)  # categories as written, which digests and splits ignore
    names: dict[str, str] = field(default_factory=dict)  # by key: the columns' names as written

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

    def unseen_counts(self, preprocessing: TablePreprocessing) -> Counter[tuple[str, str]]:
        """Count the cells that hold what training did not show, by kind and column."""
        found: Counter[tuple[str, str]] = Counter()
        for column in preprocessing.columns:
            values = self._values(column)
            if column.categories is not None:
                found[UNSEEN, column.name] = sum(column.place(value) < 0 for value in values)
            elif column.low == column.high:
                found[CHANGED, column.name] = int(((values != np.float32(column.low)) & ~np.isnan(values)).sum())
        return +found

    def filled(self, columns: Sequence[Column]) -> Self:
        """Return the store with those of `columns` that it lacks, filled with NaN or with their first category."""
        rows = len(next(iter(self.columns.values())))
        fills = {
            c.name: np.full(rows, c.categories[0], object) if c.categories else np.full(rows, np.nan, np.float32)
            for c in columns
        }
        return replace(self, columns=dict(sorted((fills | self.columns).items())))

    def _values(self, column: Column) -> np.ndarray:
        if column.name not in self.columns:
            raise PrunelabError(f"{self.source} has no column {column.name}, which the model reads.")
        values = self.columns[column.name]
        if (values.dtype == object) != (column.categories is not None):
            held, read = ("text", "numbers") if values.dtype == object else ("numbers", "categories")
            raise PrunelabError(f"In {self.source}, {column.name} holds {held}, and the model reads it as {read}.")
        return self.spelt.get(column.name, values) if column.cased else values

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
        columns, spelt = ({name: values[rows] for name, values in each.items()} for each in (self.columns, self.spelt))
        return replace(self, columns=columns, spelt=spelt)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        spelt = {name: np.concatenate([part.spelt[name] for part in parts]) for name in parts[0].spelt}
        return cls(parts[0].source, columns, spelt, parts[0].names)

    def identities(self) -> np.ndarray:
        # Adding zero makes -0.0 and 0.0 the same bytes.
        return factorize(row.tobytes() for row in np.hstack(list(self.column_groups().values())) + 0)

    def column_groups(self) -> dict[str, np.ndarray]:
        return {
            name: (factorize(iter(values)).astype(np.float32) if values.dtype == object else values)[:, None]
            for name, values in self.columns.items()
        }

    def row_bytes(self) -> Iterator[bytes]:
        numbers = [each for each in self.columns.values() if each.dtype != object]
        words = [each for each in self.columns.values() if each.dtype == object]
        rows = np.column_stack(numbers) + 0 if numbers else np.zeros((len(words[0]), 0))
        for row, *categories in zip(rows, *words, strict=True):
            yield row.tobytes() + "\0".join(categories).encode()

    def fit(self, train: Samples, tails: bool = False) -> TablePreprocessing:
        rows = train.rows.numpy()
        columns, mean, std = [], [], []
        for name, everything in self.columns.items():
            values, spelt_name = everything[rows], self.names.get(name, name)
            if values.dtype == object:
                column = _categorical(name, spelt_name, values, self.spelt.get(name, everything)[rows])
                centre, spread = 0.0, 1.0 if column.width > 1 else IGNORED
            else:
                finite = values[np.isfinite(values)].astype(float) if np.isfinite(values).any() else np.zeros(1)
                knee = knee_of(finite) if tails else None
                spellings = () if spelt_name == name else (spelt_name,)
                column = Column(name=name, low=finite.min(), high=finite.max(), knee=knee, spellings=spellings)
                if column.knee is not None:
                    finite = compressed(torch.from_numpy(finite), torch.tensor(2.0**column.knee).double()).numpy()
                centre = finite.mean()
                spread = finite.std() if column.low < column.high else IGNORED
            columns.append(column)
            mean += [centre] * column.width
            std += [spread] * column.width
        return TablePreprocessing(columns=tuple(columns), mean=tuple(mean), std=tuple(std))


def _categorical(name: str, spelt_name: str, lowered: np.ndarray, spelt: np.ndarray) -> Column:
    """Return a column of the most common categories, each with its most common spelling."""
    cased = _is_case_sensitive(spelt)
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (lower, written), count in Counter(zip(lowered, spelt, strict=True)).items():
        category = category_key(written) if cased else unicodedata.normalize("NFC", lower)
        spellings[category][written] += count
    if len(spellings) > MOST_CATEGORIES:
        warn(
            f"{name} has {len(spellings):,} different values, and only the {MOST_CATEGORIES} most common get "
            f"a feature. If it is an identifier or a time, leave it out with `--drop {name}`."
        )
    counts = Counter({category: own.total() for category, own in spellings.items()})
    categories = tuple(sorted(dict(counts.most_common(MOST_CATEGORIES))))
    usual = (spelt_name, *(spellings[category].most_common(1)[0][0] for category in categories))
    return Column(
        name=name, categories=categories, cased=cased, spellings=() if usual == (name, *categories) else usual
    )


def _is_case_sensitive(spelt: np.ndarray) -> bool:
    """Return whether two categories that differ only in case are both in use, as Zeek's histories S and s are."""
    used = [value for value, count in Counter(spelt.tolist()).items() if count >= FEWEST_USES]
    return len({value.lower() for value in used}) < len(used)


def warn_of_unseen(found: Counter[tuple[str, str]]) -> None:
    for kind in (UNSEEN, CHANGED):
        own = {name: count for (each, name), count in found.items() if each == kind}
        if own:
            warn(f"{sum(own.values()):,} cells, in {listing(own)}, {kind}.")
