"""The tables in a folder, or those that match a pattern, or several by name, as one source of rows."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from prunelab.data.tables.chunks import Chunk, Source
from prunelab.data.tables.table_file import SUFFIXES
from prunelab.support.errors import PrunelabError
from prunelab.support.output_paths import named_in

# These may lie beside the tables. A folder with any other file holds another kind of data.
NOTES = {".txt", ".md", ".pdf", ".html", ".names", ".md5"}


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
    if len(names := named_in(path)) == 1:
        found = glob.glob(str(path), recursive=True)  # noqa: PTH207
        return in_natural_order([file for file in map(Path, found) if file.is_file()])
    files = {name: table_files(name) or matching(name) or [name] for name in names}
    for name, own in files.items():
        if not all(file.is_file() for file in own):
            raise PrunelabError(f"There is no table or capture at {name}, and only those can be joined. Give one.")
    return list(dict.fromkeys(chain.from_iterable(files.values())))


def table_files(path: Path) -> list[Path]:
    if not is_folder(path):
        tables = list(filter(is_table, found := matching(path) or [path]))
        if tables and len(named_in(path)) > 1 and (others := [file for file in found if file not in tables]):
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
