"""The 1,515 features of a packet (Broggi et al. 2025), and how packets are held in memory."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import xor
from typing import Self

import numpy as np
import torch
from torch import Tensor

from prunelab.data.preprocessing import Preprocessing
from prunelab.data.tables.chunks import factorize
from prunelab.data.tables.scaling import HEADER_FEATURES, PACKET_FEATURES, PACKET_FIELDS, PAYLOAD_BYTES, kept_features

PROTOCOL_FLAGS = {"tcp": (1, 0, 0), "udp": (0, 1, 0), "other": (0, 0, 1)}


def fold_address(address: bytes) -> bytes:
    """Return an address in four bytes: for IPv6, the exclusive or of its four words."""
    words = struct.unpack(f">{len(address) // 4}I", address)
    return struct.pack(">I", reduce(xor, words))


@dataclass(frozen=True)
class PacketStore:
    """Packets in memory."""

    headers: np.ndarray  # (packets, 15) uint16
    payloads: np.ndarray  # bytes objects, so that a short packet takes little room
    drop: tuple[str, ...] = ()

    def read(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        chosen = rows.numpy()
        padded = np.array(self.payloads[chosen], f"S{PAYLOAD_BYTES}").view(np.uint8).reshape(-1, PAYLOAD_BYTES)
        return torch.from_numpy(np.concatenate([self.headers[chosen], padded], axis=1, dtype=np.float32))

    def shape(self) -> tuple[int, ...]:
        return (PACKET_FEATURES,)

    def digest(self) -> bytes:
        return self._digest

    @cached_property
    def _digest(self) -> bytes:
        content = hashlib.sha256(self.headers.tobytes())
        for payload in self.payloads:
            content.update(payload)
        return content.digest()

    def select(self, rows: np.ndarray) -> Self:
        return replace(self, headers=self.headers[rows], payloads=self.payloads[rows])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        headers, payloads = (np.concatenate([getattr(part, key) for part in parts]) for key in ("headers", "payloads"))
        return cls(headers, payloads, parts[0].drop)

    def identities(self) -> np.ndarray:
        kept = kept_features(self.drop)
        headers = np.ascontiguousarray(self.headers[:, kept[kept < HEADER_FEATURES]])
        used = 0 if "payload" in self.drop else PAYLOAD_BYTES
        pairs = zip(headers, self.payloads, strict=True)
        return factorize((header.tobytes(), payload[:used].rstrip(b"\0")) for header, payload in pairs)

    def column_groups(self) -> dict[str, np.ndarray]:
        kept = set(kept_features(self.drop).tolist())
        return {
            name: self.headers[:, list(features)]
            for name, features in PACKET_FIELDS.items()
            if name not in ("payload", "ports", "stime") and kept.issuperset(features)
        }
