"""A model's graph with its layers and roundings replaced, for each runtime to write, and its QDQ form."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed
from torch import Tensor, nn
from torch.fx import Node

from prunelab.artifact.quantization import ActivationScale, Quantization, WeightScales
from prunelab.data.batch import Batch
from prunelab.quantization.calls import Call, embedding_tables
from prunelab.quantization.integer_graph import IntegerGraph, Rounding
from prunelab.quantization.rounding import nearest, steps_of
from prunelab.structure.graph.capturing import capture, operation
from prunelab.structure.graph.program import Program, Step, Values
from prunelab.structure.modules.outputs import named_outputs
from prunelab.support.errors import PrunelabError, listing
from prunelab.targets.deployed import OUTPUT, Deployed
from prunelab.targets.pt2_file import OfTensors

MOST_BIAS = 2**30
UNQUANTISED = Quantization(target="onnxruntime", weights={}, activations={})


@dataclass(frozen=True)
class Weights:
    """A layer's weight, outputs first, and its bias. With `scales`, the weight holds whole numbers in int8."""

    weight: np.ndarray
    bias: np.ndarray
    scales: np.ndarray | None = None


class Rewritten(nn.Module):
    """The graph of `deployed`, in which `layer` supplies what computes each layer together with its normalisation.

    With `fixed_sizes`, all that does not depend on the inputs becomes a constant. `replaced` has other functions for
    activations, by their names, and `lookups` for the calls of embedding tables.
    """

    def __init__(
        self,
        deployed: Deployed,
        integer: IntegerGraph,
        layer: Callable[[Call], Callable[[Tensor], Tensor]],
        rounding: Rounding,
        fixed_sizes: bool = False,
        replaced: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
        lookups: Mapping[Node, Callable[[Tensor], Tensor]] | None = None,
    ) -> None:
        super().__init__()
        graph = integer.graph
        self._outputs = {OUTPUT: graph.logits} if deployed.only_scores else graph.named_outputs
        self._inputs, self._layers = graph.inputs, nn.ModuleList()
        steps, state = {node: Step.of(node) for node in graph.nodes}, graph.state()
        if fixed_sizes:
            constant = [node for node in graph.nodes if node not in graph.fed]
            state |= Program(map(steps.pop, constant), constant).run({}, state)
        for node in steps:
            function = (replaced or {}).get(operation(node))
            if function:
                steps[node] = Step(node, function, node.args[:1])
        steps |= {node: Step(node, function, node.args[1:2]) for node, function in (lookups or {}).items()}
        for op in integer.ops.values():
            computes = layer(op)
            steps[op.node] = Step(op.node, computes, (op.source,))
            if isinstance(computes, nn.Module):
                self._layers.append(computes)
            if op.norm:
                steps[op.norm] = Step(op.norm, lambda x: x, op.norm.args[:1])
        self._program = Program((integer.with_rounding(step, rounding) for step in steps.values()), graph.outputs)
        read = {node for step in steps.values() for node in step.inputs()} | set(graph.outputs)
        self.state = {node: value for node, value in state.items() if node in read}
        for node, value in self.state.items():
            if isinstance(value, Tensor):
                self.register_buffer(node.name, value.contiguous() if fixed_sizes else value)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        state = {node: getattr(self, node.name, value) for node, value in self.state.items()}
        values = state | self._program.run(dict(zip(self._inputs, Batch(args, kwargs).tensors, strict=True)), state)
        return {name: values[node] for name, node in self._outputs.items()}


def require_matching_scales(integer: IntegerGraph, quantization: Quantization) -> None:
    widths = {op.name: op.width for op in integer.ops.values()}
    strangers = [name for name, each in quantization.weights.items() if widths.get(name) != len(each.scales)]
    misfits = strangers + [name for name in integer.tensors() if name not in quantization.activations]
    misfits += set(quantization.tables) - set(embedding_tables(integer.graph).values())
    if misfits:
        raise PrunelabError(
            f"The int8 scales do not fit the model at {listing(misfits, 3)}. Its code or layers have changed since "
            "they were made. Make them again with `--precision int8`."
        )


def least_input_scale(op: Call, integer: IntegerGraph, quantization: Quantization) -> float | None:
    """Return the least input scale among an integer layer's calls, so that `fold_norm` gives all the same weight."""
    if op.node not in integer.inputs:
        return None
    calls = (integer.ops[node] for node in op.given["weight"].users)
    return min(quantization.activations[integer.scale_of_input(call)].scale for call in calls)


def fold_norm(op: Call, state: Values, scales: WeightScales | None, input_scale: float | None) -> Weights:
    """Return a layer's weights with its normalisation folded in. That scales each output, so int8 values stay."""
    gain, shift = op.affine(state)
    weight, bias = op.weight.flatten(1) * gain[:, None], op.bias(state) * gain + shift
    if scales is None:
        return Weights(weight.view(op.weight.shape).numpy(), bias.numpy())
    steps = (steps_of(op, scales) * gain.abs()).clamp(min=1e-20)
    if input_scale is not None:
        # The bias is added in 32 bits, in steps of the two scales' product.
        steps = steps.maximum(bias.abs() / (input_scale * MOST_BIAS))
    if scales.per_tensor:
        steps = steps.max().repeat(op.width)
    whole = nearest(weight, steps, scales.largest).to(torch.int8)
    return Weights(whole.view(op.weight.shape).numpy(), bias.numpy(), steps.numpy())


# The QDQ form of a model, with quantize and dequantize operations around each integer layer.
#
# PyTorch's PT2E quantisation gives this form, and the phones' converters take it. The numbers are the artifact's own.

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


class _Flat(OfTensors):
    """A model that takes only its tensors, and gives its outputs as a flat tuple."""

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.contiguous() for each in named_outputs(super().forward(*tensors)).values())


def flat_qdq(
    deployed: Deployed, batch: int, before_linear: BeforeLinear | None = None, whole_numbers: bool = True
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Return the QDQ model for one batch size, as a module from tensors to a tuple of them, and inputs for it."""
    example, quantization = deployed.example_inputs(batch), deployed.quantization or UNQUANTISED
    integer = IntegerGraph(capture(deployed.model, deployed.scaled(example)), quantization.integer_layers)
    model = with_qdq(deployed, integer, quantization, before_linear, whole_numbers)
    return _Flat(deployed.with_model(model), example).eval(), tuple(example.tensors)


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
