"""Texts in a table, in JSON Lines, or in a .txt file with one on each line."""

import gzip
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from prunelab.console import warn
from prunelab.data.dataset import Data
from prunelab.data.tables.options import TableOptions, column_key
from prunelab.data.tables.table_file import TableFile
from prunelab.data.texts import TextStore, text_data
from prunelab.errors import PrunelabError, explained, listing

JSON_LINES = (".jsonl", ".ndjson")
USUAL_COLUMNS = (("text",), ("sentence",), ("sentence1", "sentence2"))
QUOTED_CELL = re.compile(r'"([^"]|"")*"')

# The columns that were read, each row's number, and its cells in those columns.
Rows: TypeAlias = tuple[tuple[str, ...], list[int], list[Sequence[str | None]]]


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_texts(path: Path, options: TableOptions, usual: tuple[str, ...] = (), labelled: bool = True) -> Data:
    """Without `options.text`, the texts are in the `usual` columns, or in those of a name that texts often have."""
    if len(options.text) > 2:
        raise PrunelabError(f"--text names one column, or two for a pair, and not {len(options.text)}.")
    if given := [name for name in ("drop", "categorical", "undersample") if getattr(options, name)]:
        raise PrunelabError(f"--{given[0]} does not apply to texts.")
    if suffix_of(path) == ".txt" and not (options.label or options.columns or len(options.text) > 1):
        lines = _lines(path, options)
        if blank := len(lines) - len(kept := [(n, line) for n, line in enumerate(lines, 1) if line.strip()]):
            warn(f"{path}: {blank:,} of {len(lines):,} lines are empty, and are left out.")
        return text_data(str(path), TextStore([(line,) for _, line in kept], np.array([n for n, _ in kept])), None)
    read = _json_rows if suffix_of(path) in JSON_LINES else _table_rows
    columns, numbers, rows = read(path, options, usual)
    texts = [tuple(cell or "" for cell in row[: len(columns)]) for row in rows]
    labels = [(row[-1] or "").strip() or None for row in rows] if labelled and len(rows[0]) > len(columns) else None
    return text_data(str(path), TextStore(texts, np.array(numbers), columns), labels, options.group)


def _lines(path: Path, options: TableOptions) -> list[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with (
        explained(f"Cannot read {path}", "Save it as UTF-8, or name its encoding with --encoding latin-1 or utf-16."),
        opener(path, "rt", encoding=options.encoding.replace("8", "8-sig")) as stream,
    ):
        return [line.rstrip("\n") for line in stream]


def _chosen(
    path: Path, keys: Sequence[str], options: TableOptions, usual: tuple[str, ...]
) -> tuple[tuple[str, ...], list[str]]:
    """The texts' columns, and those with the label's after them if there is one."""
    label = options.label or ("score" if "score" in keys and "label" not in keys else "label")
    guesses = [usual, *USUAL_COLUMNS, tuple(keys) * (len(keys) == 1)]
    columns = options.text or next((each for each in guesses if each and set(each) <= set(keys)), ())
    if not columns or (missing := [key for key in (*columns, *filter(None, [options.label])) if key not in keys]):
        problem = f"has no column {listing(missing)}" if columns else "does not show which column holds the texts"
        raise PrunelabError(f"{path} {problem}. Its columns are {listing(keys, 12)}. Name the texts' with --text.")
    return columns, [*columns, *[label] * (label in keys)]


def _table_rows(path: Path, options: TableOptions, usual: tuple[str, ...]) -> Rows:
    is_typed = path.suffix.lower() in (".parquet", ".pq")
    table = TableFile(path, options, quoted=is_typed or _is_quoted(_lines(path, options)))
    columns, wanted = _chosen(path, list(table.columns), options, usual)
    chunks = table.chunks([table.columns[key] for key in wanted])
    rows: list[Sequence[str | None]] = [
        row for _, chunk in chunks for row in zip(*(column.to_pylist() for column in chunk.columns), strict=True)
    ]
    return columns, list(range(1, len(rows) + 1)), rows


def _is_quoted(lines: list[str]) -> bool:
    """Tab-separated text is often published without quoting, and a quotation mark in it is then part of the text."""
    rows = [line.split("\t") for line in lines if line.strip()]
    # The lines above the first with a tab are a title.
    rows = rows[next((number for number, row in enumerate(rows) if len(row) > 1), len(rows)) :]
    is_even = len({len(row) for row in rows}) == 1
    return not is_even or all(QUOTED_CELL.fullmatch(cell) for row in rows for cell in row if '"' in cell)


def _json_rows(path: Path, options: TableOptions, usual: tuple[str, ...]) -> Rows:
    records = {}
    for number, line in enumerate(_lines(path, options), 1):
        if line.strip():
            with explained(f"{path}, line {number}, is not a JSON object"):
                records[number] = {column_key(key): value for key, value in {**json.loads(line)}.items()}
    if not records:
        raise PrunelabError(f"{path} is empty.")
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    columns, wanted = _chosen(path, keys, options, usual)
    cells = ([record.get(key) for key in wanted] for record in records.values())
    return columns, list(records), [[None if cell is None else str(cell) for cell in row] for row in cells]
