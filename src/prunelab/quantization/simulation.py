"""What int8 does to a model, computed in floats."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.nn.functional import hardtanh

from prunelab.artifact.quantization import ActivationScale, Quantization, WeightScales
from prunelab.quantization.calls import Call
from prunelab.quantization.integer_graph import IntegerGraph
from prunelab.quantization.rounding import LEVELS, steps_of
from prunelab.structure.graph.capturing import Graph, module_calls, module_of
from prunelab.structure.modules.running import WEIGHT_LAYERS


def rounded(x: Tensor, scale: ActivationScale) -> Tensor:
    """Fake-quantise an activation. The gradient passes straight through, and stops where the value is clipped."""
    if scale.dynamic:
        low, high = x.detach().aminmax()
        step = ((high.clamp(min=0) - low.clamp(max=0)) / LEVELS).clamp(min=1e-20)
        copy = x.clone()
        copy.detach().div_(step).round_().mul_(step)
        return copy
    clipped = hardtanh(x, -scale.zero_point * scale.scale, (LEVELS - scale.zero_point) * scale.scale)
    # In place and unseen by autograd, this is several times as fast on a CPU as PyTorch's own fake quantisation.
    clipped.detach().div_(scale.scale).round_().mul_(scale.scale)
    return clipped


def rounded_weight(op: Call, scales: WeightScales) -> Tensor:
    weight: Tensor = getattr(*op.owner)
    step = steps_of(op, scales).to(weight).view(-1, *[1] * (weight.ndim - 1))
    nearest = (weight.detach() / step).round().clamp(-scales.largest, scales.largest) * step
    return nearest + (weight - weight.detach())


class SimulatedInt8(nn.Module):
    """A model's forward pass with its weights and activations rounded, for training.

    It rounds at the modules' own inputs and outputs, so that any batch size and any hooks work. The skip path of a
    residual sum is therefore not rounded.
    """

    def __init__(self, graph: Graph, quantization: Quantization) -> None:
        super().__init__()
        self._model, self._quantization = graph.model, quantization
        integer, scales = IntegerGraph(graph, quantization.integer_layers), quantization.activations
        self._layers = {op.name: op for op in integer.ops.values() if op.name in quantization.weights}
        taken, given = {}, {}
        for op in integer.ops.values():
            if op.node in integer.inputs and isinstance(graph.model.get_submodule(module_of(op.node)), WEIGHT_LAYERS):
                taken[op.node] = scales[integer.scale_of_input(op)]
            if op.normalised in integer.outputs and _ends_its_module(op.normalised):
                given[op.normalised] = scales[integer.outputs[op.normalised]]
        self._inputs, self._outputs = _by_call(graph, taken), _by_call(graph, given)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weights = {name: rounded_weight(op, self._quantization.weights[name]) for name, op in self._layers.items()}
        # The int8 tables do not learn, and so keep their rounded values.
        weights |= {name: self._model.get_parameter(name).detach() for name in self._quantization.tables}
        with self._activations_rounded():
            return torch.func.functional_call(self._model, weights, args, kwargs)

    def round_weights(self) -> None:
        """Leave the model with the weights that the forward passes saw."""
        for name, op in self._layers.items():
            op.weight.copy_(rounded_weight(op, self._quantization.weights[name]).detach())

    @contextmanager
    def _activations_rounded(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module, scales in self._inputs.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(_round_input, cycle(scales))))
            for module, scales in self._outputs.items():
                hooks.enter_context(module.register_forward_hook(partial(_round_output, cycle(scales))))
            yield


def _by_call(graph: Graph, scales: dict[Node, ActivationScale]) -> dict[nn.Module, list[ActivationScale | None]]:
    """Return, for the modules that hold these nodes, the scale at each of their calls in turn."""
    modules = dict(graph.model.named_modules(remove_duplicate=False))
    calls: dict[nn.Module, dict[str, ActivationScale | None]] = defaultdict(dict)
    for node in (each for each in graph.nodes if module_of(each) in modules):
        own, call = calls[modules[module_of(node)]], _innermost_call(node)
        own[call] = scales.get(node) or own.get(call)
    return {module: list(own.values()) for module, own in calls.items() if any(own.values())}


def _innermost_call(node: Node) -> str:
    return next(reversed(module_calls(node)), "")


def _ends_its_module(node: Node) -> bool:
    return not any(_innermost_call(node) in module_calls(user) for user in node.users)


def _round_input(scales: Iterator[ActivationScale | None], module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    scale = next(scales)
    return (rounded(args[0], scale), *args[1:]) if scale and args else args


def _round_output(scales: Iterator[ActivationScale | None], module: nn.Module, args: Any, output: Any) -> Any:
    scale = next(scales)
    return rounded(output, scale) if scale and isinstance(output, Tensor) else output
