"""The frames in a pcap or pcapng file.

dpkt's own readers pass a cut-off file in silence, and its pcapng reader gives every interface the first one's
link type. So the blocks are walked here, and dpkt reads each of them.
"""

import gzip
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from dpkt import UnpackError, pcap, pcapng

from prunelab.errors import PrunelabError, first_line

SUFFIXES = (".pcap", ".pcapng", ".cap")
SECTION = b"\x0a\x0d\x0d\x0a"
MOST_BLOCK_BYTES = 2**24


def is_capture(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(SUFFIXES) and not path.name.startswith(".")


def frames(path: Path) -> Iterator[tuple[int, bytes]]:
    """(link type, frame) for each packet."""
    number = 1
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as stream:
            magic = stream.read(4)
            stream.seek(0)
            for found in (_pcapng if magic == SECTION else _pcap)(stream):  # type: ignore[arg-type]
                yield found
                number += 1
    except EOFError as error:
        raise PrunelabError(
            f"{path} is cut off in packet {number}. Copy it again, or keep the whole packets with editcap."
        ) from error
    except (UnpackError, ValueError, IndexError, OSError, struct.error) as error:
        raise PrunelabError(f"Cannot read packet {number} of {path}: {first_line(error)}.") from error


def _exactly(stream: IO[bytes], size: int, or_end: bool = False) -> bytes:
    if not 0 <= size <= MOST_BLOCK_BYTES:
        raise ValueError(f"it claims a length of {size:,} bytes, so the file is damaged")
    content = stream.read(size)
    if len(content) < size and (content or not or_end):
        raise EOFError
    return content


def _pcap(stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    start = _exactly(stream, pcap.FileHdr.__hdr_len__)
    header = pcap.FileHdr(start)
    if (record := pcap.MAGIC_TO_PKT_HDR.get(header.magic)) is None:
        raise ValueError("the file is neither pcap nor pcapng")
    if getattr(record, "__byte_order__", ">") == "<":
        header = pcap.LEFileHdr(start)
    while content := _exactly(stream, record.__hdr_len__, or_end=True):
        # The link type's upper bits tell of a frame check sequence.
        yield header.linktype & 0xFFFF, _exactly(stream, record(content).caplen)


def _pcapng(stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    order, links = "<", list[int]()
    while start := _exactly(stream, 12, or_end=True):
        if start[:4] == SECTION:
            order, links = "<" if start[8] == 0x4D else ">", []
        kind, length = struct.unpack_from(f"{order}II", start)
        block = start + _exactly(stream, length - 12)
        little = order == "<"
        if kind == pcapng.PCAPNG_BT_IDB:
            links.append(struct.unpack_from(f"{order}H", block, 8)[0])
        elif kind == pcapng.PCAPNG_BT_EPB:
            packet = (pcapng.EnhancedPacketBlockLE if little else pcapng.EnhancedPacketBlock)(block)
            yield links[packet.iface_id], packet.pkt_data
        elif kind == pcapng.PCAPNG_BT_PB:
            packet = (pcapng.PacketBlockLE if little else pcapng.PacketBlock)(block)
            yield links[packet.iface_id], packet.pkt_data
        elif kind == pcapng.PCAPNG_BT_SPB:
            yield links[0], block[12:-4][: struct.unpack_from(f"{order}I", block, 8)[0]]
