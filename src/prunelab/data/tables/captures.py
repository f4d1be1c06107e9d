"""One capture, or a folder of captures for each label."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from prunelab.console import warn
from prunelab.data.folders import PARTS
from prunelab.data.tables.capture_file import frames, is_capture
from prunelab.data.tables.chunks import Chunk
from prunelab.data.tables.frames import RAW_LINKS, TYPED_LINKS, Skip, parse_frame
from prunelab.data.tables.packets import PacketStore
from prunelab.data.tables.scaling import PAYLOAD_BYTES
from prunelab.data.tables.table_file import ROWS_PER_CHUNK
from prunelab.errors import PrunelabError
from prunelab.files import as_unicode


def capture_files(path: Path) -> list[Path]:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [file for file in files if is_capture(file) and file.is_file()]


class Captures:
    def __init__(self, path: Path, drop: tuple[str, ...]) -> None:
        self._path, self._drop = path, drop
        places = {file: file.relative_to(path).parts for file in capture_files(path)}
        self.labels = {file: as_unicode(parts[0]) if len(parts) > 1 else None for file, parts in places.items()}
        if any(len(parts) > 2 and parts[0].lower() in PARTS for parts in places.values()):
            raise PrunelabError(f"{path} has a folder for each split. Name them apart: --data {path}/train --test ...")

    def label_counts(self) -> Counter[str | None]:
        return Counter(label for file, label in self.labels.items() for _ in _packets(file, Counter()))

    def chunks(self) -> Iterator[Chunk]:
        skipped: Counter[Skip] = Counter()
        read = 0
        for file, label in self.labels.items():
            packets = _packets(file, skipped)
            while batch := list(islice(packets, ROWS_PER_CHUNK)):
                numbers, headers, payloads = zip(*batch, strict=True)
                store = PacketStore(np.array(headers, np.uint16), np.array(payloads, object), self._drop)
                yield Chunk(store, file, np.array(numbers), [label], np.zeros(len(batch), np.int64))
                read += len(batch)
        if skipped:
            counts = " and ".join(f"{count:,} {reason.value}" for reason, count in skipped.items())
            warn(f"{self._path}: of {read + skipped.total():,} frames, skipped {counts}.")


def _packets(file: Path, skipped: Counter[Skip]) -> Iterator[tuple[int, tuple[int, ...], bytes]]:
    for number, (link, frame) in enumerate(frames(file), 1):
        if link not in TYPED_LINKS and link not in RAW_LINKS:
            raise PrunelabError(
                f"{file}, packet {number}: link type {link} is not read. Capture Ethernet, Linux cooked or raw IP."
            )
        parsed = parse_frame(frame, link)
        if isinstance(parsed, Skip):
            skipped[parsed] += 1
        else:
            yield number, parsed[0], parsed[1][:PAYLOAD_BYTES]
