"""ONNX nodes for a layer, in the forms that ONNX Runtime fuses into its integer kernels."""

import hashlib
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from prunelab.artifact.quantization import ActivationScale
from prunelab.structure.cost.layer_shapes import LayerShape
from prunelab.targets.rewriting import Weights


class Writer:
    """The nodes and constants of an ONNX graph. Each method adds some, named by `prefix`, and returns an output.

    Equal constants under one prefix are stored once, so the calls of a layer share its weights.
    """

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.prefix, self._numbers = "", count()
        self._ranges: dict[ActivationScale, list[str]] = {}
        self._stored: dict[tuple[object, ...], str] = {}

    def node(self, kind: str, inputs: list[str], output: str | None = None, **attributes: Any) -> str:
        name = self._name(kind)
        self.nodes.append(helper.make_node(kind, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, values: np.ndarray | np.generic) -> str:
        key = self._key(values)
        if key not in self._stored:
            self._stored[key] = self._name("c")
            self.constants.append(numpy_helper.from_array(np.asarray(values), self._stored[key]))
        return self._stored[key]

    def rounded(self, x: str, scale: ActivationScale, output: str | None = None) -> str:
        if scale not in self._ranges:
            self._ranges[scale] = [self.constant(np.float32(scale.scale)), self.constant(np.uint8(scale.zero_point))]
        whole = self.node("QuantizeLinear", [x, *self._ranges[scale]])
        return self.node("DequantizeLinear", [whole, *self._ranges[scale]], output)

    def layer(
        self, shape: LayerShape, x: str, weights: Weights, input_scale: float | None = None, output: str | None = None
    ) -> str:
        """Add a layer. With `input_scale` it computes in integers, and `x` must come from `rounded`."""
        # Gemm takes only matrices. MatMul takes its weight with the outputs last, and no bias.
        matmul = not shape.kernel and bool(shape.size)
        weight = self._weight(weights, outputs_last=matmul, integer=input_scale is not None)
        if matmul:
            return self.node("Add", [self.node("MatMul", [x, weight]), self.constant(weights.bias)], output)
        if input_scale is None or weights.scales is None:
            bias = self.constant(weights.bias)
        else:
            scales = np.float32(input_scale) * weights.scales
            bias = self._dequantised(np.rint(weights.bias / scales).astype(np.int32), scales, axis=0)
        if not shape.kernel:
            return self.node("Gemm", [x, weight, bias], output, transB=1)
        pads = [total // 2 for total in shape.padding] + [total - total // 2 for total in shape.padding]
        window = {"kernel_shape": shape.kernel, "strides": shape.stride, "dilations": shape.dilation, "pads": pads}
        kind = "ConvTranspose" if shape.transposed else "Conv"
        return self.node(kind, [x, weight, bias], output, group=shape.groups, **window)

    def _weight(self, weights: Weights, outputs_last: bool, integer: bool) -> str:
        values = weights.weight.T if outputs_last else weights.weight
        # One layer may be called both as a Gemm and as a MatMul. The runtime folds this when it opens the file.
        if values.ndim == 2 and self._key(values) not in self._stored and self._key(values.T) in self._stored:
            self._stored[self._key(values)] = self.node("Transpose", [self.constant(values.T)], perm=[1, 0])
        if weights.scales is None:
            return self.constant(values)
        if integer:
            return self._dequantised(values, weights.scales, axis=int(outputs_last))
        # The runtime folds these two when it opens the file. It would run a DequantizeLinear for every input.
        scales = weights.scales if outputs_last else weights.scales.reshape(-1, *[1] * (values.ndim - 1))
        floats = self.node("Cast", [self.constant(values)], to=TensorProto.FLOAT)
        return self.node("Mul", [floats, self.constant(scales)])

    def _dequantised(self, whole: np.ndarray, scales: np.ndarray, axis: int) -> str:
        zeros = [self.constant(np.zeros(len(scales), np.int8))] if whole.dtype == np.int8 else []
        return self.node("DequantizeLinear", [self.constant(whole), self.constant(scales), *zeros], axis=axis)

    def _key(self, values: np.ndarray | np.generic) -> tuple[object, ...]:
        return self.prefix, values.dtype, values.shape, hashlib.sha256(values.tobytes()).digest()

    def _name(self, kind: str) -> str:
        return f"{self.prefix}:{kind}_{next(self._numbers)}"
