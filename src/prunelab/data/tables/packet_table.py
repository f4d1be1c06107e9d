"""A table with the columns of ACI-IoT-2023's payload table."""

import socket
from collections import Counter
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from prunelab.console import warn
from prunelab.data.tables.chunks import Chunk, dictionary_of
from prunelab.data.tables.options import TableOptions
from prunelab.data.tables.packets import PROTOCOL_FLAGS, PacketStore, fold_address
from prunelab.data.tables.table_file import TableFile
from prunelab.errors import PrunelabError, listing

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
        self._table, self._drop, self._ipv4_only = table, options.drop, options.ipv4_only
        self._label = "NULL::VARCHAR" if label is None else table.columns[label]

    def label_counts(self) -> Counter[str | None]:
        return self._table.value_counts(self._label)

    def chunks(self) -> Iterator[Chunk]:
        columns = self._table.columns
        numbers = [f"try_cast({columns[name]} AS DOUBLE)" for name in NUMBERS]
        texts = [columns[name] for name in (*ADDRESSES, "protocol_m")]
        unknown: Counter[str] = Counter()
        for first, batch in self._table.chunks([*numbers, *texts, self._payload(), self._label]):
            fields = [self._numbers(name, batch[i], first) for i, name in enumerate(NUMBERS)]
            fields += [self._addresses(name, batch[4 + i], first) for i, name in enumerate(ADDRESSES)]
            fields.append(_protocol_flags(batch[6], unknown))
            if batch[7].null_count:
                self._refuse("payload", first + batch[7].is_null().index(True).as_py(), "pairs of hex digits")
            store = PacketStore(np.hstack(fields), batch[7].to_numpy(zero_copy_only=False), self._drop)
            yield Chunk(store, self._table.path, np.arange(first, first + len(batch)), *dictionary_of(batch[8]))
        if unknown:
            warn(f"{self._table.path}: {unknown.total():,} rows with protocol {listing(unknown)} count as other.")

    def _payload(self) -> str:
        """Return SQL for the payload's bytes, or NULL for bad hex. Separators are removed only if decoding fails."""
        text = self._table.columns["payload"]
        if "payload" in self._table.binary:
            return f"coalesce({text.removesuffix('::VARCHAR')}, ''::BLOB)"
        tidied = f"regexp_replace(coalesce({text}, ''), '^\\s*0[xX]|[\\s:]', '', 'g')"
        attempts = (f"CASE WHEN strlen({each}) % 2 = 0 THEN try(unhex({each})) END" for each in (text, tidied))
        return f"coalesce({', '.join(attempts)})"

    def _numbers(self, name: str, column: Any, first: int) -> np.ndarray:
        values = column.to_numpy(zero_copy_only=False)
        good = (values >= 0) & (values <= NUMBERS[name]) & (values == values.round())
        if not good.all():
            self._refuse(name, first + int(good.argmin()), f"a whole number from 0 to {NUMBERS[name]}")
        return np.asarray(values[:, None], np.uint16)

    def _addresses(self, name: str, column: Any, first: int) -> np.ndarray:
        texts, codes = dictionary_of(column)
        packed = []
        for code, text in enumerate(texts):
            address = (text or "").strip()
            family = socket.AF_INET6 if ":" in address and not self._ipv4_only else socket.AF_INET
            try:
                packed.append(fold_address(socket.inet_pton(family, address)))
            except (OSError, ValueError):
                self._refuse(name, first + int((codes == code).argmax()), f"an IP{'v4' * self._ipv4_only} address")
        return np.asarray(np.frombuffer(b"".join(packed), np.uint8).reshape(-1, 4)[codes], np.uint16)

    def _refuse(self, name: str, row: int, expected: str) -> NoReturn:
        chunks = self._table.chunks([self._table.columns[name]])
        text = next(batch[0][row - first].as_py() for first, batch in chunks if row < first + len(batch)) or ""
        shown = text if len(text) <= 40 else f"{text[:37]}..."
        raise PrunelabError(f"{self._table.path}, row {row}: {name} is {shown!r}, not {expected}.")


def _protocol_flags(column: Any, unknown: Counter[str]) -> np.ndarray:
    texts, codes = dictionary_of(column)
    names = [(text or "").strip().lower() for text in texts]
    unknown.update({repr(n): int(c) for n, c in zip(names, np.bincount(codes), strict=True) if n not in PROTOCOLS})
    return np.asarray(np.array([PROTOCOL_FLAGS[PROTOCOLS.get(name, "other")] for name in names], np.uint16)[codes])
