"""ONNX Runtime's static quantisation."""

from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization

from prunelab.data.batch import Batch
from prunelab.support.console import silenced
from prunelab.support.errors import explained
from prunelab.targets.deployed import Runner, Unscaled
from prunelab.targets.onnx_runtime.onnx_file import runner_of

# The scaling stays in floats: unscaled features of very different sizes cannot share one 8-bit range.
PRODUCTS = ["Conv", "Gemm", "MatMul"]
BETWEEN_CONVOLUTIONS = ["Add", "Relu", "Clip", "MaxPool"]


class _Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, inputs: Unscaled, names: list[str]) -> None:
        batches = (Batch.of(inputs.take(positions)).tensors for positions in inputs.batches())
        self._feeds = ({name: x.contiguous().numpy() for name, x in zip(names, each, strict=True)} for each in batches)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def quantise(path: Path, calibration: Unscaled) -> Runner:
    """Replace a float ONNX file by its int8 form, and return a function that runs it."""
    model = onnx.load(path)
    # A transformer's residual sums have outliers that 8 bits do not span.
    attends = any(node.op_type in ("LayerNormalization", "Softmax") for node in model.graph.node)
    with explained("ONNX Runtime cannot quantise this model", "Export it without `--int8`."), silenced():
        quantization.quantize_static(
            model,
            path,
            _Calibration(calibration, [each.name for each in model.graph.input]),
            op_types_to_quantize=PRODUCTS + ([] if attends else BETWEEN_CONVOLUTIONS),
            per_channel=True,
            # With 8-bit weights, sums saturate on x86 processors without VNNI.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
    return runner_of(path)
