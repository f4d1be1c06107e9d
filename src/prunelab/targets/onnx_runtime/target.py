"""ONNX Runtime as a target."""

from collections.abc import Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import ClassVar

import onnx
import torch
from torch import nn

from prunelab.artifact.quantization import NumberFormat
from prunelab.structure.cost import LayerShape
from prunelab.support.errors import PrunelabError
from prunelab.targets.deployed import Deployed
from prunelab.targets.latency import Latency
from prunelab.targets.onnx_runtime import layer_timing, on_device
from prunelab.targets.onnx_runtime.layered import exported, layered_onnx
from prunelab.targets.onnx_runtime.onnx_file import feed_of, runner_of, serialised, session_of
from prunelab.targets.shipped import Shipped
from prunelab.targets.target import ProbeableTarget
from prunelab.targets.timing import LatencyOptions, Stopwatch, Timed


class OnnxRuntime(ProbeableTarget):
    name, format, runtime = "onnxruntime", "onnx", "ONNX Runtime, CPU"
    integer_kernels = dynamic_scales = integer_tables = drops_unread_tokens = True
    device_code: ClassVar[ModuleType] = on_device
    resources = {"latency": Latency}  # noqa: RUF012

    def __init__(self, timing: LatencyOptions) -> None:
        super().__init__(timing)
        self._conversions: dict[str, onnx.ModelProto] = {}
        # The runtime pads a convolution's channels to the length of a vector of floats.
        self.channel_multiple = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8

    def check(self, deployed: Deployed, precision: NumberFormat) -> None:
        self.timed(deployed)

    def shipped(self, deployed: Deployed) -> nn.Module:
        return Shipped(deployed, runner_of(exported(deployed)))

    def timed(self, deployed: Deployed) -> Timed:
        return self._stopwatch(exported(deployed), deployed)

    def draft(self, deployed: Deployed) -> Timed:
        try:
            return self._stopwatch(layered_onnx(deployed, self.timing.batch, self._conversions), deployed)
        except PrunelabError:
            # At a fixed batch size the model may have another graph, as with a bare squeeze() at batch 1.
            return self.timed(deployed)

    def files(self, deployed: Deployed, batch: int = 1) -> dict[str, bytes]:
        return {".onnx": serialised(exported(deployed))}

    def layer_models(self, shapes: Sequence[LayerShape], integer: bool) -> Iterator[bytes]:
        return layer_timing.layer_models(shapes, integer, self.timing.batch)

    def time_conversion(self) -> float:
        return layer_timing.time_conversion(self.timing.threads)

    def _stopwatch(self, model: onnx.ModelProto, deployed: Deployed) -> Stopwatch:
        session = session_of(model, self.timing.threads)
        return Stopwatch(partial(session.run, None, feed_of(session, deployed.example_inputs(self.timing.batch))))
