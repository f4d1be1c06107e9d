"""The ONNX file that a model ships as, at the model's own precision."""

from pathlib import Path
from weakref import WeakKeyDictionary

import onnx

from prunelab.targets.deployed import Deployed, Runner
from prunelab.targets.onnx_runtime.layered import layered_onnx
from prunelab.targets.onnx_runtime.onnx_file import onnx_of, runner_of
from prunelab.targets.pt2_file import with_free_sizes

# A conversion takes seconds, and a Deployed changes only in whether it has free sizes.
_converted: WeakKeyDictionary[Deployed, dict[bool, onnx.ModelProto]] = WeakKeyDictionary()


def exported(deployed: Deployed) -> onnx.ModelProto:
    """Return the model as ONNX for any batch size, from the cache if it is there."""
    known = _converted.setdefault(deployed, {})
    if bool(deployed.other_sizes) not in known:
        model = with_free_sizes(deployed, lambda: (layered_onnx if deployed.quantization else onnx_of)(deployed))
        known[bool(deployed.other_sizes)] = model
    return known[bool(deployed.other_sizes)]


def write_onnx(deployed: Deployed, path: Path) -> Runner:
    """Write the ONNX file, and return a function that runs it."""
    path.write_bytes(exported(deployed).SerializeToString())
    return runner_of(path)
