"""What int8 does to a model, computed in floats."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.artifact.quantization import ActivationScale, Quantization, WeightScales
from prunelab.quantization.clipping import LEVELS
from prunelab.quantization.integer_graph import IntegerGraph
from prunelab.structure.graph.capturing import Graph, module_calls, module_of
from prunelab.structure.modules.running import WEIGHT_LAYERS
from prunelab.structure.modules.tensors import named_tensors


def rounded(x: Tensor, scale: ActivationScale) -> Tensor:
    """Fake-quantise an activation. The gradient passes straight through, and stops where the value is clipped."""
    return torch.fake_quantize_per_tensor_affine(x.float(), scale.scale, scale.zero_point, 0, LEVELS).to(x.dtype)


def rounded_weight(weight: Tensor, scales: WeightScales) -> Tensor:
    step = weight.new_tensor(scales.scales).view(-1, *[1] * (weight.ndim - 1))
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
        self._integer = IntegerGraph(graph, quantization.integer_layers)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = named_tensors(self._model)
        weights = {name: rounded_weight(tensors[name], scales) for name, scales in self._quantization.weights.items()}
        with self._activations_rounded():
            return torch.func.functional_call(self._model, weights, args, kwargs)

    def round_weights(self) -> None:
        """Leave the model with the weights that the forward passes saw."""
        for name, scales in self._quantization.weights.items():
            weight = named_tensors(self._model)[name].detach()
            weight.copy_(rounded_weight(weight, scales))

    @contextmanager
    def _activations_rounded(self) -> Iterator[None]:
        integer, scales = self._integer, self._quantization.activations
        with ExitStack() as hooks:
            for op in integer.ops.values():
                if op.node in integer.inputs and isinstance(module := self._module(op.node), WEIGHT_LAYERS):
                    hook = partial(_round_input, scales[integer.scale_of_input(op)])
                    hooks.enter_context(module.register_forward_pre_hook(hook))
                if op.normalised in integer.outputs and self._ends_its_module(op.normalised):
                    hook = partial(_round_output, scales[integer.outputs[op.normalised]])
                    hooks.enter_context(self._module(op.normalised).register_forward_hook(hook))
            yield

    def _module(self, node: torch.fx.Node) -> nn.Module:
        return self._model.get_submodule(module_of(node))

    @staticmethod
    def _ends_its_module(node: torch.fx.Node) -> bool:
        call = next(reversed(module_calls(node)), None)
        return not any(call in module_calls(user) for user in node.users)


def _round_input(scale: ActivationScale, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (rounded(args[0], scale), *args[1:]) if args else args


def _round_output(scale: ActivationScale, module: nn.Module, args: Any, output: Any) -> Any:
    return rounded(output, scale) if isinstance(output, Tensor) else output
