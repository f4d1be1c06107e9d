"""The frames in a pcap or pcapng file, and folders of captures with one for each label.

dpkt's own readers pass a cut-off file in silence, and its pcapng reader gives every interface the first one's link
type. So the blocks are walked here, and dpkt reads each of them.
"""

import re
import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
from dpkt import UnpackError, pcap, pcapng

from prunelab.data.image_files import PARTS
from prunelab.data.tables.chunks import Chunk
from prunelab.data.tables.options import TableOptions
from prunelab.data.tables.scaling import PAYLOAD_BYTES
from prunelab.data.tables.sources import in_natural_order, is_folder, is_ignored, matching
from prunelab.data.tables.table_file import ROWS_PER_CHUNK, open_maybe_gzipped
from prunelab.intrusion.frames import FIVE_TUPLE, RAW_LINKS, TYPED_LINKS, Skip, five_tuple, parse_frame, protocol_of
from prunelab.intrusion.packets import PacketStore
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, explained, first_line, listing
from prunelab.support.files import as_unicode

# tcpdump and logrotate put a number after the suffix of a rotated file.
NAME = re.compile(r"[^.].*\.(pcap|pcapng|cap)[._-]?\d*(\.gz)?", re.IGNORECASE | re.DOTALL)
SECTION = b"\x0a\x0d\x0d\x0a"
MAGIC = {SECTION, *(magic.to_bytes(4) for magic in pcap.MAGIC_TO_PKT_HDR)}
MOST_BLOCK_BYTES = 2**24
# The codes of an interface's options if_tsresol, if_fcslen and if_tsoffset, and of a packet's flags.
RESOLUTION, FCS_LENGTH, TIME_OFFSET, FLAGS = 9, 13, 14, 2
MICROSECONDS, NANOSECONDS = 10**6, 10**9
# What goes beside a packet's answer.
PASSED = ("time", *FIVE_TUPLE)
PACKET_BLOCKS = {
    pcapng.PCAPNG_BT_EPB: (pcapng.EnhancedPacketBlock, pcapng.EnhancedPacketBlockLE),
    pcapng.PCAPNG_BT_PB: (pcapng.PacketBlock, pcapng.PacketBlockLE),
}


def is_capture(path: Path) -> bool:
    return bool(NAME.fullmatch(path.name))


class Record(NamedTuple):
    """One captured frame, without any frame check sequence."""

    link: int
    frame: bytes
    is_cut: bool  # whether the capture's snap length left out its end
    time: tuple[int, int] | None  # the ticks since 1970, and those of a second

    @classmethod
    def of(cls, link: int, captured: bytes, length: int, check_bytes: int, time: tuple[int, int] | None) -> "Record":
        """Make a record from the captured bytes of a frame that had `length` bytes on the wire."""
        end = max(max(length, len(captured)) - check_bytes, 0)
        return cls(link, captured[:end], len(captured) < end, time)

    def passed(self) -> tuple[str, ...]:
        """Return the texts of `PASSED`. The time is in seconds since 1970, as in Zeek's logs."""
        time = ""
        if self.time:
            ticks, per_second = self.time
            time = f"{Decimal(ticks) / per_second:.{6 if per_second <= MICROSECONDS else 9}f}"
        return time, *five_tuple(self.frame, self.link)


# Its number in the capture, its header features, its payload and its record.
Packet: TypeAlias = tuple[int, tuple[int, ...], bytes, Record]


class _Interface(NamedTuple):
    """What a pcapng file says of all the packets from one interface."""

    link: int
    check_bytes: int
    per_second: int
    offset: int  # in seconds

    @classmethod
    def of(cls, block: bytes, order: str) -> "_Interface":
        options = block[16:-4]
        # The option if_fcslen is in bits by the specification, and some programs write bytes.
        size = _option(options, order, FCS_LENGTH)
        resolution = _option(options, order, RESOLUTION, default=6)
        per_second = (2 if resolution >> 7 else 10) ** (resolution & 127)
        offset = _option(options, order, TIME_OFFSET, signed=True)
        return cls(struct.unpack_from(f"{order}H", block, 8)[0], size // 8 or size, per_second, offset)


def frames(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield (link type, frame) for each packet."""
    return ((each.link, each.frame) for each in records(path))


def records(path: Path) -> Iterator[Record]:
    with explained(f"Cannot read {path}"):
        stream = open_maybe_gzipped(path, "rb")
    with stream:
        yield from records_in(stream, path)


def records_in(stream: Any, path: Path) -> Iterator[Record]:
    """Yield the records of a buffered stream, which need not be seekable."""
    number = 1
    try:
        for found in (_pcapng if stream.peek(4)[:4] == SECTION else _pcap)(stream):
            yield found
            number += 1
    except EOFError as error:
        raise PrunelabError(
            f"{path} is cut off in packet {number}. Copy it again, or keep the whole packets with editcap."
        ) from error
    except (UnpackError, ValueError, IndexError, OSError, struct.error, zlib.error) as error:
        raise PrunelabError(f"Cannot read packet {number} of {path}: {first_line(error)}.") from error


def _exactly(stream: IO[bytes], size: int, or_end: bool = False) -> bytes:
    if not 0 <= size <= MOST_BLOCK_BYTES:
        raise ValueError(f"it claims a length of {size:,} bytes, so the file is damaged")
    content = stream.read(size)
    if len(content) < size and (content or not or_end):
        raise EOFError
    return content


def _pcap(stream: IO[bytes]) -> Iterator[Record]:
    start = _exactly(stream, pcap.FileHdr.__hdr_len__)
    header = pcap.FileHdr(start)
    record = pcap.MAGIC_TO_PKT_HDR.get(header.magic)
    if record is None:
        raise ValueError("the file is neither pcap nor pcapng")
    if getattr(record, "__byte_order__", ">") == "<":
        header = pcap.LEFileHdr(start)
    # The link type's upper bits give the check sequence's 16-bit words: as libpcap has them, or as a draft did.
    link = header.linktype
    words = link >> 28 if link >> 26 & 1 else (link >> 29) * (link >> 28 & 1)
    per_second = NANOSECONDS if header.magic == pcap.TCPDUMP_MAGIC_NANO else MICROSECONDS
    while content := _exactly(stream, record.__hdr_len__, or_end=True):
        packet = record(content)
        time = packet.tv_sec * per_second + packet.tv_usec, per_second
        yield Record.of(link & 0xFFFF, _exactly(stream, packet.caplen), packet.len, 2 * words, time)


def _pcapng(stream: IO[bytes]) -> Iterator[Record]:
    order = "<"
    interfaces: list[_Interface] = []
    while start := _exactly(stream, 12, or_end=True):
        if start[:4] == SECTION:
            order = "<" if start[8] == 0x4D else ">"
            interfaces = []
        kind, length = struct.unpack_from(f"{order}II", start)
        block = start + _exactly(stream, length - 12)
        little = order == "<"
        if kind == pcapng.PCAPNG_BT_IDB:
            interfaces.append(_Interface.of(block, order))
        elif kind in (pcapng.PCAPNG_BT_EPB, pcapng.PCAPNG_BT_PB):
            packet = PACKET_BLOCKS[kind][little](block)
            link, check_bytes, per_second, offset = interfaces[packet.iface_id]
            options_start = 28 + -(-packet.caplen // 4) * 4  # the frame is padded to a multiple of four bytes
            own = _option(block[options_start:-4], order, FLAGS) >> 5 & 15
            time = (packet.ts_high << 32 | packet.ts_low) + offset * per_second, per_second
            yield Record.of(link, packet.pkt_data, packet.pkt_len, own or check_bytes, time)
        elif kind == pcapng.PCAPNG_BT_SPB:
            (length,) = struct.unpack_from(f"{order}I", block, 8)
            yield Record.of(interfaces[0].link, block[12:-4][:length], length, interfaces[0].check_bytes, None)


def _option(options: bytes, order: str, wanted: int, default: int = 0, signed: bool = False) -> int:
    """Return the number that a block's option holds."""
    while len(options) >= 4:
        code, size = struct.unpack_from(f"{order}HH", options)
        if code == wanted:
            return int.from_bytes(options[4 : 4 + size], "little" if order == "<" else "big", signed=signed)
        options = options[4 + -(-size // 4) * 4 :]
    return default


def capture_files(path: Path) -> list[Path]:
    files = in_natural_order(list(path.rglob("*"))) if is_folder(path) else matching(path) or [path]
    return [file for file in files if is_capture(file) and file.is_file()]


class Captures:
    """Captures as a source of rows. A label is the first folder within `path`, or the parent if several are named."""

    def __init__(self, path: Path, options: TableOptions, passes: bool) -> None:
        self._path, self._options, self._passes = path, options, passes
        files, in_folder = capture_files(path), is_folder(path)
        depth = min(len({file.parent for file in files}), 2)
        places = {file: file.relative_to(path).parts if in_folder else file.parts[-depth:] for file in files}
        self.labels = {file: as_unicode(parts[0]) if len(parts) > 1 else None for file, parts in places.items()}
        if any(len(parts) > 2 and parts[0].lower() in PARTS for parts in places.values()):
            raise PrunelabError(f"{path} has a folder for each split. Give `--data {path}/train`, and `--test` too.")
        within = path.rglob("*") if in_folder else ()
        others = [file for file in within if file.is_file() and file not in places and file.parent != path]
        others += [file for file in matching(path) if file not in places]
        names = [file.name for file in others if not is_ignored(file)]
        if names:
            warn(f"{path}: {listing(sorted(names))} is not named as a capture is, and is not read.")

    def label_counts(self) -> Counter[str | None]:
        return Counter(label for file, label in self.labels.items() for _ in self._packets(file, PacketCounts()))

    def chunks(self) -> Iterator[Chunk]:
        tallies = {file: PacketCounts() for file in self.labels}
        for file, label in self.labels.items():
            packets = self._packets(file, tallies[file])
            while batch := list(islice(packets, ROWS_PER_CHUNK)):
                yield chunk_of(batch, file, label, self._options.unused, self._options.ipv4_only, self._passes)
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
    for number, record in enumerate(found, 1):
        link, frame, is_cut, _ = record
        if link not in TYPED_LINKS and link not in RAW_LINKS:
            raise PrunelabError(
                f"{file}, packet {number}: link type {link} is not read. Capture Ethernet, Linux cooked or raw IP."
            )
        parsed = parse_frame(frame, link, ipv4_only)
        if isinstance(parsed, Skip):
            tally.skipped[parsed] += 1
            tally.kinds[parsed.value if parsed is Skip.MALFORMED else f"of {protocol_of(frame, link)}"] += 1
        else:
            header, payload = parsed
            tally.read += 1
            tally.cut += is_cut and len(payload) < PAYLOAD_BYTES
            yield number, header, payload[:PAYLOAD_BYTES], record


def chunk_of(
    packets: list[Packet], file: Path, label: str | None, drop: tuple[str, ...], ipv4_only: bool, passes: bool
) -> Chunk:
    numbers, headers, payloads, found = zip(*packets, strict=True)
    store = PacketStore(np.array(headers, np.uint16), np.array(payloads, object), drop, ipv4_only)
    passed = dict(zip(PASSED, zip(*map(Record.passed, found), strict=True), strict=True)) if passes else {}
    return Chunk(store, file, np.array(numbers), [label], np.zeros(len(packets), np.int64), passed)


def report_tallies(
    path: Path, labels: dict[Path, str | None], tallies: dict[Path, PacketCounts], options: TableOptions
) -> None:
    for label in dict.fromkeys(labels.values()):
        own = [tally for file, tally in tallies.items() if labels[file] == label]
        if not any(each.read for each in own):
            held = [f"{count:,} {kind}" for kind, count in sum((each.kinds for each in own), Counter()).most_common()]
            raise PrunelabError(
                f"{path / (label or '')} has no frame that can be read: it holds {listing(held) or 'none'}. "
                f"Only {'IPv4' if options.ipv4_only else 'IP'} with whole headers is read."
            )
    empty = [file.name for file, tally in tallies.items() if not tally.read]
    if empty:
        warn(f"{path}: no frame in {listing(empty)} can be read.")
    read = sum(each.read for each in tallies.values())
    cut = sum(each.cut for each in tallies.values())
    skipped = sum((each.skipped for each in tallies.values()), Counter[Skip]())
    if skipped:
        counts = " and ".join(f"{count:,} {reason.value}" for reason, count in skipped.items())
        warn(f"{path}: of {read + skipped.total():,} frames, skipped {counts}.")
    if cut and "payload" not in options.drop:
        warn(
            f"{path}: {cut:,} of {read:,} packets were cut short by the capture's snap length, and the rest "
            "of their payloads counts as zeros. Capture whole packets, or train with `--drop payload`."
        )
