"""What a user of a transformer does without prunelab: an export in Optimum's way, the optimiser, and dynamic int8."""

import copy
import logging
import shutil
import tempfile
import warnings
from collections.abc import Callable
from itertools import product
from pathlib import Path

import onnx
import torch
from onnxruntime import quantization
from onnxruntime.transformers import optimizer
from torch import nn

from benchmarks.harness import time_files

OPSET, SECONDS_TIMED = 18, 1


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self._names = model, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        if self._names == ["input"]:
            return self.model(*tensors)
        return self.model(**dict(zip(self._names, tensors, strict=True)))[0]


def traced(model: nn.Module, inputs: dict[str, torch.Tensor], file: Path) -> Path:
    """Export by TorchScript's tracer, with plain attention, which is the graph that the optimiser knows."""
    model = copy.deepcopy(model).eval()
    for module in model.modules():
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")
        if hasattr(module, "fused_attn"):
            module.fused_attn = False
    axes = {name: {0: "batch"} | ({1: "length"} if each.ndim == 2 else {}) for name, each in inputs.items()}
    wrapped, settings = _FirstOutput(model, list(inputs)).eval(), {"dynamic_axes": axes, "opset_version": OPSET}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(wrapped, tuple(inputs.values()), file, input_names=list(inputs), dynamo=False, **settings)
    return file


def with_optimised(files: list[Path], family: str, heads: int, width: int) -> list[Path]:
    """The files, and each after `onnxruntime.transformers` has fused what it can."""
    optimised = [file.with_stem(f"{file.stem}-optimised") for file in files]
    for file, out in zip(files, optimised, strict=True):
        optimizer.optimize_model(str(file), family, heads, width, opt_level=0).save_model_to_file(str(out))
    return [*files, *optimised]


def fastest(files: list[Path]) -> Path:
    timings = time_files(files, SECONDS_TIMED)
    return min(zip(files, timings, strict=True), key=lambda pair: pair[1].median)[0]


def best_dynamic(files: list[Path], out: Path, error: Callable[[Path], float]) -> str:
    """Of the graph that is fastest in int8, write the setup with the least `error`, and name it."""
    with tempfile.TemporaryDirectory() as folder:

        def quantised(source: Path, per_channel: bool, seven_bits: bool) -> Path:
            file = Path(folder, f"{source.stem}-{per_channel}-{seven_bits}.onnx")
            # The runtime's dynamic convolution is slower than its float one.
            kinds = ["MatMul", "Gemm", "Gather", "Attention", "EmbedLayerNormalization"]
            settings = {"extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}
            logging.disable(logging.WARNING)
            quantization.quantize_dynamic(source, file, kinds, per_channel, seven_bits, **settings)
            logging.disable(logging.NOTSET)
            return file

        by_result = {quantised(source, True, True): source for source in files}
        source = by_result[fastest(list(by_result))]
        setups = {setup: quantised(source, *setup) for setup in product((True, False), repeat=2)}
        per_channel, seven_bits = min(setups, key=lambda setup: error(setups[setup]))
        shutil.copy(setups[per_channel, seven_bits], out)
    graph = source.stem.replace("-", " and ")
    return f"{graph}, {'per channel' if per_channel else 'per tensor'}, {7 if seven_bits else 8}-bit weights"
