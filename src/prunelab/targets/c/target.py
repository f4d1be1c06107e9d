"""The C export as a target: compiled with the host's compiler, and run through its own example program."""

import os
import shlex
import shutil
import struct
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.artifact.quantization import NumberFormat
from prunelab.data.tables.frames import ETHERNET, Skip, parse_frame
from prunelab.data.tables.scaling import PACKET_FEATURES, PAYLOAD_BYTES
from prunelab.structure.channels.cost_model import Remainder
from prunelab.support.errors import PrunelabError
from prunelab.targets.c.sources import CModel
from prunelab.targets.deployed import Deployed
from prunelab.targets.shipped import Shipped
from prunelab.targets.target import Bytes, PlanSpace, Target


class Flash(Bytes):
    """The bytes that the C export states."""

    kind = "flash"

    def estimator(self, space: PlanSpace) -> Callable[[Remainder], np.ndarray]:
        return lambda left: space.costs.sizes(left)["params"]

    def measure(self, deployed: Deployed) -> float:
        return CModel.of(deployed, self.precision).flash


class C(Target):
    name, format = "c", "c"
    integer_kernels = False
    resources = {"flash": Flash}  # noqa: RUF012

    def check(self, deployed: Deployed, int8: NumberFormat) -> None:
        CModel.of(deployed, int8)

    def shipped(self, deployed: Deployed) -> nn.Module:
        """Return the C's twin in PyTorch, against which an export checks the compiled C."""
        model = CModel.of(deployed, deployed.precision)
        # A packet's features are whole numbers, which their scaling and its undoing have moved a little.
        return Shipped(model.deployed, (lambda x: model.twin(x.round())) if model.reads_packets else model.twin)


def host_compiler() -> list[str] | None:
    for command in filter(None, map(shlex.split, [os.environ["CC"]] if "CC" in os.environ else ["cc", "gcc", "clang"])):
        if shutil.which(command[0]):
            return command
    return None


class Program:
    """The compiled example program of a C export, which runs with room for `stack` more bytes of stack."""

    def __init__(self, compiler: list[str], folder: Path, stack: int) -> None:
        self._command = [str(folder / "example")]
        files = [str(folder / name) for name in ("model.c", "main.c")]
        _run([*compiler, "-std=c99", "-O1", *files, "-o", *self._command, "-lm"], "The C did not compile")
        if sys.platform != "win32":
            # A large model's activations are more than a process's usual stack.
            with_larger_stack = f'ulimit -s {stack // 1024 + 8192} 2>/dev/null; exec "$0" "$@"'
            self._command = ["sh", "-c", with_larger_stack, *self._command]

    def scores(self, inputs: Tensor) -> Tensor:
        return torch.tensor(self._answers([], _lines(inputs)))

    def unfamiliar(self, inputs: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Return each input's class, and its signal for unfamiliar traffic."""
        output = _run([*self._command, "--unfamiliar"], "The compiled C failed", "\n".join(_lines(inputs)) + "\n")
        classes, signals = np.array(output.split(), int).reshape(-1, 2).T
        return classes, signals

    def frame_scores(self, frames: Sequence[bytes]) -> list[list[float]]:
        """Return each frame's scores, which are empty for a frame that the C cannot read."""
        return self._answers(["--frames"], [frame.hex() for frame in frames])

    def _answers(self, flags: list[str], lines: list[str]) -> list[list[float]]:
        output = _run([*self._command, *flags], "The compiled C failed", "\n".join(lines) + "\n")
        return [[float(cell) for cell in line.split()[1:]] for line in output.splitlines()]


def _lines(inputs: Tensor) -> list[str]:
    return [" ".join(f"{value:.9g}" for value in row) for row in inputs.flatten(1).tolist()]


def _run(command: list[str], problem: str, text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), f"exit status {done.returncode}")
        raise PrunelabError(f"{problem} ({cause}), so nothing was written.")
    return done.stdout


def trial_frames() -> list[bytes]:
    """Return frames of TCP, UDP and ICMP, with and without VLAN; IPv6 in MPLS in PPPoE; and two unreadable ones."""
    generator, frames = np.random.RandomState(0), []
    for protocol, tag, size in ((6, b"", 1600), (17, b"\x81\x00\x00\x07", 90), (1, b"", 20)):
        header = struct.pack(">BBHHHBBH", 0x45, 0, 20 + size, 0, 0, 64, protocol, 0) + generator.bytes(8)
        transport = generator.bytes(12) + b"\x50" + generator.bytes(size - 13)
        frames.append(generator.bytes(12) + tag + b"\x08\x00" + header + transport)
    tunnels = bytes.fromhex("8864 1100 0001 0062 0281 00010140")
    header = struct.pack(">IHBB", 6 << 28, 52, 60, 64) + generator.bytes(32) + b"\x11" + bytes(7)
    frames.append(generator.bytes(12) + tunnels + header + generator.bytes(44))
    return [*frames, frames[0][:40], bytes(12) + b"\x08\x06" + bytes(46)]


def features_of(frame: bytes, ipv4_only: bool = False) -> Tensor | None:
    if isinstance(parsed := parse_frame(frame, ETHERNET, ipv4_only), Skip):
        return None
    values = [*parsed[0], *parsed[1][:PAYLOAD_BYTES]]
    return torch.tensor(values + [0] * (PACKET_FEATURES - len(values)), dtype=torch.float32)
