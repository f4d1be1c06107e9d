"""One capture, or a folder of captures for each label."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from prunelab.console import warn
from prunelab.data.folders import PARTS
from prunelab.data.tables.capture_file import is_capture, records
from prunelab.data.tables.chunks import Chunk
from prunelab.data.tables.frames import RAW_LINKS, TYPED_LINKS, Skip, parse_frame, protocol_of
from prunelab.data.tables.packets import PacketStore
from prunelab.data.tables.scaling import PAYLOAD_BYTES
from prunelab.data.tables.several import NOTES, in_natural_order
from prunelab.data.tables.table_file import ROWS_PER_CHUNK
from prunelab.errors import PrunelabError, listing
from prunelab.files import as_unicode


def capture_files(path: Path) -> list[Path]:
    files = in_natural_order(list(path.rglob("*"))) if path.is_dir() else [path]
    return [file for file in files if is_capture(file) and file.is_file()]


class Captures:
    def __init__(self, path: Path, drop: tuple[str, ...]) -> None:
        self._path, self._drop = path, drop
        places = {file: file.relative_to(path).parts for file in capture_files(path)}
        self.labels = {file: as_unicode(parts[0]) if len(parts) > 1 else None for file, parts in places.items()}
        if any(len(parts) > 2 and parts[0].lower() in PARTS for parts in places.values()):
            raise PrunelabError(f"{path} has a folder for each split. Name them apart: --data {path}/train --test ...")
        others = [file for file in path.rglob("*") if file.is_file() and file not in places and file.parent != path]
        if others := [
            file.name for file in others if not file.name.startswith(".") and file.suffix.lower() not in NOTES
        ]:
            warn(f"{path}: {listing(sorted(others))} is not named as a capture is, and is not read.")

    def label_counts(self) -> Counter[str | None]:
        return Counter(label for file, label in self.labels.items() for _ in _packets(file, _Tally()))

    def chunks(self) -> Iterator[Chunk]:
        tallies = {file: _Tally() for file in self.labels}
        for file, label in self.labels.items():
            packets = _packets(file, tallies[file])
            while batch := list(islice(packets, ROWS_PER_CHUNK)):
                numbers, headers, payloads = zip(*batch, strict=True)
                store = PacketStore(np.array(headers, np.uint16), np.array(payloads, object), self._drop)
                yield Chunk(store, file, np.array(numbers), [label], np.zeros(len(batch), np.int64))
        self._report(tallies)

    def _report(self, tallies: dict[Path, "_Tally"]) -> None:
        for label in dict.fromkeys(self.labels.values()):
            own = [tally for file, tally in tallies.items() if self.labels[file] == label]
            if not any(each.read for each in own):
                held = [
                    f"{count:,} {kind}" for kind, count in sum((each.kinds for each in own), Counter()).most_common()
                ]
                raise PrunelabError(
                    f"{self._path / (label or '')} has no frame that can be read: it holds {listing(held) or 'none'}. "
                    "Only IPv4 with whole headers is read."
                )
        if empty := [file.name for file, tally in tallies.items() if not tally.read]:
            warn(f"{self._path}: no frame in {listing(empty)} can be read.")
        read, cut = (sum(getattr(each, name) for each in tallies.values()) for name in ("read", "cut"))
        if skipped := sum((each.skipped for each in tallies.values()), Counter[Skip]()):
            counts = " and ".join(f"{count:,} {reason.value}" for reason, count in skipped.items())
            warn(f"{self._path}: of {read + skipped.total():,} frames, skipped {counts}.")
        if cut and "payload" not in self._drop:
            warn(
                f"{self._path}: {cut:,} of {read:,} packets were cut short by the capture's snap length, and the rest "
                "of their payloads counts as zeros. Capture whole packets, or train with --drop payload."
            )


@dataclass
class _Tally:
    """A file's packets that were `read`, and those of them that were `cut`. `kinds` is what the `skipped` ones held."""

    read: int = 0
    cut: int = 0
    skipped: Counter[Skip] = field(default_factory=Counter)
    kinds: Counter[str] = field(default_factory=Counter)


def _packets(file: Path, tally: _Tally) -> Iterator[tuple[int, tuple[int, ...], bytes]]:
    for number, (link, frame, is_cut) in enumerate(records(file), 1):
        if link not in TYPED_LINKS and link not in RAW_LINKS:
            raise PrunelabError(
                f"{file}, packet {number}: link type {link} is not read. Capture Ethernet, Linux cooked or raw IP."
            )
        parsed = parse_frame(frame, link)
        if isinstance(parsed, Skip):
            tally.skipped[parsed] += 1
            tally.kinds[f"of {protocol_of(frame, link)}" if parsed is Skip.NOT_IPV4 else parsed.value] += 1
        else:
            tally.read, tally.cut = tally.read + 1, tally.cut + (is_cut and len(parsed[1]) < PAYLOAD_BYTES)
            yield number, parsed[0], parsed[1][:PAYLOAD_BYTES]
