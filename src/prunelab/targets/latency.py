"""Time, as a resource."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from prunelab.structure.channels.cost_model import Remainder
from prunelab.targets.deployed import Deployed
from prunelab.targets.latency_table import LatencyTable
from prunelab.targets.target import PlanSpace, Resource, TimedTarget
from prunelab.targets.timing import Timed, interleaved


class Latency(Resource):
    """Time, as a share of the original's. The two are timed in turns, so that drift in the machine cancels."""

    start, near, noisy = 1.0, 0.965, True
    target: TimedTarget

    def size_of(self, count: float) -> float:
        return count / self._original_ms

    def estimator(self, space: PlanSpace) -> Callable[[Remainder], np.ndarray]:
        return LatencyTable(space, self.target).seconds

    def measure(self, deployed: Deployed) -> float:
        before, after = interleaved([self._original, self.target.draft(deployed)], self.target.timing.seconds)
        return after.median / before.median

    def confirm(self, deployed: Deployed) -> float:
        before, after = interleaved(list(map(self.target.timed, (self.original, deployed))), self.target.timing.seconds)
        self._original_ms = before.median
        return after.median / before.median

    def as_budget(self, size: float) -> str:
        return f"latency={math.ceil(100 * size)}%, or {size * self._original_ms:.3g} ms, as measured"

    @cached_property
    def _original(self) -> Timed:
        return self.target.draft(self.original)

    @cached_property
    def _original_ms(self) -> float:
        return interleaved([self.target.timed(self.original)], self.target.timing.seconds)[0].median
