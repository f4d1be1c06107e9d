"""What every source of rows gives: chunks, in the file's order."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np

from prunelab.data.dataset import RowKind, Samples, Store
from prunelab.data.preprocessing import Preprocessing


@runtime_checkable
class RowStore(Store, Protocol):
    """Rows of features in memory."""

    kind: ClassVar[RowKind]

    def select(self, rows: np.ndarray) -> Self: ...

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self: ...

    def identities(self) -> np.ndarray:
        """Return a number for each row, which is the same for rows with identical features."""

    def row_bytes(self) -> Iterator[bytes]:
        """Yield each row's features as bytes. Rows with the same bytes are copies."""

    def fit(self, train: Samples, tails: bool = False) -> Preprocessing:
        """Fit the preprocessing to samples of this store. With `tails`, a table's heavy tails are compressed."""

    def column_groups(self) -> dict[str, np.ndarray]:
        """Return each column, or set of columns, that might leak the label, as (rows, values) by its name."""


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file. Row i has the label `labels[codes[i]]`."""

    store: RowStore
    file: Path
    numbers: np.ndarray  # of the rows or packets in the file, from 1
    labels: list[str | None]
    codes: np.ndarray
    # By column key: the texts that go beside each row's answer.
    passed: Mapping[str, Sequence[str]] = field(default_factory=dict)


class Source(Protocol):
    def chunks(self) -> Iterator[Chunk]:
        """Yield the rows. After the last chunk, warn of anything that was skipped or repaired."""

    def label_counts(self) -> Counter[str | None]: ...


def dictionary_of(column: Any) -> tuple[list[Any], np.ndarray]:
    """Return an Arrow column's distinct values, None among them, and each row's index in that list."""
    encoded = column.dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def factorize(keys: Iterator[object]) -> np.ndarray:
    """Number the keys in the order of their first appearance, with the same number for equal ones."""
    seen: dict[object, int] = {}
    return np.fromiter((seen.setdefault(key, len(seen)) for key in keys), np.int64)
