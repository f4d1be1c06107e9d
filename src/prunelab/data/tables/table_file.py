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
NO_DOWNLOADS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}


class TableFile:
    """`columns` maps each column's key to an SQL expression for its text. Users' text never enters the SQL."""

    def __init__(self, path: Path, options: TableOptions) -> None:
        self.path = path
        self._parameters: dict[str, Any] = {"path": glob.escape(str(path.resolve()))}
        self.binary: set[str] = set()
        self.typed = path.suffix.lower() in (".parquet", ".pq")
        names = self._open_parquet() if self.typed else self._open_text(options.encoding, options.label or "label")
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
        # Empty cells are read as NULL.
        filled = f"coalesce({', '.join(self.columns.values())}) IS NOT NULL"
        return f"SELECT {', '.join(expressions)} FROM {self._source} WHERE {filled}"

    def _open_parquet(self) -> list[str]:
        source = "read_parquet($path, hive_partitioning = false)"
        with self._query(f"SELECT * FROM {source} LIMIT 0") as result:
            described = result.description
        self.binary = {column_key(name) for name, kind, *_ in described if str(kind) == "BLOB"}
        self._source = f"{source} AS t({', '.join(f'c{number}' for number in range(len(described)))})"
        return ["" if name.startswith("__index_level_") else name for name, *_ in described]

    def _open_text(self, encoding: str, label: str) -> list[str]:
        zipped = self.path.suffix.lower() == ".gz"
        remedy = "Save it as UTF-8, or name its encoding with --encoding latin-1 or utf-16."
        with (
            explained(f"Cannot read {self.path}", remedy),
            (gzip.open if zipped else open)(self.path, "rt", encoding=encoding.replace("8", "8-sig")) as stream,
        ):
            lines = list(islice(stream, 50))
        if not "".join(lines).strip():
            raise PrunelabError(f"{self.path} is empty.")
        self._parameters |= {"encoding": encoding, "compression": "gzip" if zipped else "none"}
        dialect = "$path, encoding = $encoding, compression = $compression, quote = '\"', escape = '\"', comment = ''"
        lenient = "all_varchar = true, null_padding = true, ignore_errors = true, sample_size = 200"
        with self._query(f"SELECT Delimiter FROM sniff_csv({dialect}, {lenient})") as result:
            ((separator,),) = result.fetchall()
        # The header is the first line that is nearly full; a title above it has one cell or few.
        rows = [next(csv.reader([line], delimiter=separator), []) for line in lines]
        filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
        skip = next(number for number, count in enumerate(filled) if count > max(filled) / 2)
        names = rows[skip]
        numbers = sum(bool(re.fullmatch(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?\s*", name, re.I)) for name in names)
        if numbers >= len(names) / 2 and not any(column_key(name) == label for name in names):
            raise PrunelabError(f"{self.path} has no header: line {skip + 1} holds numbers. Add the columns' names.")
        self._parameters |= {"separator": separator, "skip": skip}
        columns = ", ".join(f"c{number}: 'VARCHAR'" for number in range(len(names)))
        self._source = (
            f"read_csv({dialect}, auto_detect = false, header = true, delim = $separator, skip = $skip, "
            f"columns = {{{columns}}}, hive_partitioning = false)"
        )
        return names

    @contextmanager
    def _query(self, sql: str) -> Iterator[Any]:
        config: dict[str, Any] = NO_DOWNLOADS | {"threads": torch.get_num_threads(), "temp_directory": ""}
        try:
            with closing(duckdb.connect(config=config)) as connection:
                yield connection.sql(sql, params=self._parameters)
        except (duckdb.Error, OSError) as error:
            raise PrunelabError(self._explain(error)) from error

    def _explain(self, error: Exception) -> str:
        line = re.search(r"CSV Error on Line: (\d+)", str(error))
        if "sniffing" in str(error):
            return f"Cannot read {self.path} as a table. Check that all its lines end alike, and its quotation marks."
        if line is None:
            return f"Cannot read {self.path}: {first_line(error)}. The file may be truncated."
        if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", str(error)):
            short = int(counts[2]) < int(counts[1])
            cause = f"the row has {counts[2] if short else 'too many'} cells, and the header has {counts[1]}"
        elif "unicode" in str(error):
            cause = "it is not UTF-8. Save the file as UTF-8, or add --encoding latin-1"
        elif "quote" in str(error):
            cause = "a quotation mark is not closed"
        else:
            cause = str(error).split("\nPossible")[0].strip().splitlines()[-1].rstrip(".")
        return f"{self.path}, line {line[1]}: {cause}."
