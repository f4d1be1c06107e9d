"""The interfaces of a target whose files come from the runtime's own converter, and take inputs of one size."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from torch import nn

from prunelab.artifact.quantization import NumberFormat
from prunelab.support.console import native_output
from prunelab.support.errors import explained
from prunelab.targets.deployed import Deployed, Runner
from prunelab.targets.latency import Latency
from prunelab.targets.probing.script import time_conversion
from prunelab.targets.shipped import FixedSize, Shipped
from prunelab.targets.target import Target, TimedTarget
from prunelab.targets.timing import Stopwatch, Timed

# The contents of an export's files, by the endings of their names.
Files: TypeAlias = Mapping[str, bytes]
OTHER_FORMAT = "`--format onnx` may express it."

# A conversion takes seconds, so a model's files are kept, by target and batch size.
_converted: WeakKeyDictionary[Deployed, dict[tuple[str, int], Files]] = WeakKeyDictionary()


class Session(Protocol):
    """An export that is open in its runtime."""

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run one batch. Inputs and outputs are flat lists, in the order of `Deployed.ports`."""


class FileTarget(Target):
    """A target with a converter. A subclass implements `require_installed`, `convert` and `open`.

    Attributes:
        runtime: Its name in messages.
        endings: The ending of each file of an export, such as (".xml", ".bin"). The first is the model's.
    """

    runtime: ClassVar[str]
    endings: ClassVar[tuple[str, ...]]

    @abstractmethod
    def require_installed(self) -> None:
        """Raise `PrunelabError` with the install command if the runtime or converter is missing. Use `from_extra`."""

    @abstractmethod
    def convert(self, deployed: Deployed, batch: int) -> Files:
        """Convert the model for one batch size, with its `metadata()`, and in int8 if it has a `quantization`."""

    @abstractmethod
    def open(self, files: Files) -> Session:
        """Load the files into the runtime, to run with `timing.threads` threads."""

    def facts(self, files: Files) -> dict[str, Any]:
        """Return further fields of the `ExportResult`, such as `slow_operations`."""
        return {}

    def sources(self, deployed: Deployed, files: Files, name: str) -> Files:
        """Return the source files that go with an export, for a program's build. Their symbols start with `name`."""
        return {}

    @classmethod
    def paths(cls, path: Path) -> dict[str, Path]:
        """Return the path of each file by its ending, for an export whose model goes to `path`."""
        return {each: path.with_name(path.stem + each) for each in cls.endings} | {cls.endings[0]: path}

    def files(self, deployed: Deployed, batch: int = 1) -> Files:
        """Return the converted files, from the cache if they are there. The converter's errors become refusals."""
        known, key = _converted.setdefault(deployed, {}), (self.name, batch)
        if key not in known:
            self.require_installed()
            problem = f"The converter for {self.runtime} cannot express this model"
            with explained(problem, OTHER_FORMAT), native_output():
                known[key] = self.convert(deployed, batch)
        return known[key]

    def session(self, files: Files) -> Session:
        """Open the files without the runtime's output. Its errors become refusals."""
        with explained(f"{self.runtime} cannot run this model", OTHER_FORMAT), native_output():
            return self.open(files)

    def runner(self, deployed: Deployed, files: Files) -> Runner:
        """Return a function that runs the files on a batch of any size, one sample at a time."""
        return FixedSize(deployed, self.session(files).run, self.runtime)

    def check(self, deployed: Deployed, precision: NumberFormat) -> None:
        self.session(self.files(deployed))

    def shipped(self, deployed: Deployed) -> nn.Module:
        return Shipped(deployed, self.runner(deployed, self.files(deployed)))


class TimedFileTarget(FileTarget, TimedTarget):
    """A `FileTarget` with int8 kernels and latency budgets. A subclass also implements `version` and `time_layers`."""

    integer_kernels = True
    resources = {"latency": Latency}  # noqa: RUF012
    channel_multiple, most_widths = 8, 6

    def timed(self, deployed: Deployed) -> Timed:
        inputs = deployed.example_inputs(self.timing.batch).tensors
        session = self.session(self.files(deployed, self.timing.batch))
        return Stopwatch(partial(session.run, [each.numpy() for each in inputs]))

    def time_conversion(self) -> float:
        return time_conversion()
