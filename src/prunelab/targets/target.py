"""The interfaces of a target, which is a runtime that models ship to, and of the resources that budgets limit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import ClassVar

import numpy as np
from torch import nn
from torch.fx import Node

from prunelab.artifact import Manifest
from prunelab.artifact.quantization import NumberFormat
from prunelab.structure.channels.cost_model import CostModel, Remainder
from prunelab.structure.cost import LayerShape
from prunelab.support import distributed
from prunelab.support.errors import PrunelabError
from prunelab.targets.deployed import Deployed
from prunelab.targets.timing import LatencyOptions, Timed, TimingCache


class Target(ABC):
    """A runtime that models ship to. To add one, subclass this or `FileTarget`, and list it in `registry.TARGETS`.

    Attributes:
        name: What `target=` calls it, in lower case with hyphens.
        format: The format of its exports, as `export` names it.
        integer_kernels: Whether int8 layers compute in integers, so that activations need scales as weights do.
        fully_integer: Whether it has no floats at all, so that every tensor needs a scale.
        dynamic_scales: Whether a Linear layer in int8 can take its input's scale as it runs, if that is asked for.
        integer_tables: Whether its files hold embedding tables in int8.
        drops_unread_tokens: Whether its export computes only the first token where no other is read.
        precisions: The number formats that it runs. The first is the default.
        resources: For each kind of budget that it measures, such as "latency" or "flash", the class that does so.
        timing: The batch size and threads to run with, and how long to time for.
    """

    name: ClassVar[str]
    format: ClassVar[str]
    integer_kernels: ClassVar[bool]
    fully_integer: ClassVar[bool] = False
    dynamic_scales: ClassVar[bool] = False
    integer_tables: ClassVar[bool] = False
    drops_unread_tokens: ClassVar[bool] = False
    precisions: ClassVar[tuple[NumberFormat, ...]] = (NumberFormat.FLOAT32, NumberFormat.INT8)
    resources: ClassVar[Mapping[str, type["Resource"]]]

    def __init__(self, timing: LatencyOptions) -> None:
        self.timing = timing

    def require_suited(self, manifest: Manifest, deployed: Callable[[], Deployed], precision: NumberFormat) -> None:
        """Raise `PrunelabError` if this target is for another model or precision. By default it suits every model."""
        # A float model is scored in PyTorch, whatever the target.
        if precision.is_quantised and precision not in self.precisions:
            raise PrunelabError(f"{self.name} does not run {precision}. Use `--precision {self.precisions[0]}`.")

    def provenance(self) -> dict[str, str]:
        """Return what identifies this target in an artifact's record and in a checkpoint."""
        return {"target": self.name}

    @abstractmethod
    def check(self, deployed: Deployed, precision: NumberFormat) -> None:
        """Raise `PrunelabError`, naming the operation at fault, if the model cannot run at that precision."""

    @abstractmethod
    def shipped(self, deployed: Deployed) -> nn.Module:
        """Return a module that is called as the model is, and gives the export's outputs. `Shipped` makes one."""


class TimedTarget(Target):
    """A target that can be timed. To take latency budgets, it lists `Latency` in `resources`.

    Attributes:
        runtime: Its name in messages and measurements.
        channel_multiple: The multiple of channels that its kernels are fastest at.
        most_widths: The most widths at which a layer's input is timed, and likewise its output.
    """

    runtime: ClassVar[str]
    channel_multiple: int
    most_widths: ClassVar[int] = 12

    @property
    @abstractmethod
    def version(self) -> str:
        """The runtime's version. Cached layer times hold for one version only."""

    @abstractmethod
    def timed(self, deployed: Deployed) -> Timed:
        """Export the model, and return it ready to be timed with the batch size and threads of `timing`."""

    def draft(self, deployed: Deployed) -> Timed:
        """Return a quicker substitute for `timed`, for a search. Its time is only compared with other drafts'."""
        return self.timed(deployed)

    @abstractmethod
    def time_layers(self, shapes: Sequence[LayerShape], integer: bool) -> list[float]:
        """Measure the seconds that each layer takes for one batch, in int8 if `integer` and otherwise in floats."""

    @abstractmethod
    def time_conversion(self) -> float:
        """Measure the seconds that it takes to quantise or dequantise one value."""

    def layer_seconds(self, shapes: Collection[LayerShape], integer: bool) -> dict[LayerShape, float]:
        """Return each layer's seconds. Rank 0 measures those that are not in the cache."""
        keys = {shape: f"{'int8' if integer else 'float32'} {shape}" for shape in shapes}

        def look_up() -> list[float]:
            missing = {key: shape for shape, key in keys.items() if key not in self.cache.seconds}
            self.cache.fill(list(missing), lambda: self.time_layers(list(missing.values()), integer))
            return [self.cache.seconds[key] for key in keys.values()]

        return dict(zip(keys, distributed.on_rank_zero(look_up), strict=True))

    def conversion_seconds(self) -> float:
        """Return the result of `time_conversion`, from the cache if it is there."""
        self.cache.fill(["conversion"], lambda: [self.time_conversion()])
        return self.cache.seconds["conversion"]

    @cached_property
    def cache(self) -> TimingCache:
        return TimingCache(f"{self.name} {self.version}", self.timing.batch, self.timing.threads)


class ProbeableTarget(TimedTarget):
    """A timed target that Python can run without PyTorch, so that `probe` can write a kit for another machine.

    Attributes:
        device_code: The module that is copied into the kit's script, so it imports only NumPy and the runtime. It has
            `ENDINGS`, `version()`, `layer_seconds(layer_models, threads)` and `Session(files, threads)`. A session
            has `run`, and each input's (shape, dtype) as `inputs`. See `litert/on_device.py`.
    """

    device_code: ClassVar[ModuleType]

    @property
    def version(self) -> str:
        self.require_installed()
        return str(self.device_code.version())

    def require_installed(self) -> None:
        """Raise `PrunelabError` if the runtime is an extra that is missing."""

    @abstractmethod
    def files(self, deployed: Deployed, batch: int = 1) -> Mapping[str, bytes]:
        """Export the model for one batch size, and return each file's contents by its ending, such as ".onnx"."""

    @abstractmethod
    def layer_models(self, shapes: Sequence[LayerShape], integer: bool) -> Iterator[bytes]:
        """Yield small models that hold these layers in this order, for `device_code.layer_seconds` to time."""

    def time_layers(self, shapes: Sequence[LayerShape], integer: bool) -> list[float]:
        return list(self.device_code.layer_seconds(self.layer_models(shapes, integer), self.timing.threads))


@dataclass(frozen=True)
class PlanSpace:
    """The pruning plans whose sizes a resource is to estimate.

    Attributes:
        costs: The cost model of the network that is pruned.
        reach: Returns a batch of plans that between them give every layer each width that it can have.
        integer: The names of the weights whose layers compute in integers.
        most_widths: The most widths to measure along each axis of a layer.
        on_one_token: The operations that the export runs on one token, and the model on all.
    """

    costs: CostModel
    reach: Callable[[], Remainder]
    integer: Collection[str]
    most_widths: int = 12
    on_one_token: Collection[Node] = ()


class Resource(ABC):
    """Something that a model uses up on a target, such as time or flash, and that no formula gives exactly.

    A search plans by the `estimator`, calls `measure` on the result, and plans again until that is near the ceiling.

    Attributes:
        near: The share of the ceiling above which a size is near enough.
        room: How far a plan stays under the ceiling, since its final weights can change its size a little.
        noisy: Whether one measurement differs from the next, so that the final export is checked with `confirm`.
    """

    near: ClassVar[float]
    room: ClassVar[float] = 0
    noisy: ClassVar[bool] = False

    def __init__(self, target: Target, original: Deployed, precision: NumberFormat) -> None:
        self.target = target
        self.original = original
        # The format that a model is counted in, whether or not it has its scales yet.
        self.precision = precision

    @property
    @abstractmethod
    def start(self) -> float:
        """The size of the original model, in the unit of `measure`."""

    @abstractmethod
    def size_of(self, count: float) -> float:
        """Convert a budget's absolute count, such as bytes or milliseconds, to the unit of `measure`."""

    @abstractmethod
    def estimator(self, space: PlanSpace) -> Callable[[Remainder], np.ndarray]:
        """Return a quick proxy for the size, in any unit, as a function of one plan or of a batch of plans."""

    @abstractmethod
    def measure(self, deployed: Deployed) -> float:
        """Measure the size of a model."""

    def confirm(self, deployed: Deployed) -> float:
        """Measure the size of the model's final export afresh, where `measure` may use a draft."""
        return self.measure(deployed)

    @abstractmethod
    def as_budget(self, size: float) -> str:
        """Describe a size for a message, together with a budget that admits it."""


class Bytes(Resource):
    """A resource that is counted in bytes. `kind` is the name of its budget, such as "flash"."""

    kind: ClassVar[str]
    near, room = 0.985, 32

    @cached_property
    def start(self) -> float:
        return self.measure(self.original)

    def size_of(self, count: float) -> float:
        return count

    def as_budget(self, size: float) -> str:
        return f"{size:,.0f} bytes ({self.kind}={size:.0f})"
