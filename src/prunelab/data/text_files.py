"""Texts in a table, in JSON Lines, or in a .txt file with one on each line."""

import csv
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import numpy as np

from prunelab.console import warn
from prunelab.data.dataset import Data
from prunelab.data.tables.formats import json_records, without_bad_lines
from prunelab.data.tables.header import ONE_COLUMN, named_header
from prunelab.data.tables.options import TableOptions, column_key
from prunelab.data.tables.table_file import TableFile
from prunelab.data.tables.tidying import first_lines, lines_of, require_no_nul
from prunelab.data.texts import TextStore, text_data
from prunelab.errors import PrunelabError, explained, listing

JSON_LINES = (".jsonl", ".ndjson", ".json")
USUAL_COLUMNS = (("text",), ("sentence",), ("sentence1", "sentence2"))
# A header is among the first so many lines.
HEADER_LINES = 10
QUOTED_CELL = re.compile(r'"([^"]|"")*"')

# The columns that were read, each row's number, and its cells in those columns.
Rows: TypeAlias = tuple[tuple[str, ...], list[int], list[Sequence[str | None]]]


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_texts(path: Path, options: TableOptions, usual: tuple[str, ...] = (), labelled: bool = True) -> Data:
    """Read texts from the columns in `options.text`, else from the `usual` ones, else from `USUAL_COLUMNS`."""
    if len(options.text) > 2:
        raise PrunelabError(f"`--text` names one column, or two for a pair, and not {len(options.text)}.")
    if given := [name for name in ("drop", "use", "categorical", "undersample") if getattr(options, name)]:
        raise PrunelabError(f"`--{given[0]}` does not apply to texts.")
    if suffix_of(path) == ".txt" and not _has_named_columns(lines := _lines(path, options), options):
        if blank := len(lines) - len(kept := [(n, line) for n, line in enumerate(lines, 1) if line.strip()]):
            warn(f"{path}: {blank:,} of {len(lines):,} lines are empty, and are left out.")
        return text_data(str(path), TextStore([(line,) for _, line in kept], np.array([n for n, _ in kept])), None)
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


def _lines(path: Path, options: TableOptions) -> list[str]:
    lines = [line.rstrip("\r\n") for line in lines_of(path, options.encoding)]
    require_no_nul(path, lines[:HEADER_LINES], options.encoding)
    return lines


def _has_named_columns(lines: list[str], options: TableOptions) -> bool:
    """Return whether a .txt file has the columns that the options name. They may be meant for another file."""
    named = {*options.text, *filter(None, [options.label])}
    header = named_header(lines[:HEADER_LINES], named)
    return bool(options.columns or (header and header.count_named(named) == len(named)))


def _choose_columns(
    path: Path, keys: Sequence[str], options: TableOptions, usual: tuple[str, ...]
) -> tuple[tuple[str, ...], list[str]]:
    """Return the texts' columns, and the same with the label's after them if there is one."""
    guesses = [usual, *USUAL_COLUMNS, tuple(keys) * (len(keys) == 1)]
    columns = options.text or next((each for each in guesses if each and set(each) <= set(keys)), ())
    if not columns or (missing := [key for key in (*columns, *filter(None, [options.label])) if key not in keys]):
        problem = f"has no column {listing(missing)}" if columns else "does not show which column holds the texts"
        raise PrunelabError(f"{path} {problem}. Its columns are {listing(keys, 12)}. Name the texts' with `--text`.")
    # Beside a single text, a score is as often a count of votes.
    label = options.label or ("score" if len(columns) == 2 and "label" not in keys else "label")
    return columns, [*columns, *[label] * (label in keys)]


def _table_rows(path: Path, options: TableOptions, usual: tuple[str, ...]) -> Rows:
    is_typed = path.suffix.lower() in (".parquet", ".pq")
    lines = [] if is_typed else _lines(path, options)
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
    found = without_bad_lines(path, json_records(_lines(path, options)))
    records = {number: {column_key(key): value for key, value in record.items()} for number, record in found}
    if not records:
        raise PrunelabError(f"{path} is empty.")
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    columns, wanted = _choose_columns(path, keys, options, usual)
    for number, record in records.items():
        objects = {key.partition(".")[0] for key in record if "." in key} - record.keys()
        if nested := [key for key in wanted if isinstance(record.get(key), list) or key in objects]:
            raise PrunelabError(
                f"{path}, line {number}: {nested[0]} holds several values. Give one text, or one label."
            )
    cells = ([record.get(key) for key in wanted] for record in records.values())
    return columns, list(records), [[None if cell is None else str(cell) for cell in row] for row in cells]
