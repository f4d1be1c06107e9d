"""All that decides how long a Linear layer or convolution takes, as plain data."""

import math
from dataclasses import dataclass, replace

from prunelab.structure.graph.capturing import operation, shape_of, window_of
from prunelab.structure.graph.linear_ops import LinearOp, follower

ACTIVATIONS = ("silu", "hardswish", "gelu", "sigmoid", "hardsigmoid", "leaky_relu", "tanh")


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
        activation = "relu" if after in ("relu", "relu6", "hardtanh") else after if after in ACTIVATIONS else ""
        size, repeats = source[2:] if kernel else source[1:-1], 1
        if (batch := shape_of(op.graph.input)[0]) > 0:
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
