"""A table of text or a Parquet file, which DuckDB streams."""

import codecs
import csv
import glob
import gzip
import os
import re
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import duckdb
import pyarrow as pa
import torch

from prunelab.data.tables.formats import Declared, Format, declared_types, format_of, json_rows, without_bad_lines
from prunelab.data.tables.header import NO_NUMBER as NO_NUMBER
from prunelab.data.tables.header import (
    SEPARATORS,
    UNITS_LEFT_OUT,
    Header,
    find_header,
    first_row_as_header,
    starts_with_units,
)
from prunelab.data.tables.options import TableOptions, column_key
from prunelab.support.console import note
from prunelab.support.errors import PrunelabError, explained, first_line, listing
from prunelab.support.files import scratch_folder

# DuckDB reads CSV in UTF-8 whose lines all end alike. Any other table of text is first copied into that form.

LONGEST_LINE, FIRST_LINES, BLOCK_BYTES = 2_000_000, 50, 2**22
TOO_LONG = f"a line of {LONGEST_LINE:,} characters or more, which is the limit"
OTHER_ENCODING = "Name its encoding with `--encoding`, such as cp1252, latin-1 or utf-16."


class NoRowsError(PrunelabError):
    """A table has nothing below its header, or nothing at all."""


def open_maybe_gzipped(path: Path, mode: str, **settings: Any) -> IO[Any]:
    stream: Any = (gzip.open if path.suffix.lower() == ".gz" else open)(path, mode, **settings)
    return stream  # type: ignore[no-any-return]


def lines_of(path: Path, encoding: str) -> Iterator[str]:
    """Yield lines with their endings, and without the byte order mark that each of several joined files may bring."""
    with explained(f"Cannot read {path}"), open_maybe_gzipped(path, "rt", encoding=encoding, newline="") as stream:
        try:
            for line in iter(partial(stream.readline, LONGEST_LINE), ""):
                if len(line) == LONGEST_LINE:
                    raise PrunelabError(f"{path} has {TOO_LONG}.")
                yield line.removeprefix("\ufeff")
        except UnicodeError as error:
            raise not_text(path, encoding) from error


def first_lines(path: Path, encoding: str) -> list[str]:
    lines = list(islice(lines_of(path, encoding), FIRST_LINES))
    require_no_nul(path, lines, encoding)
    if not "".join(lines).strip():
        raise NoRowsError(f"{path} is empty.")
    return lines


def require_no_nul(path: Path, lines: list[str], encoding: str) -> None:
    """Refuse a NUL, which is how UTF-16 and binary files look in most encodings."""
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise PrunelabError(f"{not_text(path, encoding)} If that is right, remove the NUL from line {number}.")


def not_text(path: Path, encoding: str) -> PrunelabError:
    return PrunelabError(f"Cannot read {path}: it is not text in {encoding}. {OTHER_ENCODING}")


def is_tidy(path: Path, encoding: str) -> bool:
    """Return whether DuckDB can read the file as it is: in UTF-8, with one kind of line ending."""
    if codecs.lookup(encoding).name != "utf-8":
        return False
    feeds = returns = pairs = 0
    with explained(f"Cannot read {path}", "The file may be truncated."), open_maybe_gzipped(path, "rb") as stream:
        # A block ends with a line, so that no pair is parted.
        while block := stream.read(BLOCK_BYTES) + stream.readline(LONGEST_LINE):
            feeds += block.count(b"\n")
            returns += block.count(b"\r")
            pairs += block.count(b"\r\n")
    return not (feeds and returns) or feeds == returns == pairs


def write_tidy(path: Path, encoding: str, kind: Format | None, decodes: bool, is_quoted: bool, copy: Path) -> None:
    """Copy a table as CSV in UTF-8, with one kind of line ending. A line break in a quoted cell stays as it is."""
    remedy = "Make room, or name another place in TMPDIR."
    with (
        explained(f"Cannot write a copy of {path} to read", remedy),
        copy.open("w", encoding="utf-8", errors="replace", newline="") as out,
    ):
        if kind:
            rows = kind(path, partial(lines_of, path, encoding), decodes)
            csv.writer(out).writerows(without_bad_lines(path, rows))
            return
        is_within = False
        for line in lines_of(path, encoding):
            is_within ^= is_quoted and line.count('"') % 2 == 1
            out.write(line if is_within else line.rstrip("\r\n") + "\n")


ROWS_PER_CHUNK = 2**14
SUFFIXES = {".csv", ".tsv", ".txt", ".gz", ".parquet", ".pq", ".log", ".labeled", ".arff", ".jsonl", ".ndjson", ".json"}
# Unicode's space separators.
TRIMMED = " \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
MOST_COLUMNS, MOST_BLANK_LINES = 50_000, 2**20
NO_DOWNLOADS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


@cache
def _database(threads: int, process: int) -> duckdb.DuckDBPyConnection:
    """Open an empty database, which takes longer than most queries. A forked `process` lacks its parent's threads."""
    settings = {"threads": threads, "temp_directory": "", "enable_external_file_cache": False}
    config: dict[str, Any] = NO_DOWNLOADS | settings
    return duckdb.connect(config=config)


class TableFile:
    """A table that is queried through DuckDB. Users' text never enters the SQL: it goes in as parameters."""

    def __init__(
        self,
        path: Path,
        options: TableOptions,
        quoted: bool = True,
        remembered: TableOptions | None = None,
        known: Collection[str] = (),
    ) -> None:
        """Open the file. `known` are the keys of columns that it should have, which help to find its header."""
        self._set_defaults(path)
        self._quote = '"' * quoted
        self._parameters["path"] = glob.escape(str(path.resolve()))
        self.typed = path.suffix.lower() in (".parquet", ".pq")
        self._name_columns(self._open_parquet() if self.typed else self._open_text(options, remembered, known))

    def _set_defaults(self, path: Path) -> None:
        self.path = path
        self.kind: Format | None = None  # None for CSV and Parquet
        self.typed = False
        self.binary: set[str] = set()
        self._types: list[Declared | None] = []
        # Rows that are no data wherever they stand: the header, and any row of units.
        self._no_data: list[list[str]] = []
        self._parameters: dict[str, Any] = {}
        self._has_rejects = False

    def _name_columns(self, names: list[str]) -> None:
        self.declared: dict[str, Declared] = {}  # by column key, for the columns whose type the file gives
        self.names: dict[str, str] = {}  # by column key: the name as written
        self.columns: dict[str, str] = {}  # by column key: an SQL expression for its text
        self.places: dict[str, int] = {}  # by column key: its index in a row
        seen: Counter[str] = Counter()
        for number, name in enumerate(names):
            # A column without a name is a row index, or comes from a separator at the end of each line.
            key = column_key(name)
            if key:
                repeat = f".{seen[key]}" if seen[key] else ""
                seen[key] += 1
                self.names[key + repeat], self.columns[key + repeat] = name.strip() + repeat, f"c{number}::VARCHAR"
                self.places[key + repeat] = number
                if number < len(self._types) and (declared := self._types[number]):
                    self.declared[key + repeat] = declared

    def assume_missing(self, keys: Collection[str]) -> None:
        """Add the columns that JSON Lines lacks as missing values, since JSON leaves out what is missing."""
        if self.kind is json_rows and self.columns.keys() & keys:
            for key in set(keys) - self.columns.keys():
                self.names[key], self.columns[key] = key, "NULL::VARCHAR"

    def require(self, keys: Sequence[str], remedy: str, error: type[PrunelabError] = PrunelabError) -> None:
        missing = [key for key in keys if key not in self.columns]
        if missing:
            raise error(
                f"{self.path} has no column {listing(missing)}. Its columns are "
                f"{listing(self.names.values(), 12)}. {remedy}"
            )

    def chunks(self, expressions: Sequence[str]) -> Iterator[tuple[int, Any]]:
        """Yield (the first row's number from 1, an Arrow batch). Rows with no value at all are skipped."""
        first = 1
        with self._query(self._select(expressions)) as result:
            for batch in result.to_arrow_reader(ROWS_PER_CHUNK):
                yield first, batch
                first += len(batch)
        if first == 1:
            raise NoRowsError(f"{self.path} has a header and no rows.")

    def value_counts(self, expression: str) -> Counter[str | None]:
        with self._query(f"{self._select([expression, 'count(*)'])} GROUP BY ALL") as result:
            return Counter(dict(result.fetchall()))

    def by_cell(self, listed: str, count: int, aggregates: Sequence[str]) -> list[tuple[Any, ...]]:
        """Return (index, *aggregates) for each of the `count` columns in an SQL list. An aggregate calls a cell `x`."""
        cells = self._select([f"unnest({listed}) AS x", f"unnest(range({count})) AS place"])
        with self._query(f"SELECT place, {', '.join(aggregates)} FROM ({cells}) GROUP BY place") as result:
            return list(result.fetchall())

    def _select(self, expressions: Sequence[str]) -> str:
        first, *others = (f"nullif(trim({each}), '')" for each in (*islice(self.columns.values(), 1), self._joined("")))
        conditions = [f"coalesce({', '.join([first, *others])}) IS NOT NULL"]
        for number, cells in enumerate(self._no_data):
            # One cell tells for most rows, and is quick.
            place = next(place for place, cell in enumerate(cells) if cell.strip())
            own = _normalised(f"c{place}", is_row=False)
            given = _normalised(f"$probe{number}", is_row=False)
            whole = f"{_normalised(self._joined(','))} <> {_normalised(f'$row{number}')}"
            conditions.append(f"CASE WHEN {own} = {given} THEN {whole} ELSE true END")
        return f"SELECT {', '.join(expressions)} FROM {self._source} WHERE {' AND '.join(conditions)}"

    def _joined(self, separator: str) -> str:
        """Return SQL that joins a row's cells that are not NULL."""
        return f"concat_ws('{separator}', {', '.join(self.columns.values()) or 'NULL'})"

    def _open_parquet(self) -> list[str]:
        source = "read_parquet($path, hive_partitioning = false)"
        with self._query(f"SELECT * FROM {source} LIMIT 0") as result:
            described = result.description
        self._require_few_columns(len(described))
        self.binary = {column_key(name) for name, kind, *_ in described if str(kind) == "BLOB"}
        self._types = ["time" if str(kind).startswith(("TIME", "DATE")) else None for _, kind, *_ in described]
        self._source = f"{source} AS t({', '.join(f'c{number}' for number in range(len(described)))})"
        return ["" if name.startswith("__index_level_") else name for name, *_ in described]

    def _open_text(self, options: TableOptions, remembered: TableOptions | None, known: Collection[str]) -> list[str]:
        """Find the dialect and the header, and return the column names. A file without one gets the `remembered`."""
        file, lines = self.path, first_lines(self.path, options.encoding)
        self.kind = format_of(lines) if self._quote else None
        self._types = declared_types(self.kind, lines_of(file, options.encoding))
        if self.kind or not is_tidy(file, options.encoding):
            stack = ExitStack()
            weakref.finalize(self, stack.close)
            file = stack.enter_context(scratch_folder()) / "table.csv"
            write_tidy(self.path, options.encoding, self.kind, options.rules > 1, bool(self._quote), file)
            lines = list(islice(lines_of(file, "utf-8"), FIRST_LINES))
            if not "".join(lines).strip():
                raise NoRowsError(f"{self.path} has no columns.")
        # Before DuckDB looks for the separator, which takes much memory for each column.
        self._require_few_columns(1 + max((line.count(mark) for line in lines for mark in SEPARATORS), default=0))
        compression = "gzip" if file.suffix.lower() == ".gz" else "none"
        self._parameters |= {"path": glob.escape(str(file.resolve())), "compression": compression, "quote": self._quote}
        dialect = "$path, compression = $compression, quote = $quote, escape = $quote, comment = ''"
        # DuckDB would take the first line break for the file's, even one inside a cell.
        ending = re.search(r"\r\n?|\n", re.sub(r'"[^"]*"', "", "".join(lines)))
        if ending:
            self._parameters["ending"] = ending[0].encode("unicode_escape").decode()
            dialect += ", new_line = $ending"
        if self.kind:
            header = first_row_as_header(self.path, lines)
        else:
            separator = partial(self._sniffed_separator, dialect)
            header = find_header(self.path, lines, options, separator, known, remembered, bool(self._quote))
        names = header.names
        self._skip_repeated_headers(header, options)
        self._parameters |= {"separator": header.separator, "skip": header.skip, "header": not header.given}
        columns = ", ".join(f"c{number}: 'VARCHAR'" for number in range(len(names)))
        self._source = (
            f"read_csv({dialect}, auto_detect = false, header = $header, delim = $separator, skip = $skip, "
            f"columns = {{{columns}}}, hive_partitioning = false, store_rejects = true, "
            f"rejects_limit = {MOST_BLANK_LINES})"
        )
        self._has_rejects = True
        return names

    def _sniffed_separator(self, dialect: str) -> str:
        if not self._quote:
            # Only tab-separated text goes without quoting, and a sentence may hold the other separators.
            return "\t"
        lenient = "all_varchar = true, null_padding = true, ignore_errors = true, sample_size = 200"
        with self._query(f"SELECT Delimiter FROM sniff_csv({dialect}, {lenient})") as result:
            ((separator,),) = result.fetchall()
        return str(separator)

    def _skip_repeated_headers(self, header: Header, options: TableOptions) -> None:
        """Mark the header, and any row of units below it, to be skipped wherever joined files repeat them."""
        names = header.names
        self._no_data = [names] * bool(options.header or options.columns or self.kind)
        if not header.given and not self.kind and starts_with_units(header):
            note(f"{self.path}: {UNITS_LEFT_OUT}")
            self._no_data.append(header.body[0])
        for number, cells in enumerate(self._no_data):
            named = [cell for cell, name in zip(cells, names, strict=True) if column_key(name)]
            self._parameters |= {f"probe{number}": next(filter(str.strip, cells)), f"row{number}": ",".join(named)}

    def _require_few_columns(self, count: int) -> None:
        if count > MOST_COLUMNS:
            raise PrunelabError(f"{self.path} has {count:,} columns, and the limit is {MOST_COLUMNS:,}.")

    @contextmanager
    def _query(self, sql: str) -> Iterator[Any]:
        try:
            with closing(_database(torch.get_num_threads(), os.getpid()).cursor()) as connection:
                yield self._run(connection, sql)
                if self._has_rejects:
                    self._require_only_blanks_skipped(connection)
        except (duckdb.Error, OSError) as error:
            # An internal error leaves a database unusable.
            _database.cache_clear()
            raise PrunelabError(self._explain(error)) from error

    def _run(self, connection: Any, sql: str) -> Any:
        return connection.sql(sql, params=self._parameters)

    def _require_only_blanks_skipped(self, connection: Any) -> None:
        """Raise for a line that DuckDB rejected, unless it has only spaces or separators, and so is an empty row."""
        skipped = connection.sql(
            "SELECT line, error_type, error_message FROM reject_errors "
            "WHERE trim(csv_line, $blanks) <> '' ORDER BY line, column_idx LIMIT 1",
            params={"blanks": ' \t\r\n"' + self._parameters["separator"]},
        )
        for line, kind, message in skipped.fetchall():
            counts = re.search(r"Columns: (\d+) Found: (\d+)", message) or "???"
            causes = {
                "MISSING COLUMNS": f"the row has {counts[2]} cells, and the header has {counts[1]}",
                "TOO MANY COLUMNS": f"the row has too many cells, and the header has {counts[1]}",
                "INVALID ENCODING": f"it is not text in utf-8. {OTHER_ENCODING.rstrip('.')}",
                "UNQUOTED VALUE": "a quotation mark is not closed",
            }
            raise PrunelabError(f"{self.path}, line {line}: {causes.get(kind, message.strip().rstrip('.'))}.")
        if connection.sql("SELECT count(*) FROM reject_errors").fetchall()[0][0] >= MOST_BLANK_LINES:
            raise PrunelabError(f"{self.path} has more lines of only spaces than can be checked. Remove them.")

    def _explain(self, error: Exception) -> str:
        if "sniffing" in str(error) or "invalid state" in str(error):
            return f"Cannot read {self.path} as a table. Check its quotation marks."
        return f"Cannot read {self.path}: {first_line(error)}. The file may be truncated."


class TableInMemory(TableFile):
    """Rows of text that have been split into cells already. Every one of them is a row, even if it is empty."""

    def __init__(self, path: Path, kind: Format | None, names: list[str], rows: Sequence[Sequence[str]]) -> None:
        self._set_defaults(path)
        self.kind = kind
        self._name_columns(names)
        self.rows = rows

    def cells(self, key: str) -> list[str]:
        """Return a column's texts, as DuckDB's `trim` leaves them."""
        return [row[self.places[key]].strip(TRIMMED) for row in self.rows]

    @cached_property
    def _arrow(self) -> pa.Table:
        columns = (pa.array(cells, pa.large_string()) for cells in zip(*self.rows, strict=True))
        return pa.table({f"c{number}": column for number, column in enumerate(columns)})

    def _select(self, expressions: Sequence[str]) -> str:
        return f"SELECT {', '.join(expressions)} FROM arrived"

    def _run(self, connection: Any, sql: str) -> Any:
        return connection.register("arrived", self._arrow).sql(sql)


def _normalised(text: str, is_row: bool = True) -> str:
    """Return SQL for a cell in lower case, without outer spaces or a byte order mark; for a row, without any."""
    if is_row:
        return f"lower(translate({text}, ' ,\"' || chr(65279), ''))"
    return f"lower(trim({text}, ' \"' || chr(65279)))"
