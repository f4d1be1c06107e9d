"""Texts or pairs of them, with or without labels: in memory, in a table, in JSON Lines or in a .txt file."""

import csv
import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from prunelab.data.batch import Batch
from prunelab.data.batch_stores import BatchStore
from prunelab.data.dataset import Data, Samples
from prunelab.data.preprocessing import Preprocessing
from prunelab.data.tables.formats import json_records, without_bad_lines
from prunelab.data.tables.header import ONE_COLUMN, named_header
from prunelab.data.tables.labels import class_names, in_order
from prunelab.data.tables.options import TableOptions, column_key
from prunelab.data.tables.table_file import TableFile, first_lines, lines_of, require_no_nul
from prunelab.data.tokenising import TextPreprocessing
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, explained, listing

MOST_CLASSES = 10_000
JSON_LINES = (".jsonl", ".ndjson", ".json")
USUAL_COLUMNS = (("text",), ("sentence",), ("sentence1", "sentence2"))
# A header is among the first so many lines.
HEADER_LINES = 10
QUOTED_CELL = re.compile(r'"([^"]|"")*"')

# The columns that were read, each row's number, and its cells in those columns.
Rows: TypeAlias = tuple[tuple[str, ...], list[int], list[Sequence[str | None]]]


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
    empty = sum(not all(text.strip() for text in each) for each in store.texts)
    if empty:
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
    missing = len(labels) - len(rows)
    if missing:
        warn(f"{source}: {missing:,} rows have no label, and are left out.")
    try:
        scores = None if groups else torch.tensor([float(label or 0) for label in labels])
    except ValueError:
        scores = None
    if scores is None:
        names = class_names(dict.fromkeys(filter(None, labels), 1), groups or {})
        classes = in_order(set(names.values()))
        if len(classes) > MOST_CLASSES:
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
        part = getattr(data, name)
        if part is not None:
            parts[name] = replace(part, store=replace(part.store, apart=apart))
    warn_if_cut([text for part in parts.values() for text in part.store.inputs()], preprocessing)
    return replace(data, **parts)


def warn_if_cut(texts: Sequence[Any], preprocessing: TextPreprocessing) -> None:
    count = preprocessing.too_long(texts)
    if count:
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


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_texts(path: Path, options: TableOptions, usual: tuple[str, ...] = (), labelled: bool = True) -> Data:
    """Read texts from the columns in `options.text`, else from the `usual` ones, else from `USUAL_COLUMNS`."""
    if len(options.text) > 2:
        raise PrunelabError(f"`--text` names one column, or two for a pair, and not {len(options.text)}.")
    given = [name for name in ("drop", "use", "categorical", "undersample") if getattr(options, name)]
    if given:
        raise PrunelabError(f"`--{given[0]}` does not apply to texts.")
    if suffix_of(path) == ".txt":
        lines = text_lines(path, options)
        if not _has_named_columns(lines, options):
            return _text_per_line(path, lines)
    read = _json_rows if suffix_of(path) in JSON_LINES else _table_rows
    columns, numbers, rows = read(path, options, usual)
    texts = [tuple(cell or "" for cell in row[: len(columns)]) for row in rows]
    labels = [(row[-1] or "").strip() or None for row in rows] if labelled and len(rows[0]) > len(columns) else None
    return text_data(str(path), TextStore(texts, np.array(numbers), columns), labels, options.group)


def has_text_keys(path: Path, options: TableOptions) -> bool:
    """Return whether this is JSON Lines of texts, and not a table: it has a key that texts often have, or only one."""
    if suffix_of(path) not in JSON_LINES:
        return False
    lines = first_lines(path, options.encoding)
    keys = {column_key(key) for _, record in without_bad_lines(path, json_records(lines)) for key in record}
    return len(keys) <= 1 or any(keys.issuperset(each) for each in USUAL_COLUMNS)


def text_lines(path: Path, options: TableOptions) -> list[str]:
    lines = [line.rstrip("\r\n") for line in lines_of(path, options.encoding)]
    require_no_nul(path, lines[:HEADER_LINES], options.encoding)
    return lines


def _text_per_line(path: Path, lines: list[str]) -> Data:
    kept = {number: line for number, line in enumerate(lines, 1) if line.strip()}
    blank = len(lines) - len(kept)
    if blank:
        warn(f"{path}: {blank:,} of {len(lines):,} lines are empty, and are left out.")
    store = TextStore([(line,) for line in kept.values()], np.array(list(kept)))
    return text_data(str(path), store, None)


def _has_named_columns(lines: list[str], options: TableOptions) -> bool:
    """Return whether a .txt file has the columns that the options name. They may be meant for another file."""
    named = {*options.text, *filter(None, [options.label])}
    header = named_header(lines[:HEADER_LINES], named)
    return bool(options.columns or (header and header.count_named(named) == len(named)))


def _choose_columns(
    path: Path, keys: Sequence[str], options: TableOptions, usual: tuple[str, ...]
) -> tuple[tuple[str, ...], list[str]]:
    """Return the texts' columns, and the same with the label's after them if there is one."""
    guesses = [usual, *USUAL_COLUMNS]
    if len(keys) == 1:
        guesses.append(tuple(keys))
    columns = options.text or next((each for each in guesses if each and set(each) <= set(keys)), ())
    named = [*columns, options.label] if options.label else columns
    missing = [key for key in named if key not in keys]
    if missing or not columns:
        problem = f"has no column {listing(missing)}" if columns else "does not show which column holds the texts"
        raise PrunelabError(f"{path} {problem}. Its columns are {listing(keys, 12)}. Name the texts' with `--text`.")
    # Beside a single text, a score is as often a count of votes.
    label = options.label or ("score" if len(columns) == 2 and "label" not in keys else "label")
    return columns, [*columns, label] if label in keys else list(columns)


def _table_rows(path: Path, options: TableOptions, usual: tuple[str, ...]) -> Rows:
    is_typed = path.suffix.lower() in (".parquet", ".pq")
    lines = [] if is_typed else text_lines(path, options)
    known = {*(options.text or chain(usual, *USUAL_COLUMNS)), options.label or "label"}
    header = named_header(lines[:HEADER_LINES], known) if options.has_header else None
    if header and header.separator == ONE_COLUMN:
        columns, _ = _choose_columns(path, [column_key(header.names[0])], options, usual)
        texts = _lone_column(path, lines[header.ends[header.skip] :])
        return columns, list(range(1, len(texts) + 1)), texts
    table = TableFile(path, options.over(None), quoted=_is_quoted(lines), known=known)
    columns, wanted = _choose_columns(path, list(table.columns), options, usual)
    chunks = table.chunks([table.columns[key] for key in wanted])
    rows: list[Sequence[str | None]] = [
        row for _, chunk in chunks for row in zip(*(column.to_pylist() for column in chunk.columns), strict=True)
    ]
    return columns, list(range(1, len(rows) + 1)), rows


def _lone_column(path: Path, lines: list[str]) -> list[Sequence[str | None]]:
    """Read the rows of a table with one column, in which a text that is empty and quoted is still a row."""
    with explained(f"Cannot read {path}", "Check its quotation marks."):
        rows = csv.reader((f"{line}\n" for line in lines), delimiter=ONE_COLUMN, strict=True)
        texts: list[Sequence[str | None]] = [row for row in rows if row and not row[0].isspace()]
    if not texts:
        raise PrunelabError(f"{path} has a header and no rows.")
    return texts


def _is_quoted(lines: list[str]) -> bool:
    """Return whether quotation marks delimit cells. Tab-separated text is often published without quoting."""
    rows = [line.split("\t") for line in lines if line.strip()]
    # The lines above the first with a tab are a title.
    title = next((number for number, row in enumerate(rows) if len(row) > 1), len(rows))
    rows = rows[title:]
    is_even = len({len(row) for row in rows}) == 1 and title < min(len(rows), HEADER_LINES)
    return not is_even or all(QUOTED_CELL.fullmatch(cell) for row in rows for cell in row if '"' in cell)


def _json_rows(path: Path, options: TableOptions, usual: tuple[str, ...]) -> Rows:
    found = without_bad_lines(path, json_records(text_lines(path, options)))
    records = {number: {column_key(key): value for key, value in record.items()} for number, record in found}
    if not records:
        raise PrunelabError(f"{path} is empty.")
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    columns, wanted = _choose_columns(path, keys, options, usual)
    for number, record in records.items():
        objects = {key.partition(".")[0] for key in record if "." in key} - record.keys()
        nested = [key for key in wanted if isinstance(record.get(key), list) or key in objects]
        if nested:
            raise PrunelabError(
                f"{path}, line {number}: {nested[0]} holds several values. Give one text, or one label."
            )
    cells = ([record.get(key) for key in wanted] for record in records.values())
    return columns, list(records), [[None if cell is None else str(cell) for cell in row] for row in cells]
