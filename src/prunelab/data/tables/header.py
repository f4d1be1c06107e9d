"""Where a table of text starts: its separator, its header and any row of units. Files, pipes and texts share this."""

import csv
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from prunelab.data.tables.options import TableOptions, column_key
from prunelab.support.errors import PrunelabError, explained

SEPARATORS = "\t;|,"
# The separator of a table with one column, whose cells may hold any of the others.
ONE_COLUMN = "\x1f"
NUMBER = re.compile(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?\s*", re.IGNORECASE)
# What stands for a missing number, beside NaN and the infinities.
NO_NUMBER = ("", "-", "?", "na", "n/a", "#n/a", "null", "none")
UNITS_LEFT_OUT = "the row below the header is taken for units, and left out."


@dataclass(frozen=True)
class Header:
    """The start of a table, as its first lines show it."""

    separator: str
    rows: list[list[str]]  # those lines, as rows
    ends: list[int]  # for each row, the number of its last line
    skip: int  # the rows above the header, or above the first row of a table without one
    given: tuple[str, ...] = ()  # the columns' names, if the table has no header

    @property
    def names(self) -> list[str]:
        return list(self.given) or self.rows[self.skip]

    @property
    def body(self) -> list[list[str]]:
        """The rows below the header that have a cell for each name."""
        return [row for row in self.rows[self.skip + (not self.given) :] if len(row) == len(self.names)]

    def count_named(self, known: Collection[str]) -> int:
        return count_named(self.names, known)


def count_named(cells: Sequence[str], known: Collection[str]) -> int:
    """Count the `known` column keys that these cells name."""
    return len(set(map(column_key, cells)).intersection(known))


def named_header(lines: list[str], known: Collection[str], quoted: bool = True) -> Header | None:
    """Return the first nearly full row, under any separator, that names as many `known` columns as any does."""
    found = []
    for separator in (ONE_COLUMN, *SEPARATORS) if known else ():
        try:
            table = _parsed(lines, separator, quoted)
        except csv.Error:
            continue
        found += [replace(table, skip=number) for number in _nearly_full(table.rows)]
    best = min(found, key=lambda each: (-each.count_named(known), each.ends[each.skip]), default=None)
    return best if best and best.count_named(known) else None


def find_header(
    path: Path,
    lines: list[str],
    options: TableOptions,
    separator: Callable[[], str],
    known: Collection[str] = (),
    remembered: TableOptions | None = None,
    quoted: bool = True,
) -> Header:
    """Find the header: by the `known` columns, or else as the first nearly full row under the likely `separator`.

    A table without a header gets the names in the options, or the `remembered` ones.
    """
    header = named_header(lines, known, quoted) if options.has_header else None
    if header is None:
        with explained(f"Cannot read {path} as a table"):
            header = _parsed(lines, separator(), quoted)
        header = replace(header, skip=next(iter(_nearly_full(header.rows)), 0))
    cells, columns = header.names, options.columns
    if remembered and options.has_header:
        columns = _assumed_names(cells, remembered)
    if options.header and not columns:
        _require_names(path, cells, header.skip + 1, options)
        return header
    if columns and len(columns) != len(cells):
        raise PrunelabError(f"`--columns` has {len(columns)} names, and {path} has {len(cells)} columns.")
    # A row with many empty cells is still a row.
    skip = next((n for n, row in enumerate(header.rows) if any(map(str.strip, row)) and len(row) == len(cells)), 0)
    return replace(header, skip=skip, given=columns or tuple(f"column{n + 1}" for n in range(len(cells))))


def first_row_as_header(path: Path, lines: list[str]) -> Header:
    """Return the header of CSV that a reader of another format has written."""
    with explained(f"Cannot read {path} as a table"):
        return _parsed(lines, ",", True)


def _parsed(lines: list[str], separator: str, quoted: bool) -> Header:
    reader = csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
    rows, ends = [], []
    for row in reader:
        rows.append(row)
        ends.append(reader.line_num)
    return Header(separator, rows, ends, 0)


def _nearly_full(rows: list[list[str]]) -> list[int]:
    """Return the places of the rows that may be the header. A title above it has one cell or few."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    return [number for number, count in enumerate(filled) if count > max(filled) / 2]


def _require_names(path: Path, cells: list[str], line: int, options: TableOptions) -> None:
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
    if numbers >= len(cells) / 2 and not count_named(cells, [options.label or "label"]):
        raise PrunelabError(
            f"{path} has no header: line {line} holds numbers. Add `--no-header`, or name the columns with "
            "`--columns`. If that line is the header, name the column with the classes with `--label`."
        )


def _assumed_names(cells: list[str], remembered: TableOptions) -> tuple[str, ...]:
    """Return the names that an earlier file was given, unless this line is a header. This file may lack the labels."""
    keys = set(map(column_key, remembered.columns))
    if sum(column_key(cell) in keys for cell in cells) >= min(len(keys), len(cells)) / 2:
        return ()
    unlabelled = tuple(name for name in remembered.columns if column_key(name) != remembered.label)
    return unlabelled if len(cells) == len(unlabelled) else remembered.columns


def are_units(row: list[str], numeric: Collection[int]) -> bool:
    """Return whether a row looks like units: only dashes, or no number, and words above the `numeric` columns."""
    has_words = any(row[place].strip().lower() not in (*NO_NUMBER, "nan", "inf", "infinity") for place in numeric)
    has_number = any(re.match(r"\W*\d", cell) and "/" not in cell for cell in row)
    only_dashes = len(row) > 1 and not "".join(row).strip(" -")
    return only_dashes or (has_words and not has_number)


def starts_with_units(header: Header) -> bool:
    """Return whether the first row is units, as the rows below it show: its words are nothing like their cells."""
    # A repeated header starts another file, with units of its own.
    rows = list(takewhile(lambda row: list(map(column_key, row)) != list(map(column_key, header.names)), header.body))
    filled = [row for row in rows if any(map(str.strip, row))]
    if not filled or filled[0] is not rows[0]:
        return False
    columns = [[cell.strip().lower() for cell in column] for column in zip(*filled, strict=True)]
    numeric = [n for n, cells in enumerate(columns) if len(cells) > 3 and all(map(NUMBER.fullmatch, cells[1:]))]
    recurs = any(cells[0] not in NO_NUMBER and cells[0] in cells[1:] for cells in columns)
    return are_units(rows[0], [] if recurs else numeric)
