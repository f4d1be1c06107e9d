"""The QDQ form of a model, with quantize and dequantize operations around each integer layer.

PyTorch's PT2E quantisation gives this form, and the phones' converters take it. The numbers are the artifact's own.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed
from torch import Tensor, nn

from prunelab.artifact.quantization import ActivationScale, Quantization
from prunelab.data.batch import Batch, Inputs, called
from prunelab.quantization.calls import Call
from prunelab.quantization.integer_graph import IntegerGraph
from prunelab.structure.graph.capturing import capture
from prunelab.structure.modules.outputs import named_outputs
from prunelab.targets.deployed import Deployed
from prunelab.targets.rewriting import (
    UNQUANTISED,
    Rewritten,
    Weights,
    fold_norm,
    least_input_scale,
    require_matching_scales,
)

OPS = torch.ops.quantized_decomposed
# These runtimes hold signed bytes, and an artifact's zero points are those of unsigned ones.
LOWEST, HIGHEST = -128, 127

BeforeLinear: TypeAlias = Callable[[Tensor], Tensor]


class _Layer(nn.Module):
    """A layer with its normalisation folded in. One that computes in floats has floats for weights."""

    weight: Tensor
    scales: Tensor

    def __init__(self, op: Call, weights: Weights, before: BeforeLinear | None, whole_numbers: bool) -> None:
        super().__init__()
        self._function: Any = op.node.target
        self._settings = {key: value for key, value in op.given.items() if key not in ("input", "weight", "bias")}
        self.is_integer = weights.scales is not None
        self._before = before if self.is_integer and op.weight.ndim == 2 else None
        for name in ("weight", "bias"):
            self.register_buffer(name, torch.from_numpy(getattr(weights, name)).contiguous())
        if weights.scales is not None:
            self.register_buffer("scales", torch.from_numpy(weights.scales))
            self.register_buffer("zeros", torch.zeros(len(weights.scales), dtype=torch.int64))
            if not whole_numbers:
                self.weight = self.weight * self.scales.view(-1, *[1] * (self.weight.ndim - 1))

    def forward(self, x: Tensor) -> Any:
        weight = self.weight
        if self.is_integer:
            settings = self.scales, self.zeros, 0, -HIGHEST, HIGHEST, torch.int8
            whole = OPS.quantize_per_channel(weight, *settings) if weight.is_floating_point() else weight
            weight = OPS.dequantize_per_channel(whole, *settings)
        return self._function(self._before(x) if self._before else x, weight, self.bias, **self._settings)


def with_qdq(
    deployed: Deployed,
    integer: IntegerGraph,
    quantization: Quantization,
    before_linear: BeforeLinear | None = None,
    whole_numbers: bool = True,
    replaced: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
) -> Rewritten:
    """Return the model in QDQ form, for inputs of the sizes that its graph has.

    `before_linear` takes the place of the rounding of a Linear layer's inputs to their stored scale. Without
    `whole_numbers`, the weights are floats with a quantize operation of their own. `replaced` is as for `Rewritten`.
    """
    require_matching_scales(integer, quantization)
    linear = [op for op in integer.ops.values() if before_linear and op.weight.ndim == 2]
    skipped = {name for op in linear for name in integer.inputs.get(op.node, {}).values()}
    state, scales = integer.graph.state(), quantization.activations

    def layer(op: Call) -> _Layer:
        if op.node not in integer.inputs:
            return _Layer(op, fold_norm(op, state, None, None), None, whole_numbers)
        weights = fold_norm(op, state, quantization.weights[op.name], least_input_scale(op, integer, quantization))
        return _Layer(op, weights, before_linear, whole_numbers)

    def rounding(x: Tensor, name: str) -> Tensor:
        return x if name in skipped else rounded(x, scales[name])

    return Rewritten(deployed, integer, layer, rounding, fixed_sizes=True, replaced=replaced).eval()


def integer_matrices(model: nn.Module) -> list[np.ndarray]:
    """Return the int8 weights of the integer Linear layers of a model that was made without `whole_numbers`."""
    layers = (m for m in model.modules() if isinstance(m, _Layer) and m.is_integer and m.weight.ndim == 2)
    return [(each.weight / each.scales[:, None]).round().to(torch.int8).numpy() for each in layers]


class _Flat(nn.Module):
    """A model that takes only its tensors, and gives its outputs as a flat tuple."""

    def __init__(self, deployed: Deployed, example: Inputs) -> None:
        super().__init__()
        self.deployed, self._fill = deployed, Batch.of(example).with_tensors

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.contiguous() for each in named_outputs(called(self.deployed, self._fill(tensors))).values())


def flat_qdq(
    deployed: Deployed, batch: int, before_linear: BeforeLinear | None = None, whole_numbers: bool = True
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Return the QDQ model for one batch size, as a module from tensors to a tuple of them, and inputs for it."""
    example, quantization = deployed.example_inputs(batch), deployed.quantization or UNQUANTISED
    integer = IntegerGraph(capture(deployed.model, deployed.scaled(example)), quantization.integer_layers)
    model = with_qdq(deployed, integer, quantization, before_linear, whole_numbers)
    return _Flat(deployed.with_model(model), example).eval(), tuple(Batch.of(example).tensors)


def rounded(x: Tensor, scale: ActivationScale) -> Tensor:
    """Quantise and dequantise a tensor at a stored scale."""
    settings = scale.scale, scale.zero_point + LOWEST, LOWEST, HIGHEST, torch.int8
    found: Tensor = OPS.dequantize_per_tensor(OPS.quantize_per_tensor(x, *settings), *settings)
    return found


def rounded_to_own_range(x: Tensor) -> Tensor:
    """Quantise and dequantise a tensor dynamically, at a scale that is found from its own range."""
    scale, zero = OPS.choose_qparams.tensor(x, LOWEST, HIGHEST, 2**-12, torch.int8)
    whole = OPS.quantize_per_tensor.tensor(x, scale, zero, LOWEST, HIGHEST, torch.int8)
    found: Tensor = OPS.dequantize_per_tensor.tensor(whole, scale, zero, LOWEST, HIGHEST, torch.int8)
    return found
