"""Checking what a detector's compiled C has beside its scores: the signal for unfamiliar rows, and the frame parser."""

import struct

import numpy as np
import torch
from torch import Tensor

from prunelab.artifact.detector import Familiar
from prunelab.data.tables.scaling import PACKET_FEATURES, PAYLOAD_BYTES
from prunelab.intrusion.frames import ETHERNET, Skip, parse_frame
from prunelab.support.errors import PrunelabError
from prunelab.targets.c.sources import CModel
from prunelab.targets.c.target import Program, as_lines
from prunelab.targets.writing import require_same


def check_detector(program: Program, model: CModel, inputs: Tensor) -> None:
    familiar = model.deployed.manifest.familiar
    if familiar:
        _check_signal(program, familiar, inputs)
    if model.reads_packets:
        _check_frames(program, model)


def _check_signal(program: Program, familiar: Familiar, inputs: Tensor) -> None:
    classes, signals = np.array(program.answers(as_lines(inputs), "--unfamiliar"), int).T
    counts = familiar.new_values(inputs[:, list(familiar.places)].numpy(), classes)
    if (signals != np.where(counts > familiar.most_new, counts, 0)).any():
        raise PrunelabError("The C finds other inputs unfamiliar than prunelab does, so nothing was written.")


def _check_frames(program: Program, model: CModel) -> None:
    frames = trial_frames()
    parsed = [features_of(frame, model.ipv4_only) for frame in frames]
    # A frame that the C cannot read has no scores.
    scores = [row[1:] for row in program.answers([frame.hex() for frame in frames], "--frames")]
    if [each is None for each in parsed] != [not each for each in scores]:
        raise PrunelabError("The C reads other frames than prunelab does, so nothing was written.")
    readable = torch.stack([each for each in parsed if each is not None])
    require_same(torch.tensor([each for each in scores if each]), model.twin(readable))


def trial_frames() -> list[bytes]:
    """Return frames of TCP, UDP and ICMP, with and without VLAN; IPv6 in MPLS in PPPoE; and two unreadable ones."""
    generator = np.random.RandomState(0)
    frames = []
    for protocol, tag, size in ((6, b"", 1600), (17, b"\x81\x00\x00\x07", 90), (1, b"", 20)):
        header = struct.pack(">BBHHHBBH", 0x45, 0, 20 + size, 0, 0, 64, protocol, 0) + generator.bytes(8)
        transport = generator.bytes(12) + b"\x50" + generator.bytes(size - 13)
        frames.append(generator.bytes(12) + tag + b"\x08\x00" + header + transport)
    tunnels = bytes.fromhex("8864 1100 0001 0062 0281 00010140")
    header = struct.pack(">IHBB", 6 << 28, 52, 60, 64) + generator.bytes(32) + b"\x11" + bytes(7)
    frames.append(generator.bytes(12) + tunnels + header + generator.bytes(44))
    return [*frames, frames[0][:40], bytes(12) + b"\x08\x06" + bytes(46)]


def features_of(frame: bytes, ipv4_only: bool = False) -> Tensor | None:
    parsed = parse_frame(frame, ETHERNET, ipv4_only)
    if isinstance(parsed, Skip):
        return None
    values = [*parsed[0], *parsed[1][:PAYLOAD_BYTES]]
    return torch.tensor(values + [0] * (PACKET_FEATURES - len(values)), dtype=torch.float32)
