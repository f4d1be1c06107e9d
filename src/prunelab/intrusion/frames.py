"""From a link-layer frame to a packet's features, as the packet table has them. `frame.c.j2` is the same in C."""

import socket
import struct
from enum import Enum
from functools import reduce
from operator import xor
from typing import NamedTuple

# By link type (tcpdump.org/linktypes.html): where the EtherType is, and where the header ends.
ETHERNET, LINUX_COOKED, LINUX_COOKED_2 = 1, 113, 276
TYPED_LINKS = {ETHERNET: (12, 14), LINUX_COOKED: (14, 16), LINUX_COOKED_2: (0, 20)}
# By link type: the bytes before an IP header that says its own version. 0 and 108 are loopback.
RAW_LINKS = {101: 0, 12: 0, 14: 0, 228: 0, 229: 0, 0: 4, 108: 4}

IPV4, IPV6, PPPOE = 0x0800, 0x86DD, 0x8864
VLAN_TAGS, MPLS = (0x8100, 0x88A8, 0x9100), (0x8847, 0x8848)
BY_VERSION = {4: IPV4, 6: IPV6}
BY_PPP_PROTOCOL = {0x21: IPV4, 0x57: IPV6, 0x281: MPLS[0], 0x283: MPLS[1]}
ETHER_TYPES = {0x0806: "ARP", IPV6: "IPv6", MPLS[0]: "MPLS", PPPOE: "PPPoE", 0x888E: "EAPOL", 0x88CC: "LLDP"}

ICMP, TCP, UDP, FRAGMENT, AUTHENTICATION, ICMPV6 = 1, 6, 17, 44, 51, 58
# With hop-by-hop, routing, destination options, mobility, HIP and Shim6 (RFC 8200). What follows ESP is encrypted.
EXTENSIONS = (FRAGMENT, AUTHENTICATION, 0, 43, 60, 135, 139, 140)
FIVE_TUPLE = ("srcip", "sport", "dstip", "dsport", "protocol")
# As in Zeek's logs, where ICMPv6 is icmp too.
PROTOCOL_NAMES = {ICMP: "icmp", TCP: "tcp", UDP: "udp"}
# The last three of the header features.
PROTOCOL_FLAGS = {"tcp": (1, 0, 0), "udp": (0, 1, 0), "other": (0, 0, 1)}


class Skip(Enum):
    NOT_IPV4 = "not IPv4"
    NOT_IP = "not IP"
    MALFORMED = "with cut or malformed headers"


class _Network(NamedTuple):
    """The fields of a packet's IP headers."""

    ttl: int
    length: int
    source: bytes
    destination: bytes
    protocol: int
    end: int  # the offset in the frame at which they end
    first: bool  # whether this is the first fragment, which alone has a transport header


def parse_frame(frame: bytes, link: int, ipv4_only: bool = False) -> tuple[tuple[int, ...], bytes] | Skip:
    """Return the 15 header features and the payload, which is all after the transport header, padding included.

    With `ipv4_only`, neither IPv6 nor PPPoE nor MPLS is read.
    """
    try:
        network = _network(frame, link, ipv4_only)
        if network is None:
            return Skip.NOT_IPV4 if ipv4_only else Skip.NOT_IP
        ports, payload = _transport(frame, network)
    except (IndexError, ValueError, struct.error):
        return Skip.MALFORMED
    if len(frame) < payload:
        return Skip.MALFORMED
    flags = PROTOCOL_FLAGS["tcp" if network.protocol == TCP else "udp" if network.protocol == UDP else "other"]
    addresses = fold_address(network.source) + fold_address(network.destination)
    return (*ports, network.ttl, network.length, *addresses, *flags), frame[payload:]


def five_tuple(frame: bytes, link: int) -> tuple[str, ...]:
    """Return the texts of `FIVE_TUPLE`, for a frame that `parse_frame` reads. Only TCP and UDP have ports."""
    network = _network(frame, link, ipv4_only=False)
    assert network
    family = socket.AF_INET if len(network.source) == 4 else socket.AF_INET6
    source, destination = (socket.inet_ntop(family, each) for each in (network.source, network.destination))
    has_ports = network.first and network.protocol in (TCP, UDP)
    ports = [str(each) if has_ports else "" for each in _transport(frame, network)[0]]
    return source, ports[0], destination, ports[1], PROTOCOL_NAMES.get(network.protocol, str(network.protocol))


def fold_address(address: bytes) -> bytes:
    """Return an address in four bytes: for IPv6, the exclusive or of its four words."""
    if len(address) == 4:
        return address
    words = struct.unpack(f">{len(address) // 4}I", address)
    return struct.pack(">I", reduce(xor, words))


def protocol_of(frame: bytes, link: int) -> str:
    """Name the protocol of a frame that is not IP, for a message."""
    if link not in TYPED_LINKS:
        return f"IP version {frame[RAW_LINKS[link]] >> 4}"
    kind, _ = _after_link(frame, link)
    return ETHER_TYPES.get(kind, "IEEE 802.3" if kind < 0x600 else f"EtherType {kind:#06x}")


def _network(frame: bytes, link: int, ipv4_only: bool) -> _Network | None:
    kind, start = _after_link(frame, link)
    if ipv4_only:
        return _ipv4(frame, start) if kind == IPV4 else None
    kind, start = _after_mpls(frame, *_after_pppoe(frame, kind, start))
    return _ipv4(frame, start) if kind == IPV4 else _ipv6(frame, start) if kind == IPV6 else None


def _after_link(frame: bytes, link: int) -> tuple[int, int]:
    """Return the EtherType behind any VLAN tags, and where its header starts."""
    if link not in TYPED_LINKS:
        return BY_VERSION.get(frame[RAW_LINKS[link]] >> 4, 0), RAW_LINKS[link]
    place, start = TYPED_LINKS[link]
    while (kind := frame[place] << 8 | frame[place + 1]) in VLAN_TAGS:
        place, start = start + 2, start + 4
    return kind, start


def _after_pppoe(frame: bytes, kind: int, start: int) -> tuple[int, int]:
    if kind != PPPOE:
        return kind, start
    # A PPP protocol's number ends with its first odd byte (RFC 1661).
    end = start + (7 if frame[start + 6] & 1 else 8)
    return BY_PPP_PROTOCOL.get(int.from_bytes(frame[start + 6 : end]), 0), end


def _after_mpls(frame: bytes, kind: int, start: int) -> tuple[int, int]:
    if kind not in MPLS:
        return kind, start
    while not frame[start + 2] & 1:  # the bottom of the stack
        start += 4
    return BY_VERSION.get(frame[start + 4] >> 4, 0), start + 4


def _ipv4(frame: bytes, start: int) -> _Network:
    first, length, fragment, ttl, protocol, source, destination = struct.unpack_from(">BxHxxHBBxx4s4s", frame, start)
    if first >> 4 != 4 or first & 15 < 5:
        raise ValueError
    return _Network(ttl, length, source, destination, protocol, start + 4 * (first & 15), fragment & 0x1FFF == 0)


def _ipv6(frame: bytes, start: int) -> _Network:
    first, length, protocol, hops, source, destination = struct.unpack_from(">BxxxHBB16s16s", frame, start)
    if first >> 4 != 6:
        raise ValueError
    end, is_first = start + 40, True
    while is_first and protocol in EXTENSIONS:
        following, units, offset = struct.unpack_from(">BBH4x", frame, end)
        is_first = protocol != FRAGMENT or offset >> 3 == 0
        end += 8 + units * (0 if protocol == FRAGMENT else 4 if protocol == AUTHENTICATION else 8)
        protocol = following
    protocol = ICMP if protocol == ICMPV6 else protocol
    return _Network(hops, min(40 + length, 65535), source, destination, protocol, end, is_first)


def _transport(frame: bytes, network: _Network) -> tuple[tuple[int, int], int]:
    """Return the ports, and where the payload starts."""
    if not network.first:
        return (0, 0), network.end
    if network.protocol not in (TCP, UDP):
        return (0, 0), network.end + 8 * (network.protocol == ICMP)
    size = 4 * (frame[network.end + 12] >> 4) if network.protocol == TCP else 8
    if network.protocol == TCP and size < 20:
        raise ValueError
    return struct.unpack_from(">HH", frame, network.end), network.end + size
