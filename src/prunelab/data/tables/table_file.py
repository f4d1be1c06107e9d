"""A CSV, TSV or Parquet file, which DuckDB streams."""

import csv
import glob
import gzip
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import torch

from prunelab.data.tables.options import TableOptions, column_key
from prunelab.errors import PrunelabError, explained, first_line, listing

ROWS_PER_CHUNK = 2**14
SUFFIXES = {".csv", ".tsv", ".txt", ".gz", ".parquet", ".pq"}
MOST_COLUMNS, LONGEST_LINE, MOST_BLANK_LINES = 50_000, 2_000_000, 2**20
NO_DOWNLOADS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


class TableFile:
    """`columns` maps each column's key to an SQL expression for its text. Users' text never enters the SQL."""

    def __init__(self, path: Path, options: TableOptions, quoted: bool = True) -> None:
        self.path, self._quote = path, '"' * quoted
        self._parameters: dict[str, Any] = {"path": glob.escape(str(path.resolve()))}
        self.binary: set[str] = set()
        self.typed = path.suffix.lower() in (".parquet", ".pq")
        self._sifts = False
        names = self._open_parquet() if self.typed else self._open_text(options)
        self.names: dict[str, str] = {}
        self.columns: dict[str, str] = {}
        seen: Counter[str] = Counter()
        for number, name in enumerate(names):
            # A column without a name is a row index, or comes from a separator at the end of each line.
            if key := column_key(name):
                repeat = f".{seen[key]}" if seen[key] else ""
                seen[key] += 1
                self.names[key + repeat], self.columns[key + repeat] = name.strip() + repeat, f"c{number}::VARCHAR"

    def require(self, keys: Sequence[str], remedy: str) -> None:
        if missing := [key for key in keys if key not in self.columns]:
            raise PrunelabError(
                f"{self.path} has no column {listing(missing)}. Its columns are "
                f"{listing(self.names.values(), 12)}. {remedy}"
            )

    def chunks(self, expressions: Sequence[str]) -> Iterator[tuple[int, Any]]:
        """(the number of the first row, counted from 1; an Arrow batch). Rows with no value at all are not rows."""
        first = 1
        with self._query(self._select(expressions)) as result:
            for batch in result.to_arrow_reader(ROWS_PER_CHUNK):
                yield first, batch
                first += len(batch)
        if first == 1:
            raise PrunelabError(f"{self.path} has a header and no rows.")

    def summary(self, expressions: Sequence[str]) -> list[tuple[Any, ...]]:
        with self._query(f"{self._select(expressions)} GROUP BY ALL") as result:
            return list(result.fetchall())

    def _select(self, expressions: Sequence[str]) -> str:
        cells = (f"nullif(trim({column}), '')" for column in self.columns.values())
        filled = f"coalesce({', '.join(cells)}) IS NOT NULL"
        return f"SELECT {', '.join(expressions)} FROM {self._source} WHERE {filled}"

    def _open_parquet(self) -> list[str]:
        source = "read_parquet($path, hive_partitioning = false)"
        with self._query(f"SELECT * FROM {source} LIMIT 0") as result:
            described = result.description
        self._require_few_columns(len(described))
        self.binary = {column_key(name) for name, kind, *_ in described if str(kind) == "BLOB"}
        self._source = f"{source} AS t({', '.join(f'c{number}' for number in range(len(described)))})"
        return ["" if name.startswith("__index_level_") else name for name, *_ in described]

    def _open_text(self, options: TableOptions) -> list[str]:
        zipped, encoding = self.path.suffix.lower() == ".gz", options.encoding
        remedy = "Save it as UTF-8, or name its encoding with --encoding latin-1 or utf-16."
        with (
            explained(f"Cannot read {self.path}", remedy),
            (gzip.open if zipped else open)(
                self.path, "rt", encoding=encoding.replace("8", "8-sig"), newline=""
            ) as stream,
        ):
            lines = list(islice(iter(lambda: stream.readline(LONGEST_LINE), ""), 50))
        if any(len(line) == LONGEST_LINE for line in lines):
            raise PrunelabError(f"{self.path} has a line of {LONGEST_LINE:,} characters or more, which is the limit.")
        # Before DuckDB looks for the separator, which takes much memory for each column.
        self._require_few_columns(1 + max((line.count(mark) for line in lines for mark in ",;\t|"), default=0))
        if any("\0" in line for line in lines):
            raise PrunelabError(f"Cannot read {self.path}: it is not text in {encoding}. {remedy}")
        if not "".join(lines).strip():
            raise PrunelabError(f"{self.path} is empty.")
        self._parameters |= {"encoding": encoding, "compression": "gzip" if zipped else "none", "quote": self._quote}
        dialect = (
            "$path, encoding = $encoding, compression = $compression, quote = $quote, escape = $quote, comment = ''"
        )
        # DuckDB would take the first line break for the file's, even one inside a cell.
        if ending := re.search(r"\r\n?|\n", re.sub(r'"[^"]*"', "", "".join(lines))):
            self._parameters["ending"] = ending[0].encode("unicode_escape").decode()
            dialect += ", new_line = $ending"
        lenient = "all_varchar = true, null_padding = true, ignore_errors = true, sample_size = 200"
        with self._query(f"SELECT Delimiter FROM sniff_csv({dialect}, {lenient})") as result:
            ((separator,),) = result.fetchall()
        # Only tab-separated text goes without quoting, and a sentence may hold the other separators.
        separator = separator if self._quote else "\t"
        # The header is the first line that is nearly full; a title above it has one cell or few.
        with explained(f"Cannot read {self.path} as a table"):
            rows = list(
                csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_MINIMAL if self._quote else csv.QUOTE_NONE)
            )
        filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
        skip = next(number for number, count in enumerate(filled) if count > max(filled) / 2)
        if not options.has_header:
            # A row with many empty cells is still a row.
            skip = next(number for number, row in enumerate(rows) if filled[number] and len(row) == len(rows[skip]))
        names = self._column_names(rows[skip], skip + 1, options)
        self._parameters |= {"separator": separator, "skip": skip, "header": options.has_header}
        columns = ", ".join(f"c{number}: 'VARCHAR'" for number in range(len(names)))
        self._source = (
            f"read_csv({dialect}, auto_detect = false, header = $header, delim = $separator, skip = $skip, "
            f"columns = {{{columns}}}, hive_partitioning = false, store_rejects = true, "
            f"rejects_limit = {MOST_BLANK_LINES})"
        )
        self._sifts = True
        return names

    def _require_few_columns(self, count: int) -> None:
        if count > MOST_COLUMNS:
            raise PrunelabError(f"{self.path} has {count:,} columns, and the limit is {MOST_COLUMNS:,}.")

    def _column_names(self, cells: list[str], line: int, options: TableOptions) -> list[str]:
        if not options.has_header:
            if options.columns and len(options.columns) != len(cells):
                raise PrunelabError(
                    f"--columns has {len(options.columns)} names, and {self.path} has {len(cells)} columns."
                )
            return list(options.columns) or [f"column{number + 1}" for number in range(len(cells))]
        numbers = sum(bool(re.fullmatch(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?\s*", cell, re.I)) for cell in cells)
        if numbers >= len(cells) / 2 and not any(column_key(cell) == (options.label or "label") for cell in cells):
            raise PrunelabError(
                f"{self.path} has no header: line {line} holds numbers. Add --no-header, or name the columns with "
                "--columns. If that line is the header, name the column with the classes with --label."
            )
        return cells

    @contextmanager
    def _query(self, sql: str) -> Iterator[Any]:
        config: dict[str, Any] = NO_DOWNLOADS | {"threads": torch.get_num_threads(), "temp_directory": ""}
        try:
            with closing(duckdb.connect(config=config)) as connection:
                yield connection.sql(sql, params=self._parameters)
                if self._sifts:
                    self._require_only_blanks_skipped(connection)
        except (duckdb.Error, OSError) as error:
            raise PrunelabError(self._explain(error)) from error

    def _require_only_blanks_skipped(self, connection: Any) -> None:
        """DuckDB sets aside the lines that do not fit the header. One of only spaces or separators is an empty row."""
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
                "INVALID ENCODING": "it is not UTF-8. Save the file as UTF-8, or add --encoding latin-1",
                "UNQUOTED VALUE": "a quotation mark is not closed",
            }
            raise PrunelabError(f"{self.path}, line {line}: {causes.get(kind, message.strip().rstrip('.'))}.")
        if connection.sql("SELECT count(*) FROM reject_errors").fetchall()[0][0] >= MOST_BLANK_LINES:
            raise PrunelabError(f"{self.path} has more lines of only spaces than can be checked. Remove them.")

    def _explain(self, error: Exception) -> str:
        if "sniffing" in str(error) or "invalid state" in str(error):
            return f"Cannot read {self.path} as a table. Check that all its lines end alike, and its quotation marks."
        return f"Cannot read {self.path}: {first_line(error)}. The file may be truncated."
