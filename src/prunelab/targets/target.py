"""The interfaces of a runtime, and of what a budget can limit on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import ClassVar

import numpy as np
from torch import nn

from prunelab import distributed
from prunelab.artifact import Manifest
from prunelab.artifact.quantization import Precision
from prunelab.structure.channels.cost_model import CostModel, Remainder
from prunelab.structure.cost.layer_shapes import LayerShape
from prunelab.targets.deployed import Deployed
from prunelab.targets.timing import LatencyOptions, Timed
from prunelab.targets.timing_cache import TimingCache


class Target(ABC):
    """A runtime that a model ships to. `resources` are by the kind of budget that limits each.

    `format` is that of its exports. With `integer_kernels`, int8 stores scales for activations as well as for weights,
    and if it is `fully_integer`, for every tensor.
    """

    name: ClassVar[str]
    format: ClassVar[str]
    integer_kernels: ClassVar[bool]
    fully_integer: ClassVar[bool] = False
    precisions: ClassVar[tuple[Precision, ...]] = ("float32", "int8")
    resources: ClassVar[Mapping[str, type["Resource"]]]

    def __init__(self, timing: LatencyOptions) -> None:
        self.timing = timing

    def require_suited(self, manifest: Manifest, deployed: Callable[[], Deployed], precision: Precision) -> None:  # noqa: B027
        """Refuse a model or a precision that this target knows nothing about."""

    def provenance(self) -> dict[str, str]:
        """What tells this target from another, for an artifact's record and for a checkpoint."""
        return {"target": self.name}

    @abstractmethod
    def check(self, deployed: Deployed, int8: bool) -> None:
        """Refuse a model that this runtime cannot run at that precision, and name the operation at fault."""

    @abstractmethod
    def shipped(self, deployed: Deployed) -> nn.Module:
        """A module that gives the export's own scores, for inputs that are scaled already."""


class TimedTarget(Target):
    """A runtime that can be timed. `runtime` names it, and its kernels favour `channel_multiple`.

    Each side of a layer is timed at up to `most_widths`.
    """

    runtime: ClassVar[str]
    channel_multiple: int
    most_widths: ClassVar[int] = 12

    @property
    @abstractmethod
    def version(self) -> str:
        """The runtime's version."""

    @abstractmethod
    def timed(self, deployed: Deployed) -> Timed:
        """The model's export, ready to be timed."""

    @abstractmethod
    def draft(self, deployed: Deployed) -> Timed:
        """Like `timed` and quicker to make, for a search. Compare it only with other drafts."""

    @abstractmethod
    def time_layers(self, shapes: Sequence[LayerShape], integer: bool) -> list[float]:
        """Measure each layer's seconds."""

    @abstractmethod
    def time_conversion(self) -> float:
        """Measure the seconds in which one value turns from a float into a byte, or back."""

    def layer_seconds(self, shapes: Collection[LayerShape], integer: bool) -> dict[LayerShape, float]:
        """Each layer's seconds, from the cache where it has them."""
        keys = {shape: f"{'int8' if integer else 'float32'} {shape}" for shape in shapes}

        def found() -> list[float]:
            missing = {key: shape for shape, key in keys.items() if key not in self.cache.seconds}
            self.cache.fill(list(missing), lambda: self.time_layers(list(missing.values()), integer))
            return [self.cache.seconds[key] for key in keys.values()]

        return dict(zip(keys, distributed.on_rank_zero(found), strict=True))

    def conversion_seconds(self) -> float:
        self.cache.fill(["conversion"], lambda: [self.time_conversion()])
        return self.cache.seconds["conversion"]

    @cached_property
    def cache(self) -> TimingCache:
        return TimingCache(f"{self.name} {self.version}", self.timing.batch, self.timing.threads)


class ProbeableTarget(TimedTarget):
    """A runtime that Python can run without PyTorch, so that a kit can time it on another machine.

    `device_code` is the module that does so. It has `ENDINGS`, `version`, `Session` and `layer_seconds`.
    """

    device_code: ClassVar[ModuleType]

    @abstractmethod
    def files(self, deployed: Deployed, batch: int = 1) -> Mapping[str, bytes]:
        """The contents of the model's export, by the endings of the files' names."""

    @abstractmethod
    def layer_models(self, shapes: Sequence[LayerShape], integer: bool) -> Iterator[bytes]:
        """Small models that hold these layers, in this order."""

    def time_layers(self, shapes: Sequence[LayerShape], integer: bool) -> list[float]:
        return list(self.device_code.layer_seconds(self.layer_models(shapes, integer), self.timing.threads))


@dataclass(frozen=True)
class PlanSpace:
    """The plans that a resource is to price.

    Between them, the plans from `reach` give every layer each width that it can have. `integer` names the weights of
    the layers that compute in integers. Along each axis of a layer, at most `most_widths` are measured.
    """

    costs: CostModel
    reach: Callable[[], Remainder]
    integer: Collection[str]
    most_widths: int = 12


class Resource(ABC):
    """Something that a model uses up on a target, and that no formula gives exactly.

    A size above the share `near` of its ceiling is near enough. A `noisy` one differs from one measurement to the next.
    """

    near: ClassVar[float]
    # A plan stays this far under the ceiling, since its final weights can change its size a little.
    room: ClassVar[float] = 0
    noisy: ClassVar[bool] = False

    def __init__(self, target: Target, original: Deployed, int8: bool) -> None:
        self.target, self.original, self.int8 = target, original, int8

    @property
    @abstractmethod
    def start(self) -> float:
        """The original's size."""

    @abstractmethod
    def size_of(self, count: float) -> float:
        """The size that a budget means by a count, such as bytes or milliseconds."""

    @abstractmethod
    def estimator(self, space: PlanSpace) -> Callable[[Remainder], np.ndarray]:
        """A quick proxy for the size that a plan will have, in any unit."""

    @abstractmethod
    def measure(self, deployed: Deployed) -> float:
        """The size of a model."""

    def confirm(self, deployed: Deployed) -> float:
        """The size of the model's final export, measured afresh."""
        return self.measure(deployed)

    @abstractmethod
    def as_budget(self, size: float) -> str:
        """A size in words, with a budget that admits it."""


class Bytes(Resource):
    """Memory of one `kind`, which a budget counts in bytes."""

    kind: ClassVar[str]
    near, room = 0.985, 32

    @cached_property
    def start(self) -> float:
        return self.measure(self.original)

    def size_of(self, count: float) -> float:
        return count

    def as_budget(self, size: float) -> str:
        return f"{size:,.0f} bytes ({self.kind}={size:.0f})"
