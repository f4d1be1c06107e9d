"""A table with the columns of ACI-IoT-2023's payload table."""

import socket
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from prunelab.data.tables.chunks import Chunk, dictionary_of
from prunelab.data.tables.options import TableOptions
from prunelab.data.tables.table_file import TableFile
from prunelab.intrusion.frames import PROTOCOL_FLAGS, fold_address
from prunelab.intrusion.packets import PacketStore
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, listing

NUMBERS = {"sport": 65535, "dsport": 65535, "sttl": 255, "total_len": 65535}
ADDRESSES = ("srcip", "dstip")
COLUMNS = (*NUMBERS, *ADDRESSES, "protocol_m", "payload")
PROTOCOLS = {"tcp": "tcp", "6": "tcp", "udp": "udp", "17": "udp", "other": "other", "icmp": "other", "1": "other"}
PROTOCOLS |= dict.fromkeys(("58", "icmpv6", "ipv6-icmp"), "other")


def is_packet_table(table: TableFile) -> bool:
    """Return whether a table has most of a packet table's columns, so that a missing one is reported as such."""
    present = table.columns.keys() & COLUMNS
    return len(present) >= 6 and bool(present & {"payload", "protocol_m"})


class PacketTable:
    def __init__(self, table: TableFile, label: str | None, options: TableOptions) -> None:
        table.require(COLUMNS, f"A packet table needs {', '.join(COLUMNS)}.")
        self._table, self._drop, self._ipv4_only = table, options.unused, options.ipv4_only
        self._label = "NULL::VARCHAR" if label is None else table.columns[label]

    def label_counts(self) -> Counter[str | None]:
        return self._table.value_counts(self._label)

    def chunks(self) -> Iterator[Chunk]:
        unknown: Counter[str] = Counter()
        for first, batch in self._batches():
            fields, wrong = self._parse(batch)
            for row, fault in self._described(wrong, first).items():
                raise PrunelabError(f"{self._table.path}, row {row}: {fault}.")
            fields.append(_protocol_flags(batch[6], unknown))
            payloads = batch[7].to_numpy(zero_copy_only=False)
            store = PacketStore(np.hstack(fields), payloads, self._drop, self._ipv4_only)
            yield Chunk(store, self._table.path, np.arange(first, first + len(batch)), *dictionary_of(batch[8]))
        if unknown:
            warn(f"{self._table.path}: {unknown.total():,} rows with protocol {listing(unknown)} count as other.")

    def faults(self) -> dict[int, str]:
        """Return what is wrong with each row, by its number, that `chunks` would refuse."""
        found: dict[int, str] = {}
        for first, batch in self._batches():
            found |= self._described(self._parse(batch)[1], first)
        return found

    def _batches(self) -> Iterator[tuple[int, Any]]:
        columns = self._table.columns
        numbers = [f"try_cast({columns[name]} AS DOUBLE)" for name in NUMBERS]
        texts = [columns[name] for name in (*ADDRESSES, "protocol_m")]
        return self._table.chunks([*numbers, *texts, self._payload(), self._label])

    def _payload(self) -> str:
        """Return SQL for the payload's bytes, or NULL for bad hex. Separators are removed only if decoding fails."""
        text = self._table.columns["payload"]
        if "payload" in self._table.binary:
            return f"coalesce({text.removesuffix('::VARCHAR')}, ''::BLOB)"
        tidied = f"regexp_replace(coalesce({text}, ''), '^\\s*0[xX]|[\\s:]', '', 'g')"
        attempts = (f"CASE WHEN strlen({each}) % 2 = 0 THEN try(unhex({each})) END" for each in (text, tidied))
        return f"coalesce({', '.join(attempts)})"

    def _parse(self, batch: Any) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        """Return the features of the numbers and addresses, and for each column a mask of its wrong cells."""
        fields, wrong = [], {}
        for place, (name, most) in enumerate(NUMBERS.items()):
            values = batch[place].to_numpy(zero_copy_only=False)
            wrong[name] = ~((values >= 0) & (values <= most) & (values == values.round()))
            fields.append(np.where(wrong[name], 0, values).astype(np.uint16)[:, None])
        for place, name in enumerate(ADDRESSES, len(NUMBERS)):
            texts, codes = dictionary_of(batch[place])
            packed = [self._address((text or "").strip()) for text in texts]
            wrong[name] = np.array([each is None for each in packed])[codes]
            octets = np.frombuffer(b"".join(each or bytes(4) for each in packed), np.uint8)
            fields.append(octets.reshape(-1, 4)[codes].astype(np.uint16))
        wrong["payload"] = batch[7].is_null().to_numpy(zero_copy_only=False)
        return fields, wrong

    def _address(self, text: str) -> bytes | None:
        family = socket.AF_INET6 if ":" in text and not self._ipv4_only else socket.AF_INET
        try:
            return fold_address(socket.inet_pton(family, text))
        except (OSError, ValueError):
            return None

    def _described(self, wrong: dict[str, np.ndarray], first: int) -> dict[int, str]:
        """Return the first fault of each row with a wrong cell, in the batch that starts with row `first`."""
        places = np.any(list(wrong.values()), axis=0).nonzero()[0].tolist()
        if not places:
            return {}
        expected = {name: f"a whole number from 0 to {most}" for name, most in NUMBERS.items()}
        expected |= dict.fromkeys(ADDRESSES, "an IPv4 address" if self._ipv4_only else "an IP address")
        expected["payload"] = "pairs of hex digits"
        names = list(wrong)
        batches = self._table.chunks([self._table.columns[name] for name in names])
        written = next(batch for start, batch in batches if start == first)
        found = {}
        for place in places:
            name = next(name for name in names if wrong[name][place])
            text = written[names.index(name)][place].as_py() or ""
            shown = text if len(text) <= 40 else f"{text[:37]}..."
            found[first + place] = f"{name} is {shown!r}, not {expected[name]}"
        return found


def _protocol_flags(column: Any, unknown: Counter[str]) -> np.ndarray:
    texts, codes = dictionary_of(column)
    names = [(text or "").strip().lower() for text in texts]
    unknown.update({repr(n): int(c) for n, c in zip(names, np.bincount(codes), strict=True) if n not in PROTOCOLS})
    return np.asarray(np.array([PROTOCOL_FLAGS[PROTOCOLS.get(name, "other")] for name in names], np.uint16)[codes])
