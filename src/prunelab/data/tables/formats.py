"""Tables that are not CSV: Zeek's logs, JSON Lines and ARFF. Each becomes rows of text, with the header first."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeAlias

from prunelab.errors import PrunelabError, explained

Rows: TypeAlias = Iterator[list[str]]
# Gives the file's lines, from the start each time.
Lines: TypeAlias = Callable[[], Iterable[str]]
Format: TypeAlias = Callable[[Path, Lines], Rows]

# What a file's own header says that a column holds.
Declared: TypeAlias = Literal["time", "address", "category"]

ZEEK_TYPES: dict[str, Declared] = {"time": "time", "addr": "address", "subnet": "address", "enum": "category"}
ATTRIBUTE = re.compile(r"""@attribute\s+('[^']*'|"[^"]*"|\S+)""", re.IGNORECASE)


def format_of(first_lines: list[str]) -> Format | None:
    """Return the reader for a file with these lines, or None for CSV. Zeek's two formats have the same suffix."""
    first = next((line.strip() for line in first_lines if line.strip() and not line.startswith("%")), "%")
    if first.startswith(("#separator", "#fields")):
        return zeek_rows
    if first.lower().startswith("@relation") or first == "%":
        return arff_rows
    return json_rows if re.match(r'\{\s*"', first) else None


def zeek_rows(path: Path, lines: Lines) -> Rows:
    """Yield a Zeek log's rows. Joined logs each bring their own header. A boolean is spelt as in Zeek's JSON."""
    separator, blanks, fields, types = "\t", {"#unset_field": "-", "#empty_field": "(empty)"}, list[str](), list[str]()
    for number, line in enumerate(lines(), 1):
        cells = line.rstrip("\r\n").split(separator)
        # IoT-23 adds its labels after three spaces.
        cells[-1:] = cells[-1].split("   ") if len(cells) < len(fields) or line.startswith("#") else cells[-1:]
        if line.startswith("#separator"):
            separator = re.sub(r"\\x(..)", lambda code: chr(int(code[1], 16)), line.split()[-1])
        elif cells[0] in blanks:
            blanks[cells[0]] = cells[-1]
        elif cells[0] == "#types":
            types = cells[1:]
        elif cells[0] == "#fields" and not fields:
            yield (fields := cells[1:])
        elif cells[0] == "#fields" and cells[1:] != fields:
            raise PrunelabError(f"{path}, line {number}: a log with other fields begins. Keep one kind to a file.")
        elif line.strip() and not line.startswith("#"):
            _require_count(path, number, cells, fields)
            for place in (place for place, kind in enumerate(types) if kind == "bool"):
                cells[place] = {"T": "true", "F": "false"}.get(cells[place], cells[place])
            yield ["" if cell in blanks.values() else cell for cell in cells]


def json_rows(path: Path, lines: Lines) -> Rows:
    """Yield the rows of JSON Lines. A key that a line lacks is a missing value. Nested keys are joined by a dot."""

    def records() -> Iterator[dict[str, str]]:
        for number, line in enumerate(lines(), 1):
            if line.strip():
                with explained(f"{path}, line {number}, is not a JSON object"):
                    record = dict(_flat({**json.loads(line)}))
                yield record

    yield (keys := list(dict.fromkeys(key for record in records() for key in record)))
    yield from ([record.get(key, "") for key in keys] for record in records())


def _flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            items = value if isinstance(value, list) else [] if value is None else [value]
            yield prefix + key, ",".join(each if isinstance(each, str) else json.dumps(each) for each in items)


def arff_rows(path: Path, lines: Lines) -> Rows:
    names, has_begun = list[str](), False
    for number, line in enumerate(map(str.strip, lines()), 1):
        if not line or line.startswith("%"):
            continue
        if has_begun and line.startswith("{"):
            raise PrunelabError(f"{path}, line {number}: sparse ARFF is not read. Save it with all its values.")
        if has_begun:
            quote = "'" if re.search(r"(^|,)\s*'", line) else '"'
            (cells,) = csv.reader([line], quotechar=quote, escapechar="\\", skipinitialspace=True)
            _require_count(path, number, cells, names)
            yield ["" if cell.strip() == "?" else cell for cell in cells]
        elif named := ATTRIBUTE.match(line):
            names.append(named[1].strip("'\""))
        elif has_begun := line.lower().startswith("@data"):
            yield names
    if not has_begun:
        raise PrunelabError(f"{path} starts as ARFF does, and has no line @data.")


def _require_count(path: Path, number: int, cells: list[str], names: list[str]) -> None:
    if len(cells) != len(names):
        raise PrunelabError(f"{path}, line {number}: the row has {len(cells)} cells, and the header has {len(names)}.")


def declared_types(kind: Format | None, lines: Iterable[str]) -> list[Declared | None]:
    """Return what the header declares each column to hold, if it declares anything."""
    types: list[Declared | None] = []
    for line in lines if kind in (zeek_rows, arff_rows) else ():
        if line.startswith("#types"):
            return [ZEEK_TYPES.get(re.sub(r"\w+\[|\]", "", each)) for each in line.split()[1:]]
        if named := ATTRIBUTE.match(line.strip()):
            written = line.strip()[named.end() :].strip().lower()
            types.append("category" if written.startswith("{") else "time" if written.startswith("date") else None)
    return types
