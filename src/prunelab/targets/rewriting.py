"""A model's graph with its layers and roundings replaced, from which a runtime's own form of them is written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.artifact.quantization import Quantization, WeightScales
from prunelab.data.batch import Batch
from prunelab.errors import PrunelabError, listing
from prunelab.quantization.calls import Call
from prunelab.quantization.integer_graph import IntegerGraph, Rounding
from prunelab.quantization.rounding import nearest, steps_of
from prunelab.structure.graph.capturing import operation
from prunelab.structure.graph.program import Program, Step, Values
from prunelab.targets.deployed import OUTPUT, Deployed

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
    activations, by their names.
    """

    def __init__(
        self,
        deployed: Deployed,
        integer: IntegerGraph,
        layer: Callable[[Call], Callable[[Tensor], Tensor]],
        rounding: Rounding,
        fixed_sizes: bool = False,
        replaced: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
    ) -> None:
        super().__init__()
        graph = integer.graph
        # A classifier's export has only its scores.
        self._outputs = {OUTPUT: graph.logits} if deployed.ports[1] == [OUTPUT] else graph.named_outputs
        self._inputs, self._layers = graph.inputs, nn.ModuleList()
        steps, state = {node: Step.of(node) for node in graph.nodes}, graph.state()
        if fixed_sizes:
            constant = [node for node in graph.nodes if node not in graph.fed]
            state |= Program(map(steps.pop, constant), constant).run({}, state)
        for node in steps:
            if function := (replaced or {}).get(operation(node)):
                steps[node] = Step(node, function, node.args[:1])
        for op in integer.ops.values():
            steps[op.node] = Step(op.node, computes := layer(op), (op.source,))
            self._layers.extend([computes] if isinstance(computes, nn.Module) else [])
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
    if misfits := strangers + [name for name in integer.tensors() if name not in quantization.activations]:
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
