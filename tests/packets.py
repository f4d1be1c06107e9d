"""Frames, captures and packet tables for the tests, built with dpkt."""

import socket
import struct

import dpkt
import numpy as np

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
