"""Tables that are not CSV: Zeek's logs, JSON Lines and ARFF. Each becomes rows of text, with the header first.

A line that cannot be read is yielded as a `BadLine`, since a file stops there and a stream goes on.
"""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import arff

from prunelab.support.errors import PrunelabError, first_line

Item = TypeVar("Item")


@dataclass(frozen=True)
class BadLine:
    """A line that is meant as a row, and is none."""

    text: str
    fault: str  # starts with the line's number


Rows: TypeAlias = Iterator[list[str] | BadLine]
# Gives the file's lines, from the start each time.
Lines: TypeAlias = Callable[[], Iterable[str]]
# The flag is whether escapes and comments are decoded, which they were not for models of the first releases.
Format: TypeAlias = Callable[[Path, Lines, bool], Rows]
# What a file's own header says that a column holds.
Declared: TypeAlias = Literal["time", "address", "category"]

ZEEK_TYPES: dict[str, Declared] = {"time": "time", "addr": "address", "subnet": "address", "enum": "category"}
ZEEK_MARKS = {"#separator": "\t", "#set_separator": ",", "#unset_field": "-", "#empty_field": "(empty)"}
ZEEK_ESCAPE = re.compile(rb"\\(\\|x[0-9a-fA-F]{2})")
# Zeek's JSON leaves these escaped too, as it does bytes that are not UTF-8.
CONTROL = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
ATTRIBUTE = re.compile(r"""@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)\s*(.*)""", re.IGNORECASE)
ARFF_TOKEN = re.compile(r"""'(\\.|[^'\\])*'|"(\\.|[^"\\])*"|(?P<comment>%.*)|(?P<bare>[^\s,%'"{][^,%]*)""")


def format_of(first_lines: list[str]) -> Format | None:
    """Return the reader for a file with these lines, or None for CSV. Zeek's two formats have the same suffix."""
    lines = (line.strip() for line in first_lines)
    first = next((line for line in lines if line and not line.startswith("%")), "%")
    if first.startswith(("#separator", "#fields")):
        return zeek_rows
    if first.lower().startswith("@relation") or first == "%":
        return arff_rows
    return json_rows if re.match(r'\{\s*"', first) else None


def declared_types(kind: Format | None, lines: Iterable[str]) -> list[Declared | None]:
    """Return what the header declares each column to hold, if it declares anything."""
    types: list[Declared | None] = []
    for line in map(str.strip, lines if kind in (zeek_rows, arff_rows) else ()):
        if line.startswith("#types"):
            # A container counts as what it holds, as in set[addr].
            return [ZEEK_TYPES.get(name) for name in re.findall(r"(\w+)(?![\w\[])", line)[1:]]
        if line.lower().startswith("@data"):
            break
        attribute = ATTRIBUTE.match(line)
        if attribute:
            written = attribute[2].lower()
            types.append("category" if written.startswith("{") else "time" if written.startswith("date") else None)
    return types


def without_bad_lines(path: Path, items: Iterable[Item | BadLine]) -> Iterator[Item]:
    """Yield the items, and raise at the first bad line."""
    for item in items:
        if isinstance(item, BadLine):
            raise PrunelabError(f"{path}, {item.fault}.")
        yield item


def wrong_count(number: int, line: str, cells: int, names: int) -> BadLine:
    return BadLine(line, f"line {number}: the row has {cells} cells, and the header has {names}")


def zeek_rows(path: Path, lines: Lines, decodes: bool = True) -> Rows:
    """Yield a Zeek log's rows, with each value spelt as in Zeek's JSON. Joined logs each bring their own header."""
    marks, fields, types = dict(ZEEK_MARKS), list[str](), list[str]()
    for number, line in enumerate(lines(), 1):
        cells = line.rstrip("\r\n").split(marks["#separator"])
        if len(cells) < len(fields) or line.startswith("#"):
            # IoT-23 adds its labels after three spaces.
            cells[-1:] = cells[-1].split("   ")
        if line.startswith("#separator"):
            marks["#separator"] = _unescaped(line.split()[-1])
        elif cells[0] in marks:
            marks[cells[0]] = _unescaped(cells[-1])
        elif cells[0] == "#types":
            types = cells[1:]
        elif cells[0] == "#fields" and not fields:
            fields = cells[1:]
            yield fields
        elif cells[0] == "#fields" and cells[1:] != fields:
            raise PrunelabError(f"{path}, line {number}: a log with other fields begins. Keep one kind to a file.")
        elif not line.strip() or line.startswith("#"):
            continue
        elif len(cells) != len(fields):
            yield wrong_count(number, line, len(cells), len(fields))
        else:
            typed = zip_longest(cells, types[: len(cells)], fillvalue="string")
            yield [_zeek_value(cell, kind, marks, decodes) for cell, kind in typed]


def _zeek_value(cell: str, kind: str, marks: dict[str, str], decodes: bool) -> str:
    # Before unescaping: Zeek writes a text that equals a marker with its first character escaped.
    if cell == marks["#unset_field"] or cell == marks["#empty_field"]:
        return ""
    if kind == "bool":
        return {"T": "true", "F": "false"}.get(cell, cell)
    if decodes and kind.endswith("]"):
        inner = kind[kind.find("[") + 1 : -1]
        items = cell.split(marks["#set_separator"])
        values = ("null" if each == marks["#unset_field"] else _zeek_value(each, inner, marks, True) for each in items)
        return ",".join(values)
    if decodes and "\\" in cell:
        return CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", _unescaped(cell))
    return cell


def _unescaped(text: str) -> str:
    r"""Decode Zeek's two escapes, which are `\\` and `\xNN` for a byte."""
    try:
        escaped = text.encode()
    except UnicodeError:
        # A stream's mark of bad bytes has to stay.
        return text
    content = ZEEK_ESCAPE.sub(lambda found: b"\\" if found[1] == b"\\" else bytes([int(found[1][1:], 16)]), escaped)
    return content.decode(errors="backslashreplace")


def json_records(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]] | BadLine]:
    """Yield each line's number and its object. Nested keys are joined by a dot."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = dict(_flat({**json.loads(line)}))
        except (ValueError, TypeError, RecursionError) as error:
            yield BadLine(line, f"line {number}, is not a JSON object: {first_line(error)}")
        else:
            yield number, record


def _flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def json_cell(value: Any) -> str:
    """Return a JSON value as a table's cell: empty for null, and a list's items joined by commas."""
    items = value if isinstance(value, list) else [] if value is None else [value]
    return ",".join(each if isinstance(each, str) else json.dumps(each) for each in items)


def json_rows(path: Path, lines: Lines, decodes: bool = True) -> Rows:
    """Yield the rows of JSON Lines. A key that a line lacks is a missing value."""
    keys = list(dict.fromkeys(key for _, record in without_bad_lines(path, json_records(lines())) for key in record))
    yield keys
    for _, record in without_bad_lines(path, json_records(lines())):
        yield [json_cell(record.get(key)) for key in keys]


def arff_rows(path: Path, lines: Lines, decodes: bool = True) -> Rows:
    """Yield the rows of ARFF."""
    stripped = enumerate(map(str.strip, lines()), 1)
    numbered = ((number, line) for number, line in stripped if line and not line.startswith("%"))
    names = []
    for _, line in numbered:
        if line.lower().startswith("@data"):
            break
        attribute = ATTRIBUTE.match(line)
        if attribute:
            names.append(attribute[1].strip("'\""))
    else:
        raise PrunelabError(f"{path} starts as ARFF does, and has no line @data.")
    yield names
    values_of = _ArffValues(len(names)) if decodes else _undecoded_arff_values
    for number, line in numbered:
        if line.startswith("{"):
            yield BadLine(line, f"line {number}: sparse ARFF is not read. Save it with all its values")
            continue
        try:
            cells = values_of(line)
        except (arff.ArffException, csv.Error, ValueError):
            cells = None
        if cells is None or len(cells) != len(names):
            remedy = "A value with a comma, a brace or % must be in quotes"
            yield BadLine(line, f"line {number}: the row is not {len(names)} values between commas. {remedy}")
        else:
            yield cells


class _ArffValues:
    """Reads one row's values with liac-arff.

    It is told that every attribute is a string: it knows no dates, and would respell numbers that name classes.
    """

    def __init__(self, count: int) -> None:
        self._header = ["@relation rows", *(f"@attribute a{number} string" for number in range(count)), "@data"]
        self._line = ""
        self._rows: Iterator[list[str | None]] | None = None

    def __call__(self, line: str) -> list[str]:
        self._line = line if re.fullmatch(r"""[^\s%'"{}]*""", line) else ARFF_TOKEN.sub(_strict_token, line)
        # An error ends the library's generator, so it is kept only once it has given this row.
        rows, self._rows = self._rows or self._start(), None
        values = next(rows)
        self._rows = rows
        return [value or "" for value in values]

    def _start(self) -> Iterator[list[str | None]]:
        lines = chain(self._header, iter(lambda: self._line, None))
        yield from arff.load(lines, return_type=arff.DENSE_GEN)["data"]


def _strict_token(token: re.Match[str]) -> str:
    """Drop a comment after a row's values, and quote a bare value with a space in it. The library takes neither."""
    if token["comment"]:
        return ""
    bare = (token["bare"] or "").strip()
    return arff.encode_string(bare) if re.search(r"""[\s'"]""", bare) else token[0]


def _undecoded_arff_values(line: str) -> list[str]:
    """Split a row as the first releases did, since their models' categories, classes and splits rest on it."""
    quote = "'" if re.search(r"(^|,)\s*'", line) else '"'
    (cells,) = csv.reader([line], quotechar=quote, escapechar="\\", skipinitialspace=True)
    return ["" if cell.strip() == "?" else cell for cell in cells]
