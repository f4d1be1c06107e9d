"""Where rows come from: the files that a path stands for, streams, and the registry of special sources.

Whatever no registered `FileFormat` or `TableLayout` claims is read as a general table.
"""

import glob
import os
import queue
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar

from prunelab.data.tables.chunks import Chunk, Source
from prunelab.data.tables.options import TableOptions
from prunelab.data.tables.table_file import ROWS_PER_CHUNK, SUFFIXES, TableFile
from prunelab.support.errors import PrunelabError, listing
from prunelab.support.output_paths import named_in

Item = TypeVar("Item")

# These register their sources when they are imported. That is done on first use, so that the same file is read the same
# way whichever part of prunelab a process has imported.
REGISTERING_MODULES = ("prunelab.intrusion.packet_sources",)
# These may lie beside the tables. A folder with any other file holds another kind of data.
NOTES = {".txt", ".md", ".pdf", ".html", ".names", ".md5"}
PASS = "Check `--pass|pass_columns=`."


class NoLabelsError(PrunelabError):
    """The rows have no labels: a table lacks the column, or a file its folder."""


class TableSource(Source, Protocol):
    def faults(self) -> dict[int, str]:
        """Return what is wrong with each row, by its number, that `chunks` would refuse."""


@dataclass(frozen=True)
class FileFormat:
    """Files of rows that are not tables."""

    # Its files among those that a path stands for.
    files: Callable[[Path], list[Path]]
    # (options, whether this reading decides what is left out) -> the options, checked and filled in.
    completed: Callable[[TableOptions, bool], TableOptions]
    # (path, options, whether labels are needed)
    open: Callable[[Path, TableOptions, bool], Source]
    # The four bytes that a stream of it may start with, and its reader of (stream, the stream's name, options).
    magic: Collection[bytes]
    piped: Callable[[IO[bytes], Path, TableOptions], Iterator[Chunk]]
    # The columns that it passes on with rows that need no labels, whether they are asked for or not.
    passes: tuple[str, ...] = ()

    def require_passed(self, keys: Collection[str], path: Path) -> None:
        missing = [key for key in keys if key not in self.passes]
        if missing:
            raise PrunelabError(f"{path} has no column {listing(missing)}. It has {listing(self.passes, 12)}. {PASS}")


@dataclass(frozen=True)
class TableLayout:
    """Tables whose columns have a fixed meaning."""

    matches: Callable[[TableFile], bool]
    # As for a `FileFormat`.
    completed: Callable[[TableOptions, bool], TableOptions]
    # (table, the label's column if it has one, options)
    open: Callable[[TableFile, str | None, TableOptions], TableSource]
    # By these a stream's header and its row of units are found.
    columns: tuple[str, ...]
    numeric: tuple[str, ...]


_SOURCES: list[FileFormat | TableLayout] = []


def register_source(source: FileFormat | TableLayout) -> None:
    _SOURCES.append(source)


def registered(kind: type[Item]) -> list[Item]:
    for module in REGISTERING_MODULES:
        import_module(module)
    return [source for source in _SOURCES if isinstance(source, kind)]


def format_at(path: Path) -> FileFormat | None:
    return next((each for each in registered(FileFormat) if each.files(path)), None)


def layout_of(table: TableFile) -> TableLayout | None:
    return next((each for each in registered(TableLayout) if each.matches(table)), None)


def row_files(path: Path) -> list[Path]:
    """Return the files of rows that a path stands for: those of a registered format, or else its tables."""
    file_format = format_at(path)
    return file_format.files(path) if file_format else table_files(path)


def in_natural_order(files: list[Path]) -> list[Path]:
    """Sort by name, with the numbers that end the names as numbers: b.pcap2 comes before b.pcap10."""
    last_number = re.compile(r"\d+(?=(\.gz)?$)")
    return sorted(files, key=lambda file: file.with_name(last_number.sub(lambda n: n[0].zfill(20), file.name)))


def is_ignored(file: Path) -> bool:
    return file.name.startswith(".") or file.suffix.lower() in NOTES


def is_folder(path: Path) -> bool:
    """Test as Path.is_dir does, but without an error for joined names, which may be too long for a path."""
    return os.path.isdir(path)  # noqa: PTH112


def is_table(file: Path) -> bool:
    return file.is_file() and file.suffix.lower() in SUFFIXES and "-ubyte" not in file.name


def matching(path: Path) -> list[Path]:
    """Return the files that a glob pattern or several joined names stand for. A path that exists is neither."""
    if os.path.exists(path):  # noqa: PTH110
        return []
    names = named_in(path)
    if len(names) == 1:
        found = glob.glob(str(path), recursive=True)  # noqa: PTH207
        return in_natural_order([file for file in map(Path, found) if file.is_file()])
    files = {name: table_files(name) or matching(name) or [name] for name in names}
    for name, own in files.items():
        if not all(file.is_file() for file in own):
            raise PrunelabError(f"There is no table or capture at {name}, and only those can be joined. Give one.")
    return list(dict.fromkeys(chain.from_iterable(files.values())))


def table_files(path: Path) -> list[Path]:
    if not is_folder(path):
        found = matching(path) or [path]
        tables = list(filter(is_table, found))
        others = [file for file in found if file not in tables] if len(named_in(path)) > 1 else []
        if tables and others:
            raise PrunelabError(f"{others[0]} is not a table, as {tables[0]} is. Name files of one kind.")
        return tables
    files = [file for file in path.iterdir() if not is_ignored(file)]
    return in_natural_order(files) if all(map(is_table, files)) else []


class Joined:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources

    def chunks(self) -> Iterator[Chunk]:
        return chain.from_iterable(source.chunks() for source in self._sources)

    def label_counts(self) -> Counter[str | None]:
        return sum((source.label_counts() for source in self._sources), Counter())


class WithPassed:
    """A source of these tables' rows, whose chunks also have the cells of some columns, as they are written."""

    def __init__(self, source: Source, tables: Sequence[TableFile], keys: Sequence[str]) -> None:
        self._source, self._tables, self._keys = source, tables, keys

    def chunks(self) -> Iterator[Chunk]:
        rows = self._rows()
        for chunk in self._source.chunks():
            columns = zip(*islice(rows, len(chunk.numbers)), strict=True)
            yield replace(chunk, passed=dict(zip(self._keys, columns, strict=True)))

    def label_counts(self) -> Counter[str | None]:
        return self._source.label_counts()

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for table in self._tables:
            for _, batch in table.chunks([f"trim(coalesce({table.columns[key]}, ''))" for key in self._keys]):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def then_closed(items: Iterable[Item], stream: IO[Any]) -> Iterator[Item]:
    with stream:
        yield from items


def arriving_batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Yield lists of the items that have arrived so far. An error is raised after the items before it."""
    waiting: queue.Queue[Item | Exception] = queue.Queue(ROWS_PER_CHUNK)

    def read() -> None:
        try:
            for item in items:
                waiting.put(item)
            waiting.put(StopIteration())
        except Exception as error:
            waiting.put(error)

    threading.Thread(target=copy_context().run, args=[read], daemon=True).start()
    while True:
        arrived = [waiting.get()]
        with suppress(queue.Empty):
            while len(arrived) < ROWS_PER_CHUNK:
                arrived.append(waiting.get_nowait())
        batch = [each for each in arrived if not isinstance(each, Exception)]
        if batch:
            yield batch
        last = arrived[-1]
        if isinstance(last, StopIteration):
            return
        if isinstance(last, Exception):
            raise last
