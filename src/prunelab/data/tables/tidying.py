"""DuckDB reads CSV in UTF-8 whose lines all end alike. Any other table of text is first copied into that form."""

import codecs
import csv
import gzip
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from prunelab.data.tables.formats import Format, without_bad_lines
from prunelab.errors import PrunelabError, explained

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
