"""From a link-layer frame to a packet's features, as the packet table has them."""

import struct
from enum import Enum

from prunelab.data.tables.packets import PROTOCOL_FLAGS

IPV4 = b"\x08\x00"
VLAN_TAGS = (b"\x81\x00", b"\x88\xa8", b"\x91\x00")
# By link type (tcpdump.org/linktypes.html): where the EtherType is, and where the header ends.
ETHERNET, LINUX_COOKED, LINUX_COOKED_2 = 1, 113, 276
TYPED_LINKS = {ETHERNET: (12, 14), LINUX_COOKED: (14, 16), LINUX_COOKED_2: (0, 20)}
# By link type: the bytes before an IP header that says its own version. 0 and 108 are loopback.
RAW_LINKS = {101: 0, 12: 0, 14: 0, 228: 0, 229: 0, 0: 4, 108: 4}
ETHER_TYPES = {0x0806: "ARP", 0x86DD: "IPv6", 0x8847: "MPLS", 0x8864: "PPPoE", 0x888E: "EAPOL", 0x88CC: "LLDP"}
ICMP, TCP, UDP = 1, 6, 17


class Skip(Enum):
    NOT_IPV4 = "not IPv4"
    MALFORMED = "with cut or malformed headers"


def parse_frame(frame: bytes, link: int) -> tuple[tuple[int, ...], bytes] | Skip:
    """The 15 header features, and the payload: all after the transport header, the frame's padding included."""
    if link in TYPED_LINKS:
        place, start = TYPED_LINKS[link]
        while frame[place : place + 2] in VLAN_TAGS:
            place, start = start + 2, start + 4
        if len(frame) < start:
            return Skip.MALFORMED
        if frame[place : place + 2] != IPV4:
            return Skip.NOT_IPV4
    else:
        start = RAW_LINKS[link]
        if len(frame) > start and frame[start] >> 4 != 4:
            return Skip.NOT_IPV4
    if len(frame) < start + 20:
        return Skip.MALFORMED
    first, _, length, _, fragment, ttl, protocol = struct.unpack_from(">BBHHHBB", frame, start)
    transport = payload = start + 4 * (first & 15)
    ports = (0, 0)
    # Only a packet's first fragment has a transport header.
    if fragment & 0x1FFF == 0 and protocol in (ICMP, TCP, UDP):
        payload += 20 if protocol == TCP else 8
        if len(frame) < payload or (protocol == TCP and frame[transport + 12] >> 4 < 5):
            return Skip.MALFORMED
        if protocol == TCP:
            payload = transport + 4 * (frame[transport + 12] >> 4)
        if protocol != ICMP:
            ports = struct.unpack_from(">HH", frame, transport)
    if first >> 4 != 4 or first & 15 < 5 or len(frame) < payload:
        return Skip.MALFORMED
    flags = PROTOCOL_FLAGS[{TCP: "tcp", UDP: "udp"}.get(protocol, "other")]
    return (*ports, ttl, length, *frame[start + 12 : start + 20], *flags), frame[payload:]


def protocol_of(frame: bytes, link: int) -> str:
    """What a frame holds, for a message."""
    if link not in TYPED_LINKS:
        return f"IP version {int.from_bytes(frame[RAW_LINKS[link] :][:1]) >> 4}"
    place, start = TYPED_LINKS[link]
    while frame[place : place + 2] in VLAN_TAGS:
        place, start = start + 2, start + 4
    kind = int.from_bytes(frame[place : place + 2])
    return ETHER_TYPES.get(kind, "IEEE 802.3" if kind < 0x600 else f"EtherType {kind:#06x}")
