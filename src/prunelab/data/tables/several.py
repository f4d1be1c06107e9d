"""The tables in a folder, or those that match a pattern, as one source of rows."""

import glob
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from prunelab.data.tables.chunks import Chunk, Source
from prunelab.data.tables.table_file import SUFFIXES

# These may lie beside the tables. A folder with any other file holds another kind of data.
NOTES = {".txt", ".md", ".pdf", ".html", ".names", ".md5"}


def in_natural_order(files: list[Path]) -> list[Path]:
    """By name, with the numbers that end the names as numbers: b.pcap2 comes before b.pcap10."""
    return sorted(
        files, key=lambda file: file.with_name(re.sub(r"\d+(?=(\.gz)?$)", lambda n: n[0].zfill(20), file.name))
    )


def is_table(file: Path) -> bool:
    return file.is_file() and file.suffix.lower() in SUFFIXES and "-ubyte" not in file.name


def matching(path: Path) -> list[Path]:
    """The files that a pattern stands for. A path that exists is no pattern."""
    names = [] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    return in_natural_order([file for file in map(Path, names) if file.is_file()])


def table_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [file for file in matching(path) or [path] if is_table(file)]
    files = [file for file in path.iterdir() if not file.name.startswith(".") and file.suffix.lower() not in NOTES]
    return in_natural_order(files) if all(map(is_table, files)) else []


class Joined:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources

    def chunks(self) -> Iterator[Chunk]:
        return chain.from_iterable(source.chunks() for source in self._sources)

    def label_counts(self) -> Counter[str | None]:
        return sum((source.label_counts() for source in self._sources), Counter())
