"""OpenVINO as a target. It reads the ONNX export, with its int8 scales, and saves that in its own format."""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, ClassVar

from prunelab.structure.cost import LayerShape
from prunelab.support.errors import from_extra
from prunelab.support.files import scratch_folder
from prunelab.targets.converting import Files, TimedFileTarget
from prunelab.targets.deployed import Deployed
from prunelab.targets.onnx_runtime.layer_timing import layer_models
from prunelab.targets.onnx_runtime.layered import layered_onnx
from prunelab.targets.onnx_runtime.onnx_file import serialised
from prunelab.targets.openvino import on_device
from prunelab.targets.target import ProbeableTarget

# These only hand values on, so it does not matter that they run in OpenVINO's slow reference code.
NO_WORK = {"Input", "Output", "Const", "Reshape", "Split", "Concatenation", "Transpose"}


class OpenVino(TimedFileTarget, ProbeableTarget):
    name, format, runtime, endings = "openvino", "openvino", "OpenVINO, CPU", on_device.ENDINGS
    device_code: ClassVar[ModuleType] = on_device

    def require_installed(self) -> None:
        from_extra("openvino", "openvino")

    def convert(self, deployed: Deployed, batch: int) -> Files:
        model = on_device.core().read_model(serialised(layered_onnx(deployed, batch, only_qdq=True)))
        for key, value in deployed.metadata().items():
            model.set_rt_info(value, ["prunelab", key])
        with scratch_folder() as folder:
            on_device.library().save_model(model, folder / "model.xml", compress_to_fp16=False)
            return {ending: (folder / f"model{ending}").read_bytes() for ending in self.endings}

    def open(self, files: Files) -> on_device.Session:
        return on_device.Session(files, self.timing.threads)

    def facts(self, files: Files) -> dict[str, Any]:
        """List the operations that run in reference code on this processor."""
        nodes = [each.get_rt_info() for each in self.open(files).model.get_runtime_model().get_ordered_ops()]
        kinds = {each["layerType"].astype(str) for each in nodes if "ref" in each["primitiveType"].astype(str)}
        return {"slow_operations": sorted(kinds - NO_WORK)}

    def layer_models(self, shapes: Sequence[LayerShape], integer: bool) -> Iterator[bytes]:
        return layer_models(shapes, integer, self.timing.batch)
