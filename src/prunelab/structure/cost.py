"""What a model costs: its FLOPs and parameters, and all that decides how long each layer takes.

FLOPs are multiply-accumulates for one input.
"""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from prunelab.data.batch import Inputs
from prunelab.structure.graph.capturing import operation, shape_of, window_of
from prunelab.structure.graph.linear_ops import LinearOp, follower
from prunelab.structure.modules.running import WEIGHT_LAYERS, outputs_of, setting
from prunelab.support.errors import PrunelabError

MULTIPLYING = (*WEIGHT_LAYERS, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Bilinear)

# Products that FlopCounterMode has no formula for. It counts a multiply and an add separately.
FORMULAS = {
    torch.ops.aten.mv: lambda matrix, *_, **__: 2 * math.prod(matrix),
    torch.ops.aten.addmv: lambda bias, matrix, *_, **__: 2 * math.prod(matrix),
    torch.ops.aten._trilinear: lambda left, weight, *_, **__: 2 * left[0] * math.prod(weight),
}

ACTIVATIONS = ("silu", "hardswish", "gelu", "sigmoid", "hardsigmoid", "leaky_relu", "tanh")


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


@dataclass(frozen=True)
class LayerShape:
    """A layer with what a runtime may fuse into it: a residual sum if it `adds`, and an `activation`.

    `size` is the input's spatial size, or a Linear layer's axes between the batch and the features. The input has
    `repeats` entries on its first axis for each sample. A Linear layer has no `kernel`. `padding` is of both ends.
    """

    inputs: int
    outputs: int
    size: tuple[int, ...] = ()
    repeats: int = 1
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False
    adds: bool = False
    activation: str = ""

    @classmethod
    def of(cls, op: LinearOp) -> "LayerShape":
        source, kernel = shape_of(op.source), tuple(op.weight.shape[2:])
        total = follower(op.normalised, "add")
        adds = total is not None and sum(term in op.graph.fed for term in total.all_input_nodes) == 2
        last = total if total and adds else op.normalised
        after = operation(next(iter(last.users))) if len(last.users) == 1 else ""
        activation = after if after in ACTIVATIONS else ""
        if after in ("relu", "relu6", "hardtanh"):
            activation = "relu"
        size = source[2:] if kernel else source[1:-1]
        repeats = 1
        batch = shape_of(op.graph.input)[0]
        if batch > 0:
            # A sequence may come first and the batch second.
            first, size = (source[0], size) if source[0] % batch == 0 or kernel else (math.prod(source[:-1]), (1,))
            repeats = max(1, first // batch)
        shape = cls(source[1 if kernel else -1], op.width, size, repeats, kernel, adds=adds, activation=activation)
        if not kernel:
            return shape
        stride, gap, padding = zip(*window_of(op.node, kernel), strict=True)
        return replace(shape, stride=stride, dilation=gap, padding=padding, groups=op.groups, transposed=op.transposed)

    @property
    def output_size(self) -> tuple[int, ...]:
        if not self.kernel:
            return self.size
        axes = zip(self.size, self.kernel, self.stride, self.dilation, self.padding, strict=True)
        if self.transposed:
            return tuple((n - 1) * step + gap * (taps - 1) + 1 - pad for n, taps, step, gap, pad in axes)
        return tuple((n + pad - gap * (taps - 1) - 1) // step + 1 for n, taps, step, gap, pad in axes)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        first, second = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return (first, second // self.groups, *self.kernel)

    @property
    def flops(self) -> int:
        positions = math.prod(self.size if self.transposed else self.output_size)
        return self.repeats * math.prod(self.weight_shape) * positions

    @property
    def values(self) -> int:
        """The number of values in the weight, the input and the output together."""
        activations = self.inputs * math.prod(self.size) + self.outputs * math.prod(self.output_size)
        return math.prod(self.weight_shape) + self.repeats * activations

    def with_widths(self, inputs: int, outputs: int, whole_groups: bool) -> "LayerShape":
        """Return the layer at these widths. A grouped one loses `whole_groups`, or else the same places in each."""
        groups = max(1, self.groups * inputs // self.inputs) if whole_groups else self.groups
        inputs, outputs = (groups * max(1, width // groups) for width in (inputs, outputs))
        return replace(self, inputs=inputs, outputs=outputs, groups=groups)

    def quartered(self) -> "LayerShape":
        """Return the layer with about a quarter of its positions, or unchanged if its window would not fit."""
        step = 4 if len(self.size) == 1 else 2
        smaller = replace(self, size=tuple(math.ceil(each / step) for each in self.size))
        return smaller if min(smaller.output_size, default=1) > 0 else self

    def factors(self, rank: int) -> tuple["LayerShape", "LayerShape"]:
        ones, zeros = (1,) * len(self.kernel), (0,) * len(self.kernel)
        mix = replace(self, inputs=rank, size=self.output_size, kernel=ones, stride=ones, dilation=ones, padding=zeros)
        return replace(self, outputs=rank, adds=False, activation=""), mix
