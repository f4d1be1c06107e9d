"""The C export as a target: compiled with the host's compiler, and run through its own example program."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.artifact.quantization import NumberFormat
from prunelab.structure.channels.cost_model import Remainder
from prunelab.support.errors import PrunelabError
from prunelab.targets.c.sources import CModel
from prunelab.targets.deployed import Deployed
from prunelab.targets.shipped import Shipped
from prunelab.targets.target import Bytes, PlanSpace, Target

# A further layer's code and scales take about the flash of so many parameters.
PARAMS_PER_LAYER = 100


class Flash(Bytes):
    """The bytes that the C export states."""

    kind = "flash"

    def estimator(self, space: PlanSpace) -> Callable[[Remainder], np.ndarray]:
        return lambda left: space.costs.sizes(left)["params"] + PARAMS_PER_LAYER * space.costs.splits(left)

    def measure(self, deployed: Deployed) -> float:
        return CModel.of(deployed, self.precision).flash


class C(Target):
    name, format = "c", "c"
    integer_kernels = False
    resources = {"flash": Flash}  # noqa: RUF012

    def check(self, deployed: Deployed, precision: NumberFormat) -> None:
        CModel.of(deployed, precision)

    def shipped(self, deployed: Deployed) -> nn.Module:
        """Return the C's twin in PyTorch, against which an export checks the compiled C."""
        model = CModel.of(deployed, deployed.number_format)
        if not model.reads_packets:
            return Shipped(model.deployed, model.run)
        # A packet's features are whole numbers, which their scaling and its undoing have moved a little.
        return Shipped(model.deployed, lambda batch: model.run(batch.mapped(torch.round)))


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
        return torch.tensor([row[1:] for row in self.answers(as_lines(inputs))])

    def answers(self, lines: Sequence[str], *flags: str) -> list[list[float]]:
        """Return the numbers that it prints for each line of input. The first is the class."""
        output = _run([*self._command, *flags], "The compiled C failed", "\n".join(lines) + "\n")
        return [[float(cell) for cell in line.split()] for line in output.splitlines()]


def as_lines(inputs: Tensor) -> list[str]:
    return [" ".join(f"{value:.9g}" for value in row) for row in inputs.flatten(1).tolist()]


def _run(command: list[str], problem: str, text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), f"exit status {done.returncode}")
        raise PrunelabError(f"{problem} ({cause}), so nothing was written.")
    return done.stdout
