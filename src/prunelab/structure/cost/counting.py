"""FLOPs and parameters, measured. FLOPs are multiply-accumulates for one input."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from prunelab.data.batch import Inputs
from prunelab.errors import PrunelabError
from prunelab.structure.modules.backends import setting
from prunelab.structure.modules.running import WEIGHT_LAYERS, outputs_of

MULTIPLYING = (*WEIGHT_LAYERS, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Bilinear)

# Products that FlopCounterMode has no formula for. It counts a multiply and an add separately.
FORMULAS = {
    torch.ops.aten.mv: lambda matrix, *_, **__: 2 * math.prod(matrix),
    torch.ops.aten.addmv: lambda bias, matrix, *_, **__: 2 * math.prod(matrix),
    torch.ops.aten._trilinear: lambda left, weight, *_, **__: 2 * left[0] * math.prod(weight),
}


@dataclass(frozen=True)
class Cost:
    flops: int
    params: int

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.flops - other.flops, self.params - other.params)


def measure_cost(model: nn.Module, example: Inputs) -> Cost:
    return Cost(flops_by_module(model, example)[""], count_params(model))


def count_params(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def count_nonzero_params(model: nn.Module) -> int:
    return sum(int(parameter.count_nonzero()) for parameter in model.parameters())


def flops_by_module(model: nn.Module, example: Inputs) -> Counter[str]:
    """Count each module's FLOPs, its children's included. The whole model's name is the empty string."""
    try:
        return _count(model, example[:1])
    except (RuntimeError, IndexError):  # a bare squeeze() takes a batch of one away
        return Counter({name: flops // len(example) for name, flops in _count(model, example).items()})


def _count(model: nn.Module, inputs: Inputs) -> Counter[str]:
    counter = FlopCounterMode(display=False, custom_mapping=FORMULAS)
    names = {module: name for name, module in model.named_modules()}
    flops: Counter[str] = Counter()
    starts: list[int] = []

    def begin(module: nn.Module, arguments: Any) -> None:
        starts.append(counter.get_total_flops())

    def end(module: nn.Module, arguments: Any, output: Any) -> None:
        spent = (counter.get_total_flops() - starts.pop()) // 2
        if spent == 0 and isinstance(module, MULTIPLYING):
            raise PrunelabError(
                f"The FLOPs of {names[module]} ({type(module).__name__}) cannot be counted: it ran, "
                "but in no operation that PyTorch's counter knows. Use the plain layer in its place."
            )
        flops[names[module]] += spent

    with ExitStack() as stack:
        # The counter sees nothing inside fused attention or fused recurrent kernels.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in names):
            for backend in (torch.backends.mkldnn, torch.backends.cudnn):
                stack.enter_context(setting(backend, "enabled", False))
        # The counter hooks each module's inputs, and fails on a view of a trainable parameter, such as learned queries.
        for parameter in model.parameters():
            stack.enter_context(setting(parameter, "requires_grad", False))
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(begin))
            stack.enter_context(module.register_forward_hook(end))
        with counter:
            outputs_of(model, inputs)
    return flops
