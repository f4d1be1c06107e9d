"""The C export as a target."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from prunelab.structure.cost_model import CostModel, Remainder
from prunelab.targets.c.sources import CModel
from prunelab.targets.deployed import Deployed
from prunelab.targets.target import Resource, Target


class Flash(Resource):
    """The bytes that the C export states."""

    near = 0.985

    @cached_property
    def start(self) -> float:
        return self.measure(self.original())

    def estimator(self, costs: CostModel) -> Callable[[Remainder], np.ndarray]:
        return lambda left: costs.sizes(left)["params"]

    def measure(self, deployed: Deployed) -> float:
        return CModel.of(deployed, self.int8).flash

    def as_budget(self, size: float) -> str:
        return f"{size:,.0f} bytes (flash={size:.0f})"


class C(Target):
    name = "c"
    resources = {"flash": Flash}  # noqa: RUF012
