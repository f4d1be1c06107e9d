"""Texts, or pairs of them, with or without labels."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunelab.console import warn
from prunelab.data.batch import Batch
from prunelab.data.batch_stores import BatchStore
from prunelab.data.dataset import Data
from prunelab.data.preprocessing import Preprocessing
from prunelab.data.samples import Samples
from prunelab.data.tables.labels import class_names, in_order
from prunelab.data.tokenising import TextPreprocessing
from prunelab.errors import PrunelabError

MOST_CLASSES = 10_000


@dataclass(frozen=True)
class TextStore(BatchStore):
    """Rows of one text or two, which are tokenised a batch at a time."""

    texts: Sequence[tuple[str, ...]]
    numbers: np.ndarray  # each row's number in the file
    columns: tuple[str, ...] = ()
    scores: Tensor | None = None  # each row's label, if the labels are numbers
    apart: bool = False  # whether a pair's texts are separate inputs; a row then gives only one of them
    side: int | None = None  # which one; by default, rows alternate

    @cached_property
    def _order(self) -> Tensor:
        """A sort key that rises with a row's length. Ties are shuffled, since a file may be sorted by class."""
        words = torch.tensor([len(" ".join(each).split()) + len("".join(each)) // 16 for each in self.texts])
        return words + torch.rand(len(words), generator=torch.Generator().manual_seed(0))

    def parts(self, rows: Tensor, size: int) -> list[Tensor]:
        """Group texts of similar length, which leaves little padding."""
        count = math.ceil(len(rows) / size)
        return list(self._order[rows].argsort(stable=True).tensor_split(count)) if count else []

    def read_all(self, parts: Iterable[Tensor], preprocessing: Preprocessing) -> Iterator[Batch]:
        assert isinstance(preprocessing, TextPreprocessing)
        for rows in parts:
            batch = preprocessing.encoded([self._input(row) for row in rows.tolist()])
            yield replace(batch, labels=None if self.scores is None or self.apart else self.scores[rows])

    def shape(self) -> tuple[int, ...]:
        return (1,)

    def digest(self) -> bytes:
        return hashlib.sha256(json.dumps(self.texts).encode()).digest()

    @property
    def has_labels(self) -> bool:
        return self.scores is not None

    def inputs(self) -> list[Any]:
        """Return every text or pair that the tokeniser may get."""
        if self.apart:
            return [text for each in self.texts for text in each]
        return [self._input(row) for row in range(len(self.texts))]

    def _input(self, row: int) -> Any:
        texts = self.texts[row]
        if self.apart:
            return texts[(row if self.side is None else self.side) % len(texts)]
        return texts if len(texts) > 1 else texts[0]


def text_data(source: str, store: TextStore, labels: Sequence[str | None] | None, groups: Any = None) -> Data:
    """Label the texts: whole numbers from 0 are class indices, other numbers are scores, and the rest are names."""
    if empty := sum(not all(text.strip() for text in each) for each in store.texts):
        warn(f"{source}: {empty:,} of {len(store.texts):,} texts are empty.")
    if not store.texts:
        raise PrunelabError(f"{source} has no texts.")
    blank = class_names({None: 1}, groups or {}).get(None)
    if labels is not None and blank:
        labels = [label or blank for label in labels]
    if labels is None or all(label in (None, "-1") for label in labels):
        unlabelled = Samples.of(store, torch.zeros(len(store.texts), dtype=torch.long))
        return Data(source, "text", unlabelled, labelled=False, no_classes=f"{source} has texts and no labels.")
    rows = torch.tensor([row for row, label in enumerate(labels) if label is not None])
    if missing := len(labels) - len(rows):
        warn(f"{source}: {missing:,} rows have no label, and are left out.")
    try:
        scores = None if groups else torch.tensor([float(label or 0) for label in labels])
    except ValueError:
        scores = None
    if scores is None:
        names = class_names(dict.fromkeys(filter(None, labels), 1), groups or {})
        if len(classes := in_order(set(names.values()))) > MOST_CLASSES:
            raise PrunelabError(f"{source} has {len(classes):,} different labels. Check `--label`.")
        index = {name: number for number, name in enumerate(classes)}
        numbers = torch.tensor([index[names[labels[row]]] for row in rows.tolist()])
        return Data(source, "text", Samples(store, rows, numbers), classes=classes)
    store = replace(store, scores=scores)
    if ((scores == scores.round()) & (scores >= 0) & (scores < MOST_CLASSES)).all():
        return Data(source, "text", Samples(store, rows, scores[rows].long()))
    cause = f"The labels of {source} are scores, not classes."
    return Data(source, "text", Samples(store, rows, torch.zeros_like(rows)), labelled=False, no_classes=cause)


def texts_for(data: Data, preprocessing: TextPreprocessing, apart: bool) -> Data:
    """Return the data with its pairs taken `apart` or not, and warn of texts that the tokeniser truncates."""
    if data.kind != "text":
        return data
    parts: dict[str, Any] = {}
    for name in ("main", "val", "test"):
        if (part := getattr(data, name)) is not None:
            parts[name] = replace(part, store=replace(part.store, apart=apart))
    warn_if_cut([text for part in parts.values() for text in part.store.inputs()], preprocessing)
    return replace(data, **parts)


def warn_if_cut(texts: Sequence[Any], preprocessing: TextPreprocessing) -> None:
    if count := preprocessing.too_long(texts):
        warn(f"{count:,} of {len(texts):,} texts are too long, and are cut at {preprocessing.max_length:,} tokens.")


def holds_texts(data: Any) -> bool:
    """Return whether this is a list of texts or of pairs, alone or in a tuple with its labels."""
    texts = data[0] if isinstance(data, tuple) and len(data) == 2 else data
    first = texts[0] if isinstance(texts, list) and texts else None
    return isinstance(first[0] if isinstance(first, tuple | list) and first else first, str)


def texts_from_python(data: Any) -> Data:
    texts, labels = data if isinstance(data, tuple) else (data, None)
    rows = [(each,) if isinstance(each, str) else tuple(each) for each in texts]
    if not all(len(each) == len(rows[0]) <= 2 and all(isinstance(text, str) for text in each) for each in rows):
        raise PrunelabError("The texts must all be strings, or all be pairs of strings.")
    if labels is not None and len(labels) != len(rows):
        raise PrunelabError(f"There are {len(rows)} texts and {len(labels)} labels.")
    written = None if labels is None else [str(each) for each in np.asarray(labels).tolist()]
    return text_data("the texts", TextStore(rows, np.arange(len(rows)) + 1), written)
