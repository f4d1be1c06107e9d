"""Targets whose files come from their makers' converters. Each file takes inputs of one size."""

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from torch import nn

from prunelab.console import native_output
from prunelab.data.batch import Batch
from prunelab.errors import explained
from prunelab.targets.deployed import Deployed, Runner
from prunelab.targets.fixed_size import FixedSize
from prunelab.targets.latency import Latency
from prunelab.targets.probing.script import time_conversion
from prunelab.targets.shipped import Shipped
from prunelab.targets.target import Target, TimedTarget
from prunelab.targets.timing import Timed

# The contents of an export's files, by the endings of their names.
Files: TypeAlias = Mapping[str, bytes]
OTHER_FORMAT = "`--format onnx` may express it."

# A conversion takes seconds.
_converted: WeakKeyDictionary[Deployed, dict[tuple[str, int], Files]] = WeakKeyDictionary()


class Session(Protocol):
    """A file, opened in its runtime."""

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs, in the order of the model's own."""


class FileTarget(Target):
    """`runtime` is its name in messages. An export has a file for each of `endings`, and the first is the model."""

    runtime: ClassVar[str]
    endings: ClassVar[tuple[str, ...]]

    @abstractmethod
    def require_installed(self) -> None:
        """Refuse with the command that installs the runtime and its converter, if either is missing."""

    @abstractmethod
    def convert(self, deployed: Deployed, batch: int) -> Files:
        """The model at its own precision, with its metadata."""

    @abstractmethod
    def open(self, files: Files) -> Session:
        """With the threads of `timing`."""

    def facts(self, files: Files) -> dict[str, Any]:
        """Fields for the export's result."""
        return {}

    def sources(self, deployed: Deployed, files: Files, name: str) -> Files:
        """The further files that an export has for a program's build. Their symbols start with `name`."""
        return {}

    @classmethod
    def paths(cls, path: Path) -> dict[str, Path]:
        """Where each file of an export goes, by its ending."""
        return {each: path.with_name(path.stem + each) for each in cls.endings} | {cls.endings[0]: path}

    def files(self, deployed: Deployed, batch: int = 1) -> Files:
        if (key := (self.name, batch)) not in (known := _converted.setdefault(deployed, {})):
            self.require_installed()
            with (
                explained(f"The converter for {self.runtime} cannot express this model", OTHER_FORMAT),
                native_output(),
            ):
                known[key] = self.convert(deployed, batch)
        return known[key]

    def session(self, files: Files) -> Session:
        with explained(f"{self.runtime} cannot run this model", OTHER_FORMAT), native_output():
            return self.open(files)

    def runner(self, deployed: Deployed, files: Files) -> Runner:
        return FixedSize(deployed, self.session(files).run, self.runtime)

    def check(self, deployed: Deployed, int8: bool) -> None:
        self.session(self.files(deployed))

    def shipped(self, deployed: Deployed) -> nn.Module:
        return Shipped(deployed, self.runner(deployed, self.files(deployed)))


class TimedFileTarget(FileTarget, TimedTarget):
    integer_kernels = True
    resources = {"latency": Latency}  # noqa: RUF012
    channel_multiple, most_widths = 8, 6

    def timed(self, deployed: Deployed) -> Timed:
        inputs = Batch.of(deployed.made_up_inputs(self.timing.batch)).tensors
        return _Timed(self.session(self.files(deployed, self.timing.batch)), [each.numpy() for each in inputs])

    def draft(self, deployed: Deployed) -> Timed:
        return self.timed(deployed)

    def time_conversion(self) -> float:
        return time_conversion()


class _Timed:
    def __init__(self, session: Session, inputs: list[np.ndarray]) -> None:
        self._session, self._inputs = session, inputs

    def once(self) -> float:
        started = time.perf_counter()
        self._session.run(self._inputs)
        return time.perf_counter() - started
