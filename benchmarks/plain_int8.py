"""ONNX Runtime's own quantisation at its best, as the rival of `--precision int8`."""

import tempfile
from collections.abc import Iterable
from itertools import product
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod

CALIBRATORS = (CalibrationMethod.MinMax, CalibrationMethod.Percentile, CalibrationMethod.Entropy)
# The histogram calibrators hold every activation of this many inputs at once.
STRIDE = 16


class Reader(quantization.CalibrationDataReader):
    def __init__(self, inputs: torch.Tensor, name: str = "input") -> None:
        self._inputs, self._name = inputs, name
        self.set_range(0, len(inputs))

    def __len__(self) -> int:
        return len(self._inputs)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._batches = ({self._name: x.numpy()} for x in self._inputs[start_index:end_index].split(1))

    def get_next(self) -> dict | None:
        return next(self._batches, None)


def scores(file: Path, inputs: Iterable[torch.Tensor]) -> torch.Tensor:
    """The file's outputs, for one input at a time."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    return torch.cat([torch.from_numpy(session.run(None, {"input": x[None].numpy()})[0]) for x in inputs])


def divergence(expected: torch.Tensor, found: torch.Tensor) -> float:
    """The summed Kullback-Leibler divergence between two models' scores."""
    theirs = expected.log_softmax(1)
    return float((theirs.exp() * (theirs - found.log_softmax(1))).sum().nan_to_num(torch.inf))


def quantise_plainly(
    source: Path,
    out: Path,
    calibration: torch.Tensor,
    calibrator: CalibrationMethod = CalibrationMethod.MinMax,
    seven_bits: bool = True,
) -> None:
    """Write one setup. With 8-bit weights, sums saturate on x86 processors without VNNI."""
    # A transformer's residual sums have outliers that 8 bits do not span.
    attends = any(node.op_type == "Softmax" for node in onnx.load(source).graph.node)
    quantization.quantize_static(
        source,
        out,
        Reader(calibration),
        op_types_to_quantize=["Conv", "Gemm", "MatMul"] if attends else None,
        per_channel=True,
        reduce_range=seven_bits,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        calibrate_method=calibrator,
        extra_options={"CalibStridedMinMax": STRIDE},
    )


def quantise(source: Path, out: Path, calibration: torch.Tensor, validation: torch.Tensor) -> str:
    """Write the setup that is nearest to the float model on `validation`, and name it.

    Weights of 7 and 8 bits are compared with the first calibrator, and the other calibrators get the better.
    """
    expected, found = scores(source, validation), {}
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)

        def attempt(calibrator: CalibrationMethod, seven_bits: bool) -> None:
            file = Path(folder, f"{len(found)}.onnx")
            quantise_plainly(prepared, file, calibration, calibrator, seven_bits)
            found[calibrator, seven_bits] = divergence(expected, scores(file, validation)), file

        for seven_bits in (True, False):
            attempt(CALIBRATORS[0], seven_bits)
        seven_bits = min(found, key=found.get)[1]
        for calibrator in CALIBRATORS[1:]:
            attempt(calibrator, seven_bits)
        best = min(found, key=found.get)
        out.write_bytes(found[best][1].read_bytes())
    return f"{best[0].name}, {7 if best[1] else 8}-bit weights"


def quantise_dynamically(source: Path, out: Path, validation: torch.Tensor) -> str:
    """The same for `quantize_dynamic`, which is the usual choice for a transformer."""
    expected, found = scores(source, validation), {}
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        for per_channel, seven_bits in product((True, False), repeat=2):
            file = Path(folder, f"{len(found)}.onnx")
            # The runtime's dynamic convolution is slower than its float one.
            quantization.quantize_dynamic(prepared, file, ["MatMul", "Gemm"], per_channel, seven_bits)
            found[per_channel, seven_bits] = divergence(expected, scores(file, validation)), file
        best = min(found, key=found.get)
        out.write_bytes(found[best][1].read_bytes())
    return f"{'per channel' if best[0] else 'per tensor'}, {7 if best[1] else 8}-bit weights"
