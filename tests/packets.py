"""Frames, captures and packet tables for the tests, built with dpkt."""

import socket
import struct

import dpkt
import numpy as np

from prunelab.intrusion.frames import Skip

HEADER = "srcip,sport,dstip,dsport,protocol_m,sttl,total_len,payload,stime,label"


def ip(transport, protocol, **fields):
    addresses = {"src": socket.inet_aton("10.0.0.1"), "dst": socket.inet_aton("192.168.1.200")}
    return bytes(dpkt.ip.IP(p=protocol, ttl=63, data=transport, **addresses, **fields))


def udp(payload, sport=5353):
    return ip(dpkt.udp.UDP(sport=sport, dport=60000, ulen=8 + len(payload), data=payload), 17)


def ethernet(packet, kind=0x0800, tags=()):
    return b"\xaa" * 12 + b"".join(struct.pack(">HH", tag, 7) for tag in tags) + struct.pack(">H", kind) + packet


def write_capture(path, frames, link=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:
        writer = (dpkt.pcapng if path.suffix == ".pcapng" else dpkt.pcap).Writer(stream, linktype=link)
        for frame in frames:
            writer.writepkt(frame, ts=0)
    return path


def packet_lines(counts, copies=1):
    """That many rows for each label; the first payload bytes tell the class. Each row comes `copies` times."""
    generator = np.random.RandomState(0)
    lines = [HEADER]
    for number, (label, count) in enumerate(counts.items()):
        noise = generator.bytes(4 * count).hex()
        for row in range(count):
            payload = "00" * 4 * number + "ff" * 4 + noise[8 * (row // copies) :][:8]
            lines.append(f"10.0.0.1,5353,192.168.1.200,60000,udp,63,100,{payload},{row},{label}")
    return lines


def write_lines(path, lines):
    path.write_text("\n".join(lines) + "\n")
    return path


ADDRESSES = (10, 0, 0, 1, 192, 168, 1, 200)
TCP_WITH_OPTIONS = dpkt.tcp.TCP(sport=80, dport=443, off=6, opts=b"\1" * 4, data=b"hi")
ECHO = dpkt.icmp.ICMP(type=8, data=dpkt.icmp.ICMP.Echo(id=1, seq=2, data=b"ping"))
PLAIN = ((5353, 60000, 63, 31, *ADDRESSES, 0, 1, 0), b"abc")
# For the Python parser and the C one: (frame, link type, header features and payload).
FRAMES = [
    (ethernet(udp(b"abc")), 1, PLAIN),
    (ethernet(udp(b"abc"), tags=[0x88A8, 0x8100]), 1, PLAIN),
    (bytes(dpkt.sll.SLL(ethtype=0x0800)) + udp(b"abc"), 113, PLAIN),
    (bytes(dpkt.sll2.SLL2(ethtype=0x0800)) + udp(b"abc"), 276, PLAIN),
    (udp(b"abc"), 101, PLAIN),
    (ethernet(udp(b"abc")) + b"\0\7", 1, (PLAIN[0], b"abc\0\7")),
    (ethernet(udp(b"")), 1, ((5353, 60000, 63, 28, *ADDRESSES, 0, 1, 0), b"")),
    (ethernet(ip(TCP_WITH_OPTIONS, 6, hl=6, opts=b"\1" * 4)), 1, ((80, 443, 63, 50, *ADDRESSES, 1, 0, 0), b"hi")),
    (ethernet(ip(ECHO, 1)), 1, ((0, 0, 63, 32, *ADDRESSES, 0, 0, 1), b"ping")),
    (ethernet(ip(b"igmp", 2)), 1, ((0, 0, 63, 24, *ADDRESSES, 0, 0, 1), b"igmp")),
    (ethernet(ip(b"later", 17, offset=185)), 1, ((0, 0, 63, 25, *ADDRESSES, 0, 1, 0), b"later")),
    (ethernet(b"\0" * 28, kind=0x0806), 1, Skip.NOT_IP),
    (b"\x50" + b"\0" * 47, 101, Skip.NOT_IP),
    (ethernet(b"\x44" + udp(b"abc")[1:]), 1, Skip.MALFORMED),
]
