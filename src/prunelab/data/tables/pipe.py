"""A capture or a table that comes through a pipe, in chunks of whatever has arrived.

A stream cannot be corrected and read again, so a bad row is reported and passed over. It keeps its number.
"""

import codecs
import csv
import io
import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TypeAlias

import numpy as np

from prunelab.data.tables.chunks import Chunk
from prunelab.data.tables.formats import (
    BadLine,
    Format,
    Rows,
    format_of,
    json_cell,
    json_records,
    json_rows,
    without_bad_lines,
    wrong_count,
)
from prunelab.data.tables.general_table import GeneralTable, plain_store
from prunelab.data.tables.header import SEPARATORS, UNITS_LEFT_OUT, Header, are_units, count_named, find_header
from prunelab.data.tables.options import TableOptions, column_key
from prunelab.data.tables.reading import source_of
from prunelab.data.tables.scaling import Column
from prunelab.data.tables.sources import (
    PASS,
    FileFormat,
    TableLayout,
    arriving_batches,
    layout_of,
    registered,
    then_closed,
)
from prunelab.data.tables.table_file import (
    FIRST_LINES,
    LONGEST_LINE,
    OTHER_ENCODING,
    TOO_LONG,
    TableInMemory,
    not_text,
)
from prunelab.support.console import collected_warnings, note, warn
from prunelab.support.errors import PrunelabError, listing

# Gets a bad row's number, and what is wrong with it.
OnBadRow: TypeAlias = Callable[[int, str], object]

STDIN = Path("-")
# So many bad rows are named. After them, only the counts 100, 1,000 and so on are.
MOST_NAMED = 10
MOST_LINES_IN_A_ROW = 1000
# Up to so many rows are read faster without a query.
FEW_ROWS = 256
# Lone surrogates, which no text holds, stand for bytes that do not decode and for a line that is too long.
BAD_BYTES, LONG_LINE = "\udcff", "\udcfe"
SURROGATE = re.compile("[\ud800-\udfff]")
codecs.register_error("prunelab-mark", lambda error: (BAD_BYTES, error.end))


def is_pipe(path: Path) -> bool:
    return path == STDIN or path.is_fifo()


class BadRows:
    """Counts and reports the rows of a stream that get no answer."""

    def __init__(self, path: Path, on_bad_row: OnBadRow | None = None) -> None:
        self.name = Path("stdin") if path == STDIN else path
        self.count = 0
        self._on_bad_row = on_bad_row

    def add(self, row: int, fault: str) -> None:
        self.count += 1
        if self.count <= MOST_NAMED:
            warn(f"{self.name}: row {row} gets no answer ({fault}).")
        elif str(self.count).rstrip("0") == "1":
            warn(f"{self.name}: {self.count:,} rows have had no answer so far. The latest is row {row} ({fault}).")
        if self._on_bad_row:
            self._on_bad_row(row, fault)


def piped_chunks(
    path: Path,
    asked: TableOptions,
    earlier: TableOptions,
    columns: Sequence[Column] | None,
    passed: Sequence[str],
    bad: BadRows,
) -> Iterator[Chunk]:
    """Yield chunks as they arrive. `columns` are those that a table's model reads. See `open_source`."""
    # The thread that reads may still be waiting when the program ends, so it gets a stream that nothing else closes.
    stream = os.fdopen(os.dup(0), "rb") if path == STDIN else path.open("rb")
    name = bad.name
    start = stream.peek(4)[:4]
    for file_format in registered(FileFormat):
        if start in file_format.magic:
            file_format.require_passed(passed, name)
            yield from file_format.piped(stream, name, asked.over(earlier))
            return
    text = io.TextIOWrapper(stream, asked.encoding, errors="prunelab-mark", newline="")
    try:
        yield from _PipedTable(asked, earlier, columns, passed, bad).chunks(then_closed(_lines(text, name), text))
    finally:
        # Also after Ctrl-C, which is how most streams end.
        if bad.count:
            warn(f"{name}: rows without an answer, in all: {bad.count:,}.")


def _lines(text: io.TextIOWrapper, name: Path) -> Iterator[str]:
    pieces = iter(partial(text.readline, LONGEST_LINE), "")
    try:
        for line in pieces:
            if len(line) < LONGEST_LINE:
                yield line.removeprefix("\ufeff")
                continue
            yield LONG_LINE + "\n"
            if not line.endswith(("\r", "\n")):
                next((rest for rest in pieces if rest.endswith(("\r", "\n"))), None)
    except UnicodeError as error:
        # UTF-16 without its byte order mark.
        raise not_text(name, text.encoding) from error


class _PipedTable:
    """Splits a stream into rows as it arrives, and reads the good ones as a file's rows are read."""

    def __init__(
        self,
        asked: TableOptions,
        earlier: TableOptions,
        columns: Sequence[Column] | None,
        passed: Sequence[str],
        bad: BadRows,
    ) -> None:
        self._asked, self._earlier, self._bad, self._name = asked, earlier, bad, bad.name
        self._columns, self._passed = columns, passed
        layouts = registered(TableLayout)
        if columns is None:
            self._only = None
            self._numeric = [name for layout in layouts for name in layout.numeric]
        else:
            self._only = {column.name for column in columns}
            self._numeric = [column.name for column in columns if column.categories is None]
        self._known = self._only or {name for layout in layouts for name in layout.columns}
        self._warned: set[str] = set()
        # The columns whose empty cells have been warned of.
        self._with_gaps: set[str] = set()

    def chunks(self, lines: Iterator[str]) -> Iterator[Chunk]:
        kind, names, rows = self._open(lines)
        table_of = partial(TableInMemory, self._name, kind, names)
        table_of([]).require(self._passed, PASS)
        total = 0
        for batch in arriving_batches(rows):
            numbered = dict(enumerate(batch, total + 1))
            total += len(batch)
            faults = {number: fault for number, row in numbered.items() if (fault := self._fault(row))}
            good = {number: row for number, row in numbered.items() if isinstance(row, list) and number not in faults}
            table, numbers = table_of(list(good.values())), list(good)
            chunks = self._plain(table)
            if good and not chunks:
                faults |= {numbers[row - 1]: fault for row, fault in self._wrong_cells(table).items()}
                numbers = [number for number in numbers if number not in faults]
                table = table_of([good[number] for number in numbers])
            for number, fault in sorted(faults.items()):
                self._bad.add(number, fault)
            if numbers:
                for chunk in chunks or self._read(table, numbers[0]):
                    yield self._numbered(chunk, table, numbers)
        if total == self._bad.count:
            raise PrunelabError(f"{self._name} has no rows{' that can be read' * bool(total)}.")

    def _fault(self, row: list[str] | BadLine) -> str | None:
        """Return why this is no row of text, if it is none."""
        text = row.text if isinstance(row, BadLine) else "".join(row)
        if LONG_LINE in text:
            return f"it has {TOO_LONG}"
        if "\0" in text or (not text.isascii() and SURROGATE.search(text)):
            return f"it is not text in {self._asked.encoding}. {OTHER_ENCODING.rstrip('.')}"
        return row.fault if isinstance(row, BadLine) else None

    def _wrong_cells(self, table: TableInMemory) -> dict[int, str]:
        options = self._asked.over(self._earlier)
        layout = layout_of(table)
        if layout:
            return layout.open(table, None, options).faults()
        # The model says which columns hold numbers. A few rows could not.
        undecided = options.model_copy(update={"categorical": tuple(table.columns)})
        numeric = [name for name in self._numeric if name in table.columns and self._only]
        return GeneralTable(table, None, undecided, self._only).faults(numeric)

    def _plain(self, table: TableInMemory) -> list[Chunk]:
        """Return a few plain rows of a general table as a chunk, or else nothing."""
        count = len(table.rows)
        if not (self._columns and 0 < count <= FEW_ROWS) or self._asked.decimal_comma or layout_of(table):
            return []
        store = plain_store(table, self._columns, self._with_gaps)
        return [Chunk(store, self._name, np.arange(count) + 1, [None], np.zeros(count, int))] if store else []

    def _read(self, table: TableInMemory, first_row: int) -> list[Chunk]:
        with collected_warnings() as warnings:
            chunks = list(source_of([table], self._asked, self._earlier, False, self._only)[0].chunks())
        for message in warnings:
            kind = re.sub(r"[\d,]+", "", message)
            if kind not in self._warned:
                self._warned.add(kind)
                warn(f"{message} This is from row {first_row:,} on, and is not said again.")
        if len(table.rows) <= FEW_ROWS:
            self._with_gaps |= {key for key in table.places.keys() & self._known if not all(table.cells(key))}
        return chunks

    def _numbered(self, chunk: Chunk, table: TableInMemory, numbers: list[int]) -> Chunk:
        """Give a chunk of the table its rows' `numbers` in the stream, and their passed cells."""
        rows = chunk.numbers - 1
        passed = {key: np.array(table.cells(key), object)[rows].tolist() for key in self._passed}
        return replace(chunk, numbers=np.array(numbers)[rows], passed=passed)

    def _open(self, lines: Iterator[str]) -> tuple[Format | None, list[str], Rows]:
        """Read no further than it takes to know the format and the columns. Return those, and the rows."""
        seen: list[str] = []
        for line in lines:
            seen.append(line)
            if not line.strip() or line.startswith("%"):
                continue
            # A stream that is joined late may start with half a line of JSON.
            kind = json_rows if format_of([line]) is json_rows else format_of(seen)
            if kind is json_rows:
                names = sorted({*self._known, *self._passed})
                return kind, names, self._json_rows(chain(seen, lines), names)
            if kind:
                rows = kind(self._name, lambda: chain(seen, lines), self._earlier.rules > 1)
                names = next(without_bad_lines(self._name, rows), [])
                return kind, names, self._data_rows(rows, names, has_units=False)
            with suppress(PrunelabError):
                if self._header(seen).count_named(self._known) > len(self._known) / 2:
                    break
            if len(seen) >= FIRST_LINES:
                break
        if not "".join(seen).strip():
            raise PrunelabError(f"{self._name} has no rows.")
        if "\0" in seen[0] or BAD_BYTES in seen[-1]:
            raise not_text(self._name, self._asked.encoding)
        header = self._header(seen)
        if not header.count_named(self._known):
            raise PrunelabError(
                f"{self._name} has none of the columns that the model reads: {listing(sorted(self._known))}. "
                f"Its columns are {listing(header.names, 12)}."
            )
        # Without a header, a line above the first whole row is as likely half a row as a title.
        start = 0 if header.given else header.ends[header.skip]
        numbered = islice(enumerate(chain(seen, lines), 1), start, None)
        rows = _csv_rows(numbered, header.separator, len(header.names))
        return None, header.names, self._data_rows(rows, header.names, has_units=not header.given)

    def _header(self, lines: list[str]) -> Header:
        unquoted = re.sub(r'"[^"]*"', "", "".join(lines))
        present = [mark for mark in SEPARATORS if mark in unquoted and not (mark == "," and self._asked.decimal_comma)]
        commonest = partial(max, present or [","], key=unquoted.count)
        return find_header(self._name, lines, self._asked, commonest, self._known, self._earlier)

    def _data_rows(self, rows: Rows, names: list[str], has_units: bool) -> Rows:
        """Leave out what a file's reader does: empty rows, and the header and its units wherever they are repeated."""
        keys = list(map(column_key, names))
        named = [place for place, key in enumerate(keys) if key]
        numeric = [place for place, key in enumerate(keys) if key in self._numeric]
        words, spellings = set(filter(None, keys)), {name.strip().lower() for name in names}
        units = None
        for number, row in enumerate(rows):
            if isinstance(row, BadLine):
                yield row
            elif row == units or not any(row[place].strip() for place in named):
                continue
            elif has_units and number == 0 and are_units(row, numeric):
                note(f"{self._name}: {UNITS_LEFT_OUT}")
                units = row
            # One cell tells for most rows, and is quick.
            elif row[named[0]].strip().lower() not in spellings or count_named(row, words) <= len(words) / 2:
                yield row
            elif list(map(column_key, row)) != keys:
                raise PrunelabError(f"{self._name}: a table with other columns, or in another order, begins.")

    def _json_rows(self, lines: Iterable[str], names: list[str]) -> Rows:
        has_begun = False
        for item in json_records(lines):
            if isinstance(item, BadLine):
                yield item
                continue
            number, record = item
            cells = {column_key(key): json_cell(value) for key, value in record.items()}
            if not has_begun and not cells.keys().isdisjoint(self._known):
                has_begun = True
                self._require_passed_keys(cells)
            text = "".join(chain(cells, cells.values()))
            if not any(map(str.strip, cells.values())):
                continue
            if has_begun and not SURROGATE.search(text):
                # JSON leaves out what is missing.
                yield [cells.get(name, "") for name in names]
            else:
                read = listing(sorted(self._known))
                yield BadLine(text, f"line {number} has none of the columns that the model reads: {read}")

    def _require_passed_keys(self, first: Collection[str]) -> None:
        """JSON has no header, so a column to pass must be in the first row, or have been in the training data."""
        earlier = self._earlier
        known = {*first, *self._known, *earlier.unused, *earlier.categorical, earlier.label}
        missing = [key for key in self._passed if key not in known]
        if missing:
            raise PrunelabError(
                f"{self._name} has no column {listing(missing)}. Its first row has {listing(first, 12)}. {PASS}"
            )


def _csv_rows(lines: Iterator[tuple[int, str]], separator: str, width: int) -> Rows:
    """Yield the rows of CSV. A quotation mark that is never closed costs only its own line."""
    again: deque[tuple[int, str]] = deque()

    def take() -> tuple[int, str] | None:
        return again.popleft() if again else next(lines, None)

    for number, line in iter(take, None):
        cells, further = _cells(line, separator, width), list[tuple[int, str]]()
        while cells is None and len(further) < MOST_LINES_IN_A_ROW:
            following = take()
            if following is None:
                break
            further.append(following)
            if '"' in following[1]:
                cells = _cells(line + "".join(text for _, text in further), separator, width)
            # A line that closes no cell, and is a whole row by itself, is not the rest of this one.
            if width > 1 and len(_cells(following[1], separator, width) or ()) == width:
                break
        if cells is not None and len(cells) == width:
            yield cells
            continue
        again.extendleft(reversed(further))
        if line.strip(f' \t\r\n"{separator}'):
            unclosed = BadLine(line, f"line {number}: a quotation mark is not closed")
            yield unclosed if further or not cells else wrong_count(number, line, len(cells), width)


def _cells(text: str, separator: str, width: int) -> list[str] | None:
    """Split one row. Return None if it ends within a quoted cell, and no cells if its quotes are wrong."""
    if '"' not in text:
        cells = text.rstrip("\r\n").split(separator)
    else:
        # A space may follow a closing quote.
        for attempt in (text, re.sub(f'" +(?=[{separator}\r\n]|$)', '"', text)):
            try:
                (cells,) = csv.reader([attempt], delimiter=separator, skipinitialspace=True, strict=True)
                break
            except csv.Error as error:
                if "end of data" in str(error):
                    return None
        else:
            return []
    # A separator may end each row, though not the header.
    return cells[:width] if not any(cells[width:]) else cells
