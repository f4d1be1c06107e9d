"""What every source of rows gives: chunks, in the file's order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from prunelab.data.samples import Store


class RowStore(Store, Protocol):
    def select(self, rows: np.ndarray) -> Self: ...

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self: ...

    def identities(self) -> np.ndarray:
        """A number for each row, the same for rows with identical features."""

    def views(self) -> dict[str, np.ndarray]:
        """Each column, or set of columns, that might give a label away: (rows, values), by a name for messages."""


@dataclass(frozen=True)
class Chunk:
    """`numbers` are the rows' or packets' in `file`, from 1. Row i has the label `labels[codes[i]]`."""

    store: RowStore
    file: Path
    numbers: np.ndarray
    labels: list[str | None]
    codes: np.ndarray


class Source(Protocol):
    def chunks(self) -> Iterator[Chunk]:
        """Once the last is out, anything that was skipped or repaired is reported."""

    def label_counts(self) -> Counter[str | None]: ...


def distinct(column: Any) -> tuple[list[Any], np.ndarray]:
    """An Arrow column's different values, None among them, and each row's place in that list."""
    encoded = column.dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def numbered(keys: Iterator[object]) -> np.ndarray:
    """0 for the first key and all that equal it, 1 for the next new one, and so on."""
    seen: dict[object, int] = {}
    return np.fromiter((seen.setdefault(key, len(seen)) for key in keys), np.int64)
