"""A target whose times come from a formula, so that tests of latency budgets time nothing."""

import math
from dataclasses import dataclass
from typing import ClassVar

from prunelab.structure.cost import LayerShape
from prunelab.structure.graph.capturing import capture
from prunelab.structure.graph.linear_ops import find_linear_ops
from prunelab.targets.onnx_runtime.target import OnnxRuntime

# So short that a turn is one run, on any processor.
QUICK = {"seconds": 1e-12}
# No layer's time shows this.
OVERHEAD = 2e-4


def layer_time(shape, integer=False):
    """Channels are padded to 16, and int8 is twice as fast."""
    padded = math.ceil(shape.inputs / 16) * math.ceil(shape.outputs / 16)
    return 1e-5 + 1e-5 * padded * math.prod(shape.kernel) / (1 + integer)


def model_time(model, example, integer=()):
    ops = find_linear_ops(capture(model, example))
    return OVERHEAD + sum(layer_time(LayerShape.of(op), op.name in integer) for op in ops)


def deployed_time(deployed):
    integer = deployed.quantization.integer_layers if deployed.quantization else ()
    return model_time(deployed.model, deployed.scaled(deployed.example_inputs(1)), integer)


@dataclass
class Clock:
    seconds: float

    def once(self):
        return self.seconds


class SimulatedRuntime(OnnxRuntime):
    """`asked` has each layer that was timed. An export takes `surprise` seconds more than its draft."""

    asked: ClassVar[list] = []
    surprise = 0.0

    def check(self, deployed, precision):
        pass

    def timed(self, deployed):
        return Clock(deployed_time(deployed) + self.surprise)

    def draft(self, deployed):
        return Clock(deployed_time(deployed))

    def time_layers(self, shapes, integer):
        self.asked.extend((shape, integer) for shape in shapes)
        return [layer_time(shape, integer) for shape in shapes]

    def time_conversion(self):
        return 1e-12


class ConvertingRuntime(SimulatedRuntime):
    """It also makes the real drafts and exports, and runs each once."""

    check = OnnxRuntime.check

    def timed(self, deployed):
        OnnxRuntime.timed(self, deployed).once()
        return super().timed(deployed)

    def draft(self, deployed):
        OnnxRuntime.draft(self, deployed).once()
        return super().draft(deployed)
