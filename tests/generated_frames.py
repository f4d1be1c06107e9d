"""Ethernet frames of every kind that is read, each built from the features that it should give."""

import random
import struct
from functools import reduce
from operator import xor


def _transport(draw, protocol, payload):
    ports = draw.getrandbits(16), draw.getrandbits(16)
    if protocol == 6:
        words = draw.randint(5, 15)
        return struct.pack(">HH8xB7x", *ports, words << 4) + draw.randbytes(4 * words - 20) + payload, ports
    if protocol == 17:
        return struct.pack(">HH4x", *ports) + payload, ports
    return draw.randbytes(8 * (protocol in (1, 58))) + payload, (0, 0)


def _ipv6(draw, protocol, body, is_first, ttl):
    for kind in [44] * (not is_first) + draw.choices([0, 43, 44, 51, 60, 135], k=draw.choice([0, 0, 1, 4])):
        units, offset = draw.randint(0, 3), 0 if is_first else 8 * draw.randint(1, 8191)
        more = {44: 0, 51: 4 * units}.get(kind, 8 * units)
        body, protocol, is_first = struct.pack(">BBH4x", protocol, units, offset) + bytes(more) + body, kind, True
    words = [draw.getrandbits(32) for _ in range(8)]
    packet = struct.pack(">IHBB8I", 6 << 28 | draw.getrandbits(28), len(body), protocol, ttl, *words) + body
    return packet, struct.pack(">II", reduce(xor, words[:4]), reduce(xor, words[4:]))


def whole_frame(draw):
    """The frame, its header features and its payload."""
    version, ttl, payload = draw.choice([4, 6]), draw.getrandbits(8), draw.randbytes(draw.choice([0, 3, 20]))
    protocol, is_first = draw.choice([6, 6, 17, 17, 1 if version == 4 else 58, 50, 132]), draw.random() < 0.9
    body, ports = _transport(draw, protocol, payload) if is_first else (payload, (0, 0))
    if version == 6:
        packet, addresses = _ipv6(draw, protocol, body, is_first, ttl)
    else:
        words, addresses, offset = (
            draw.choice([5, 5, 6, 15]),
            draw.randbytes(8),
            0 if is_first else draw.randint(1, 8191),
        )
        header = struct.pack(">BxHxxHBBxx", 0x40 + words, 4 * words + len(body), offset, ttl, protocol)
        packet = header + addresses + bytes(4 * words - 20) + body
    features = (*ports, ttl, len(packet), *addresses, protocol == 6, protocol == 17, protocol not in (6, 17))
    kind, ppp = (0x0800, 0x21) if version == 4 else (0x86DD, 0x57)
    if labels := draw.choice([0, 0, 1, 3]):
        stack = (draw.getrandbits(32) & ~0x100 | 0x100 * (place == labels - 1) for place in range(labels))
        packet, (kind, ppp) = (
            struct.pack(f">{labels}I", *stack) + packet,
            draw.choice([(0x8847, 0x281), (0x8848, 0x283)]),
        )
    if draw.random() < 0.3:
        number = ppp.to_bytes(1 if ppp < 256 and draw.random() < 0.5 else 2)
        packet, kind = struct.pack(">BxHH", 0x11, 7, len(number + packet)) + number + packet, 0x8864
    tags = b"".join(
        struct.pack(">HH", draw.choice([0x8100, 0x88A8, 0x9100]), 7) for _ in range(draw.choice([0, 0, 1, 3]))
    )
    return draw.randbytes(12) + tags + kind.to_bytes(2) + packet, tuple(map(int, features)), payload


def frames_of_all_kinds(count, seed):
    """A third are whole, a third cut short, and a third have some bytes changed."""
    draw = random.Random(seed)
    for number in range(count):
        frame = bytearray(whole_frame(draw)[0])
        for _ in range(draw.randint(1, 4) * (number % 3 == 1)):
            frame[draw.randrange(12, len(frame))] = draw.choice(
                [draw.getrandbits(8), 0, 1, 6, 17, 44, 0x4F, 0x60, 0x81]
            )
        yield bytes(frame[: draw.randrange(len(frame))] if number % 3 == 2 else frame)
