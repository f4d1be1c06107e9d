"""Time, as a resource."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from prunelab.structure.cost_model import CostModel, Remainder
from prunelab.targets.deployed import Deployed
from prunelab.targets.target import Resource
from prunelab.targets.timing import Timed, interleaved

# ONNX Runtime spends about this many FLOPs' time on each layer, whatever its size.
LAYER_OVERHEAD = 1e5


class Latency(Resource):
    """Time, as a share of the original's."""

    near, noisy = 0.95, True

    @property
    def start(self) -> float:
        return 1.0

    def estimator(self, costs: CostModel) -> Callable[[Remainder], np.ndarray]:
        return lambda left: costs.sizes(left)["flops"] + LAYER_OVERHEAD * (costs.products(left) > 0).sum(-1)

    def measure(self, deployed: Deployed) -> float:
        options = self.target.timing
        before, after = interleaved([self._original, Timed(deployed, options)], options.seconds)
        return float(after.median / before.median)

    def as_budget(self, size: float) -> str:
        return f"latency={math.ceil(100 * size)}%, as measured"

    @cached_property
    def _original(self) -> Timed:
        return Timed(self.original(), self.target.timing)
