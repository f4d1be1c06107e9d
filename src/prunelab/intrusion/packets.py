"""Packets in memory, as the 1,515 features of Broggi et al. 2025, and the scaling that is fitted to them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from prunelab.data import ArrayPreprocessing, Feed, Preprocessing, Samples
from prunelab.data.dataset import RowKind
from prunelab.data.tables.chunks import factorize
from prunelab.data.tables.scaling import (
    HEADER_FEATURES,
    IGNORED,
    PACKET_FEATURES,
    PACKET_FIELDS,
    PAYLOAD_BYTES,
    PacketPreprocessing,
    kept_features,
)
from prunelab.support.console import note

# Standardised, the 1,500 payload bytes drown out the header, and a rarely used one is scaled up hundreds of times.
PAYLOAD_SCALE = 255.0
# The 15 header features get this deviation, since they say more than any 15 payload bytes.
HEADER_DEVIATION = 4.0


@dataclass(frozen=True)
class PacketStore:
    """Packets in memory."""

    kind: ClassVar[RowKind] = "packets"

    headers: np.ndarray  # (packets, 15) uint16
    payloads: np.ndarray  # bytes objects, so that a short packet takes little room
    drop: tuple[str, ...]
    ipv4_only: bool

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
        headers = np.concatenate([part.headers for part in parts])
        payloads = np.concatenate([part.payloads for part in parts])
        return replace(parts[0], headers=headers, payloads=payloads)

    def identities(self) -> np.ndarray:
        return factorize(self.row_bytes())

    def row_bytes(self) -> Iterator[bytes]:
        kept = kept_features(self.drop)
        headers = np.ascontiguousarray(self.headers[:, kept[kept < HEADER_FEATURES]])
        used = 0 if "payload" in self.drop else PAYLOAD_BYTES
        for header, payload in zip(headers, self.payloads, strict=True):
            yield header.tobytes() + payload[:used].rstrip(b"\0")

    def fit(self, train: Samples, tails: bool = False) -> PacketPreprocessing:
        if "addresses" in self.drop:
            note("The addresses are left out, since other networks have others. `--use addresses` keeps them.")
        mean, std = Feed(train, ArrayPreprocessing(), torch.device("cpu")).moments(most=50_000)
        varies = np.ptp(self.headers[train.rows.numpy()], axis=0) > 0
        scales = [std[i] / HEADER_DEVIATION if varies[i] else IGNORED for i in range(HEADER_FEATURES)]
        scales += [PAYLOAD_SCALE] * PAYLOAD_BYTES
        kept = kept_features(self.drop).tolist()
        return PacketPreprocessing(
            drop=self.drop,
            ipv4_only=self.ipv4_only,
            mean=tuple(mean[i] for i in kept),
            std=tuple(scales[i] for i in kept),
        )

    def column_groups(self) -> dict[str, np.ndarray]:
        kept = set(kept_features(self.drop).tolist())
        return {
            name: self.headers[:, list(features)]
            for name, features in PACKET_FIELDS.items()
            if name not in ("payload", "ports", "stime") and kept.issuperset(features)
        }
