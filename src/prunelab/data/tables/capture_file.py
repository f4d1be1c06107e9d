"""The frames in a pcap or pcapng file.

dpkt's own readers pass a cut-off file in silence, and its pcapng reader gives every interface the first one's
link type. So the blocks are walked here, and dpkt reads each of them.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from dpkt import UnpackError, pcap, pcapng

from prunelab.data.tables.tidying import open_maybe_gzipped
from prunelab.errors import PrunelabError, explained, first_line

# tcpdump and logrotate put a number after the suffix of a rotated file.
NAME = re.compile(r"[^.].*\.(pcap|pcapng|cap)[._-]?\d*(\.gz)?", re.IGNORECASE | re.DOTALL)
SECTION = b"\x0a\x0d\x0d\x0a"
MAGIC = {SECTION, *(magic.to_bytes(4) for magic in pcap.MAGIC_TO_PKT_HDR)}
MOST_BLOCK_BYTES = 2**24
# The codes of an interface's option if_fcslen, and of a packet's flags.
FCS_LENGTH, FLAGS = 13, 2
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

    @classmethod
    def of(cls, link: int, captured: bytes, length: int, check_bytes: int) -> "Record":
        """Make a record from the captured bytes of a frame that had `length` bytes on the wire."""
        end = max(max(length, len(captured)) - check_bytes, 0)
        return cls(link, captured[:end], len(captured) < end)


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
    if (record := pcap.MAGIC_TO_PKT_HDR.get(header.magic)) is None:
        raise ValueError("the file is neither pcap nor pcapng")
    if getattr(record, "__byte_order__", ">") == "<":
        header = pcap.LEFileHdr(start)
    # The link type's upper bits give the check sequence's 16-bit words: as libpcap has them, or as a draft did.
    link = header.linktype
    words = link >> 28 if link >> 26 & 1 else (link >> 29) * (link >> 28 & 1)
    while content := _exactly(stream, record.__hdr_len__, or_end=True):
        packet = record(content)
        yield Record.of(link & 0xFFFF, _exactly(stream, packet.caplen), packet.len, 2 * words)


def _pcapng(stream: IO[bytes]) -> Iterator[Record]:
    order, links = "<", list[tuple[int, int]]()
    while start := _exactly(stream, 12, or_end=True):
        if start[:4] == SECTION:
            order, links = "<" if start[8] == 0x4D else ">", []
        kind, length = struct.unpack_from(f"{order}II", start)
        block = start + _exactly(stream, length - 12)
        little = order == "<"
        if kind == pcapng.PCAPNG_BT_IDB:
            # The option if_fcslen is in bits by the specification, and some programs write bytes.
            size = _option(block[16:-4], order, FCS_LENGTH)
            links.append((struct.unpack_from(f"{order}H", block, 8)[0], size // 8 or size))
        elif kind in (pcapng.PCAPNG_BT_EPB, pcapng.PCAPNG_BT_PB):
            packet = PACKET_BLOCKS[kind][little](block)
            link, check_bytes = links[packet.iface_id]
            options_start = 28 + -(-packet.caplen // 4) * 4  # the frame is padded to a multiple of four bytes
            own = _option(block[options_start:-4], order, FLAGS) >> 5 & 15
            yield Record.of(link, packet.pkt_data, packet.pkt_len, own or check_bytes)
        elif kind == pcapng.PCAPNG_BT_SPB:
            (length,) = struct.unpack_from(f"{order}I", block, 8)
            yield Record.of(links[0][0], block[12:-4][:length], length, links[0][1])


def _option(options: bytes, order: str, wanted: int) -> int:
    """Return the number that a block's option holds, or 0."""
    while len(options) >= 4:
        code, size = struct.unpack_from(f"{order}HH", options)
        if code == wanted:
            return int.from_bytes(options[4 : 4 + size], "little" if order == "<" else "big")
        options = options[4 + -(-size // 4) * 4 :]
    return 0
