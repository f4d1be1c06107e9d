"""One capture, or a folder of captures for each label."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import numpy as np

from prunelab.console import warn
from prunelab.data.folders import PARTS
from prunelab.data.tables.capture_file import Record, is_capture, records
from prunelab.data.tables.chunks import Chunk
from prunelab.data.tables.frames import RAW_LINKS, TYPED_LINKS, Skip, parse_frame, protocol_of
from prunelab.data.tables.options import TableOptions
from prunelab.data.tables.packets import PacketStore
from prunelab.data.tables.scaling import PAYLOAD_BYTES
from prunelab.data.tables.several import in_natural_order, is_folder, is_ignored, matching
from prunelab.data.tables.table_file import ROWS_PER_CHUNK
from prunelab.errors import PrunelabError, listing
from prunelab.files import as_unicode

# Its number in the capture, its header features and its payload.
Packet: TypeAlias = tuple[int, tuple[int, ...], bytes]


def capture_files(path: Path) -> list[Path]:
    files = in_natural_order(list(path.rglob("*"))) if is_folder(path) else matching(path) or [path]
    return [file for file in files if is_capture(file) and file.is_file()]


class Captures:
    """Captures as a source of rows. A label is the first folder within `path`, or the parent if several are named."""

    def __init__(self, path: Path, options: TableOptions) -> None:
        self._path, self._options = path, options
        files, in_folder = capture_files(path), is_folder(path)
        depth = min(len({file.parent for file in files}), 2)
        places = {file: file.relative_to(path).parts if in_folder else file.parts[-depth:] for file in files}
        self.labels = {file: as_unicode(parts[0]) if len(parts) > 1 else None for file, parts in places.items()}
        if any(len(parts) > 2 and parts[0].lower() in PARTS for parts in places.values()):
            raise PrunelabError(f"{path} has a folder for each split. Give `--data {path}/train`, and `--test` too.")
        within = path.rglob("*") if in_folder else ()
        others = [file for file in within if file.is_file() and file not in places and file.parent != path]
        others += [file for file in matching(path) if file not in places]
        if names := [file.name for file in others if not is_ignored(file)]:
            warn(f"{path}: {listing(sorted(names))} is not named as a capture is, and is not read.")

    def label_counts(self) -> Counter[str | None]:
        return Counter(label for file, label in self.labels.items() for _ in self._packets(file, PacketCounts()))

    def chunks(self) -> Iterator[Chunk]:
        tallies = {file: PacketCounts() for file in self.labels}
        for file, label in self.labels.items():
            packets = self._packets(file, tallies[file])
            while batch := list(islice(packets, ROWS_PER_CHUNK)):
                yield chunk_of(batch, file, label, self._options.unused)
        report_tallies(self._path, self.labels, tallies, self._options)

    def _packets(self, file: Path, tally: "PacketCounts") -> Iterator[Packet]:
        return packets_of(records(file), file, tally, self._options.ipv4_only)


@dataclass
class PacketCounts:
    """The counts of one capture's packets."""

    read: int = 0
    cut: int = 0  # of those read, the ones that the snap length cut short
    skipped: Counter[Skip] = field(default_factory=Counter)
    kinds: Counter[str] = field(default_factory=Counter)  # what the skipped ones held


def packets_of(found: Iterable[Record], file: Path, tally: PacketCounts, ipv4_only: bool) -> Iterator[Packet]:
    for number, (link, frame, is_cut) in enumerate(found, 1):
        if link not in TYPED_LINKS and link not in RAW_LINKS:
            raise PrunelabError(
                f"{file}, packet {number}: link type {link} is not read. Capture Ethernet, Linux cooked or raw IP."
            )
        parsed = parse_frame(frame, link, ipv4_only)
        if isinstance(parsed, Skip):
            tally.skipped[parsed] += 1
            tally.kinds[parsed.value if parsed is Skip.MALFORMED else f"of {protocol_of(frame, link)}"] += 1
        else:
            tally.read, tally.cut = tally.read + 1, tally.cut + (is_cut and len(parsed[1]) < PAYLOAD_BYTES)
            yield number, parsed[0], parsed[1][:PAYLOAD_BYTES]


def chunk_of(packets: list[Packet], file: Path, label: str | None, drop: tuple[str, ...]) -> Chunk:
    numbers, headers, payloads = zip(*packets, strict=True)
    store = PacketStore(np.array(headers, np.uint16), np.array(payloads, object), drop)
    return Chunk(store, file, np.array(numbers), [label], np.zeros(len(packets), np.int64))


def report_tallies(
    path: Path, labels: dict[Path, str | None], tallies: dict[Path, PacketCounts], options: TableOptions
) -> None:
    for label in dict.fromkeys(labels.values()):
        own = [tally for file, tally in tallies.items() if labels[file] == label]
        if not any(each.read for each in own):
            held = [f"{count:,} {kind}" for kind, count in sum((each.kinds for each in own), Counter()).most_common()]
            raise PrunelabError(
                f"{path / (label or '')} has no frame that can be read: it holds {listing(held) or 'none'}. "
                f"Only IP{'v4' * options.ipv4_only} with whole headers is read."
            )
    if empty := [file.name for file, tally in tallies.items() if not tally.read]:
        warn(f"{path}: no frame in {listing(empty)} can be read.")
    read, cut = (sum(getattr(each, name) for each in tallies.values()) for name in ("read", "cut"))
    if skipped := sum((each.skipped for each in tallies.values()), Counter[Skip]()):
        counts = " and ".join(f"{count:,} {reason.value}" for reason, count in skipped.items())
        warn(f"{path}: of {read + skipped.total():,} frames, skipped {counts}.")
    if cut and "payload" not in options.drop:
        warn(
            f"{path}: {cut:,} of {read:,} packets were cut short by the capture's snap length, and the rest "
            "of their payloads counts as zeros. Capture whole packets, or train with `--drop payload`."
        )
