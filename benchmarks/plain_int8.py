"""ONNX Runtime's own static quantisation at its best, as the rival of `--precision int8`."""

import tempfile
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
    def __init__(self, inputs: torch.Tensor) -> None:
        self._inputs = inputs
        self.set_range(0, len(inputs))

    def __len__(self) -> int:
        return len(self._inputs)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._batches = ({"input": x.numpy()} for x in self._inputs[start_index:end_index].split(1))

    def get_next(self) -> dict | None:
        return next(self._batches, None)


def scores(file: Path, inputs: torch.Tensor) -> torch.Tensor:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    return torch.cat([torch.from_numpy(session.run(None, {"input": x.numpy()})[0]) for x in inputs.split(1)])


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
    expected, found = scores(source, validation).log_softmax(1), {}
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)

        def attempt(calibrator: CalibrationMethod, seven_bits: bool) -> None:
            file = Path(folder, f"{len(found)}.onnx")
            quantise_plainly(prepared, file, calibration, calibrator, seven_bits)
            divergence = (expected.exp() * (expected - scores(file, validation).log_softmax(1))).sum()
            found[calibrator, seven_bits] = float(divergence.nan_to_num(torch.inf)), file

        for seven_bits in (True, False):
            attempt(CALIBRATORS[0], seven_bits)
        seven_bits = min(found, key=found.get)[1]
        for calibrator in CALIBRATORS[1:]:
            attempt(calibrator, seven_bits)
        best = min(found, key=found.get)
        out.write_bytes(found[best][1].read_bytes())
    return f"{best[0].name}, {7 if best[1] else 8}-bit weights"
