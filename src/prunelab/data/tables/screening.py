"""Finding the columns that say when, where or which a row is, and not what: times, addresses and ids.

A model that reads them learns when and where its training data was recorded, and fails on any other day or network.
A file's declared type decides where there is one, and otherwise a sample of the values does. A name never suffices: it
only settles numbers that could as well be measurements.
"""

import ipaddress
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prunelab.data.tables.chunks import dictionary_of
from prunelab.data.tables.general_table import WITH_UNIT, listed_columns, number_in
from prunelab.data.tables.options import NonFeature, TableOptions, folded
from prunelab.data.tables.table_file import NO_NUMBER, TableFile

DECLARED: dict[str, NonFeature] = {"time": "times", "address": "addresses"}
SAMPLED_CELLS, FEWEST_SAMPLED_ROWS, TEXTS_TRIED = 2**20, 256, 500
# The share of a column's values that must look the part.
MOST = 0.9
# With fewer different values than this, numbers and codes show no pattern.
FEWEST_VALUES = 20
# So many equal pairs are expected by chance, at least, where having none marks an id. That has a probability of e^-15.
EXPECTED_PAIRS = 15
# A column that is named as an id, and has more values than this, is no list of categories.
MANY_VALUES = 256
# But it is one if this many of its values make up most of its rows.
USUAL_VALUES = 64
# The years 2000 and 2040 in Unix time, and the units in a second that such a time may be given in.
EARLIEST, LATEST, UNITS = 946_684_800, 2_208_988_800, (1, 1e3, 1e6, 1e9)
YEAR = 365 * 86_400

QUANTITY = re.compile(
    r"\b(bytes?|bits?|octets|size|len|length|pkts|packets|count|total|sum|amount|price|rate|load|[kmg]?(bps|hz)"
    r"|freq\w*|mem\w*|dur|duration|elapsed|delta|interval|iat|rtt|latency|seq|sequence|ack|[sd](bytes|pkts|tcpb))\b"
)
CLOCK = r"(\w*timestamp|[sl]?time|ts|date|datetime|epoch)"
TIME_NAME = re.compile(rf"\b({CLOCK}|first|last|start|end|created|updated)\b")
CLOCK_NAME = re.compile(
    rf"((frame|flow|start|end|first|last|event|unix) )*{CLOCK}( (stamp|relative|start|end|[mun]?s))*"
)
ID_NAME = re.compile(r"(.* )?(id|uid|uuid|guid)|((row|record|frame) )?(no|number|index|idx)|row|unnamed \d+")
ADDRESS_NAME = re.compile(r"\b((src|dst|[sd])?(ip|ipv4|addr|mac)|address)\b")

MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATES = (
    r"(19|20)\d\d[-/.]\d\d?[-/.]\d\d?",  # 2017-07-03
    r"\d\d?[-/.]\d\d?[-/.](19|20)\d\d|\d\d?/\d\d?/\d\d",  # 3.7.2017, 7/3/17
    rf"\d\d?[-/. ]+{MONTH}[-/ ]\d\d(\d\d)?",  # 03/Jul/2017
    rf"{MONTH} +\d\d?(,? \d{{4}})?",  # Jul 3, 2017
    r"(19|20)\d{6}(?=t)",  # 20170703T085500
)
TIME_OF_DAY = r"\d\d?:\d\d(:\d\d([.,]\d+)?)?"
ZONE = r"( ?[ap]m)?( ?[a-z]{1,5})?( ?[-+]\d\d(:?\d\d)?)?( \d{4})?"
TIME = re.compile(rf"\[?([a-z]{{3,9}},? )?({'|'.join(DATES)})([-t:, ]+({TIME_OF_DAY}|\d{{6}}){ZONE})?\]?")
MAC = re.compile(r"([0-9a-f]{2}[:-]){5}[0-9a-f]{2}|([0-9a-f]{4}\.){2}[0-9a-f]{4}")
UUID = re.compile(r"\{?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\}?")
CODE = re.compile(r"[-\w+/=:#]+", re.ASCII)


@dataclass(frozen=True)
class Sample:
    """A column's cells in some rows, without the missing ones."""

    name: str  # its words, in lower case and with spaces between them
    texts: np.ndarray  # in lower case
    numbers: np.ndarray  # NaN for a cell that is no number
    rows: np.ndarray  # each cell's row in its file


def screen(tables: Sequence[TableFile], keys: Sequence[str], options: TableOptions) -> dict[str, NonFeature]:
    """Return those of the columns `keys` that hold times, addresses or ids, each with which of them it holds."""
    declared = {key: kind for table in tables for key, kind in table.declared.items()}
    found = {key: DECLARED[declared[key]] for key in keys if declared.get(key) in DECLARED}
    undeclared = [key for key in keys if key not in declared]
    for key, sample in _samples(tables, undeclared, options):
        are_numbers = np.isfinite(sample.numbers)
        kind = _kind_of_numbers(sample) if are_numbers.mean() >= MOST else _kind_of_texts(sample)
        if kind:
            found[key] = kind
    return dict(sorted(found.items()))


def described(left_out: Mapping[str, NonFeature], names: Mapping[str, str]) -> str:
    """Say which columns are left out, and as what.

    >>> described({"ts": "times", "uid": "ids", "no": "ids"}, {"no": "No"})
    'times (ts), ids (uid, No)'
    """
    by_kind: dict[str, list[str]] = {}
    for key, kind in left_out.items():
        by_kind.setdefault(kind, []).append(names.get(key, key))
    return ", ".join(f"{kind} ({', '.join(columns)})" for kind, columns in by_kind.items())


def _kind_of_texts(sample: Sample) -> NonFeature | None:
    tried = sample.texts[:: 1 + len(sample.texts) // TEXTS_TRIED]

    def mostly(test: Callable[[str], object]) -> bool:
        return sum(bool(test(text)) for text in tried) >= MOST * len(tried)

    if mostly(_is_address):
        return "addresses"
    if mostly(TIME.fullmatch):
        return "times"
    if mostly(re.compile(TIME_OF_DAY + ZONE).fullmatch):
        return None if QUANTITY.search(sample.name) else "times"
    if mostly(UUID.fullmatch) or mostly(_is_flow_id) or _is_named_id(sample.name, sample.texts):
        return "ids"
    distinct = len(set(sample.texts))
    never_repeats = distinct >= max(FEWEST_VALUES, MOST * len(sample.texts))
    return "ids" if never_repeats and mostly(_is_code) else None


def _is_address(text: str) -> bool:
    """Return whether this is a MAC address, or an IP address with any port or prefix, or a list of them."""
    for item in re.split(r"[,; ]+", text):
        host = re.sub(r"^\[(.*)\](:\d+)?$|^([\d.]+):\d+$", r"\1\3", item)
        try:
            MAC.fullmatch(item) or ipaddress.ip_interface(host)
        except ValueError:
            return False
    return True


def _is_flow_id(text: str) -> bool:
    """Return whether this joins addresses and numbers, as in 10.0.0.1-10.0.0.2-443-50112-6."""
    others = [part for part in text.split("-") if not part.isdecimal()]
    return len(others) == 2 and all(map(_is_address, others))


def _is_code(text: str) -> bool:
    """Return whether this could be a generated id, and is no measurement such as 125ms."""
    return bool(CODE.fullmatch(text)) and not re.fullmatch(WITH_UNIT, text)


def _is_named_id(name: str, values: np.ndarray) -> bool:
    """Return whether a column is named as an id, and has too many values to be a category such as a protocol's id."""
    if not ID_NAME.fullmatch(name):
        return False
    counts = sorted(Counter(values.tolist()).values(), reverse=True)
    if len(counts) >= max(FEWEST_VALUES, len(values) / 2):
        return True
    # A flow's id repeats, once for each packet. A CAN message's is a category, with a tail of forged values.
    has_usual_values = sum(counts[:USUAL_VALUES]) > len(values) / 2
    return name.endswith("id") and len(counts) > MANY_VALUES and not has_usual_values


def _kind_of_numbers(sample: Sample) -> NonFeature | None:
    finite = np.isfinite(sample.numbers)
    values, rows, name = sample.numbers[finite], sample.rows[finite], sample.name
    are_whole = bool((values == values.round()).all())
    if are_whole and _is_named_id(name, values):
        return "ids"
    if QUANTITY.search(name):
        return None
    if are_whole and ADDRESS_NAME.search(name) and (values >= 2**24).mean() >= MOST:
        return "addresses"
    if _are_times(name, values):
        return "times"
    return "ids" if are_whole and _are_ids(values, rows) else None


def _are_times(name: str, values: np.ndarray) -> bool:
    values = values[values != 0]  # zero stands for a time that is not set
    if not len(values):
        return False
    is_varied = len(np.unique(values)) >= FEWEST_VALUES
    steps = np.diff(values)
    ascend = is_varied and (steps[steps != 0] > 0).mean() >= MOST
    for unit in UNITS:
        seconds = values / unit
        within = seconds[(seconds >= EARLIEST) & (seconds <= LATEST)]
        if len(within) >= MOST * len(values):
            return bool(TIME_NAME.search(name) or ascend or (is_varied and np.ptp(within) < YEAR))
    if not CLOCK_NAME.fullmatch(name):
        return False
    # Seconds since a capture began, or a date in digits such as 20170703.
    days = values / 10.0 ** (np.floor(np.log10(np.abs(values))) - 7)
    are_dates = (values >= 1e7) & (days >= 2000_01_01) & (days < 2040_01_01)
    return bool(ascend or are_dates.all() or (is_varied and "stamp" in name))


def _are_ids(values: np.ndarray, rows: np.ndarray) -> bool:
    """Return whether whole numbers count the rows, or avoid repeating where any measurement would repeat."""
    if len(values) < FEWEST_VALUES:
        return False
    if (np.diff(values) == np.diff(rows)).mean() >= MOST:
        return True
    if len(np.unique(values)) < len(values):
        return False
    # The birthday problem: no distribution over a range gives fewer equal pairs than the uniform one.
    pairs = len(values) * (len(values) - 1) / 2
    return bool(pairs / (np.ptp(values) + 1) >= EXPECTED_PAIRS)


def _samples(tables: Sequence[TableFile], keys: list[str], options: TableOptions) -> Iterator[tuple[str, Sample]]:
    """Yield a sample of each column that has any values, from rows that are spread evenly over all the files."""
    if not keys:
        return
    most_rows = max(SAMPLED_CELLS // len(keys), FEWEST_SAMPLED_ROWS)
    rows, texts, numbers = _thinned((part for table in tables for part in _cells(table, keys, options)), most_rows)
    names = {key: name for table in tables for key, name in table.names.items()}
    for place, key in enumerate(keys):
        present = texts[:, place] != ""
        if present.any():
            yield key, Sample(_words(names[key]), texts[present, place], numbers[present, place], rows[present])


def _cells(table: TableFile, keys: list[str], options: TableOptions) -> Iterator[tuple[np.ndarray, Any]]:
    """Yield each chunk's row numbers, and an Arrow batch of two lists for each row: its texts, and its numbers."""
    cells = listed_columns(table, keys)
    lists = [cells, f"list_transform({cells}, lambda x: {number_in('x', table, options)})"]
    for first, batch in table.chunks(lists):
        yield np.arange(first, first + len(batch)), batch


def _thinned(chunks: Iterable[tuple[np.ndarray, Any]], most_rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Keep every n-th row, and double n whenever that is too many. Return their (row numbers, texts, numbers)."""
    kept: list[tuple[np.ndarray, Any]] = []
    step = 1
    for chunk in chunks:
        kept.append(_every(step, *chunk))
        while sum(len(rows) for rows, _ in kept) > most_rows:
            step *= 2
            kept = [_every(step, *each) for each in kept]
    texts, numbers = [], []
    for rows, batch in kept:
        if len(rows):
            written, codes = dictionary_of(batch[0].flatten())
            tidy = [(text or "").strip().lower() for text in written]
            known = np.array(["" if text in NO_NUMBER else text for text in tidy], object)
            texts.append(known[codes].reshape(len(rows), -1))
            numbers.append(batch[1].flatten().to_numpy(zero_copy_only=False).reshape(len(rows), -1))
    return np.concatenate([rows for rows, _ in kept]), np.concatenate(texts), np.concatenate(numbers)


def _every(step: int, rows: np.ndarray, batch: Any) -> tuple[np.ndarray, Any]:
    chosen = (rows % step == 0).nonzero()[0]
    return rows[chosen], batch.take(chosen)


def _words(name: str) -> str:
    """Split a column's name into words.

    >>> _words("pkSeqID"), _words("frame.time_epoch"), _words("No.")
    ('pk seq id', 'frame time epoch', 'no')
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folded(name))
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))
