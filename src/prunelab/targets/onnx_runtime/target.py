"""ONNX Runtime as a target. The runtime is imported only when it is needed."""

import time
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import nn

from prunelab.errors import PrunelabError
from prunelab.structure.cost.layer_shapes import LayerShape
from prunelab.targets.deployed import Deployed
from prunelab.targets.latency import Latency
from prunelab.targets.onnx_runtime import on_device
from prunelab.targets.shipped import Shipped
from prunelab.targets.target import ProbeableTarget
from prunelab.targets.timing import LatencyOptions, Timed

if TYPE_CHECKING:
    import onnx


class OnnxRuntime(ProbeableTarget):
    name, format, runtime = "onnxruntime", "onnx", "ONNX Runtime, CPU"
    integer_kernels = True
    device_code: ClassVar[ModuleType] = on_device
    resources = {"latency": Latency}  # noqa: RUF012

    def __init__(self, timing: LatencyOptions) -> None:
        super().__init__(timing)
        self._conversions: dict[str, onnx.ModelProto] = {}
        # It pads a convolution's channels to the length of a vector of floats.
        self.channel_multiple = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8

    @property
    def version(self) -> str:
        return on_device.version()

    def check(self, deployed: Deployed, int8: bool) -> None:
        self.timed(deployed)

    def shipped(self, deployed: Deployed) -> nn.Module:
        from prunelab.targets.onnx_runtime.exporting import exported
        from prunelab.targets.onnx_runtime.onnx_file import runner_of

        return Shipped(deployed, runner_of(exported(deployed)))

    def timed(self, deployed: Deployed) -> Timed:
        from prunelab.targets.onnx_runtime.exporting import exported

        return _Session(exported(deployed), deployed, self.timing)

    def draft(self, deployed: Deployed) -> Timed:
        from prunelab.targets.onnx_runtime.layered import layered_onnx

        try:
            return _Session(layered_onnx(deployed, self.timing.batch, self._conversions), deployed, self.timing)
        except PrunelabError:
            # At a fixed batch size the model may have another graph, as with a bare squeeze() at batch 1.
            return self.timed(deployed)

    def files(self, deployed: Deployed, batch: int = 1) -> dict[str, bytes]:
        from prunelab.targets.onnx_runtime.exporting import exported

        return {".onnx": exported(deployed).SerializeToString()}

    def layer_models(self, shapes: Sequence[LayerShape], integer: bool) -> Iterator[bytes]:
        from prunelab.targets.onnx_runtime.layer_timing import layer_models

        return layer_models(shapes, integer, self.timing.batch)

    def time_conversion(self) -> float:
        from prunelab.targets.onnx_runtime.layer_timing import time_conversion

        return time_conversion(self.timing.threads)


class _Session:
    def __init__(self, model: "onnx.ModelProto", deployed: Deployed, options: LatencyOptions) -> None:
        from prunelab.targets.onnx_runtime.onnx_file import feed_of, session_of

        self._session = session_of(model, options.threads)
        self._inputs = feed_of(self._session, deployed.made_up_inputs(options.batch))

    def once(self) -> float:
        started = time.perf_counter()
        self._session.run(None, self._inputs)
        return time.perf_counter() - started
