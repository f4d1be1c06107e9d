"""The C export as a target."""

from collections.abc import Callable

import numpy as np
from torch import nn

from prunelab.structure.channels.cost_model import Remainder
from prunelab.targets.c.sources import CModel
from prunelab.targets.deployed import Deployed
from prunelab.targets.shipped import Shipped
from prunelab.targets.target import Bytes, PlanSpace, Target


class Flash(Bytes):
    """The bytes that the C export states."""

    kind = "flash"

    def estimator(self, space: PlanSpace) -> Callable[[Remainder], np.ndarray]:
        return lambda left: space.costs.sizes(left)["params"]

    def measure(self, deployed: Deployed) -> float:
        return CModel.of(deployed, self.int8).flash


class C(Target):
    name, format = "c", "c"
    integer_kernels = False
    resources = {"flash": Flash}  # noqa: RUF012

    def check(self, deployed: Deployed, int8: bool) -> None:
        CModel.of(deployed, int8)

    def shipped(self, deployed: Deployed) -> nn.Module:
        """Return the C's twin in PyTorch, against which an export checks the compiled C."""
        model = CModel.of(deployed, deployed.quantization is not None)
        # A packet's features are whole numbers, which their scaling and its undoing have moved a little.
        return Shipped(model.deployed, (lambda x: model.twin(x.round())) if model.reads_packets else model.twin)
