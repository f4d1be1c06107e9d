"""The C export as a target."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from torch import nn

from prunelab.structure.cost_model import Remainder
from prunelab.targets.c.sources import CModel
from prunelab.targets.deployed import Deployed
from prunelab.targets.shipped import Shipped
from prunelab.targets.target import PlanSpace, Resource, Target


class Flash(Resource):
    """The bytes that the C export states."""

    near = 0.985

    @cached_property
    def start(self) -> float:
        return self.measure(self.original)

    def size_of(self, count: float) -> float:
        return count

    def estimator(self, space: PlanSpace) -> Callable[[Remainder], np.ndarray]:
        return lambda left: space.costs.sizes(left)["params"]

    def measure(self, deployed: Deployed) -> float:
        return CModel.of(deployed, self.int8).flash

    def as_budget(self, size: float) -> str:
        return f"{size:,.0f} bytes (flash={size:.0f})"


class C(Target):
    name, format = "c", "c"
    integer_kernels = False
    resources = {"flash": Flash}  # noqa: RUF012

    def check(self, deployed: Deployed, int8: bool) -> None:
        CModel.of(deployed, int8)

    def shipped(self, deployed: Deployed) -> nn.Module:
        """What the C computes, in PyTorch. An export checks the compiled C against the same."""
        model = CModel.of(deployed, deployed.quantization is not None)
        return Shipped(model.deployed, model.twin)
