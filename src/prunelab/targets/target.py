"""The interfaces of a runtime, and of what a budget can limit on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np

from prunelab.structure.cost_model import CostModel, Remainder
from prunelab.targets.deployed import Deployed
from prunelab.targets.timing import LatencyOptions


class Target(ABC):
    """A runtime that a model ships to. `resources` are by the kind of budget that limits each."""

    name: ClassVar[str]
    resources: ClassVar[Mapping[str, type["Resource"]]]

    def __init__(self, timing: LatencyOptions) -> None:
        self.timing = timing


class Resource(ABC):
    """Something that a model uses up on a target, and that no formula gives exactly.

    A size above the share `near` of its ceiling is near enough. A `noisy` one differs from one measurement to the next.
    """

    near: ClassVar[float]
    noisy: ClassVar[bool] = False

    def __init__(self, target: Target, original: Callable[[], Deployed], int8: bool) -> None:
        self.target, self.original, self.int8 = target, original, int8

    @property
    @abstractmethod
    def start(self) -> float:
        """The original's size."""

    @abstractmethod
    def estimator(self, costs: CostModel) -> Callable[[Remainder], np.ndarray]:
        """A quick proxy for the size that a plan will have, in any unit."""

    @abstractmethod
    def measure(self, deployed: Deployed) -> float:
        """The size of a model."""

    @abstractmethod
    def as_budget(self, size: float) -> str:
        """A size in words, with a budget that admits it."""
