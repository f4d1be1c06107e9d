"""The ONNX file that a model ships as, at the model's own precision."""

from pathlib import Path
from weakref import WeakKeyDictionary

import onnx

from prunelab.targets.deployed import Deployed, Runner
from prunelab.targets.onnx_runtime.layered import layered_onnx
from prunelab.targets.onnx_runtime.onnx_file import onnx_of, runner_of

# A conversion takes seconds, and a Deployed never changes.
_converted: WeakKeyDictionary[Deployed, onnx.ModelProto] = WeakKeyDictionary()


def exported(deployed: Deployed) -> onnx.ModelProto:
    if deployed not in _converted:
        _converted[deployed] = layered_onnx(deployed) if deployed.quantization else onnx_of(deployed)
    return _converted[deployed]


def write_onnx(deployed: Deployed, path: Path) -> Runner:
    """Write the file, and give it opened again."""
    path.write_bytes(exported(deployed).SerializeToString())
    return runner_of(path)
