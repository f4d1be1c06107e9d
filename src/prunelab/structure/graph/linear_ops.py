"""The Linear layers and convolutions of a graph, each seen as a matrix that multiplies rows."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.nn.functional import pad

from prunelab.data.batch import Batch, Inputs
from prunelab.structure.graph.capturing import (
    TRANSPOSED_OPS,
    WEIGHT_OPS,
    Graph,
    arguments,
    operation,
    shape_of,
    window_of,
)
from prunelab.structure.graph.program import Values

# A weight's module and its name there, which stay the same through edits that renumber modules.
Owner: TypeAlias = tuple[nn.Module, str]


@dataclass(frozen=True, eq=False)
class LinearOp:
    """A Linear layer or convolution, with what follows it.

    Its output may go through `norm`, then be added to `skip`, which is computed earlier, then go through `rectifier`.
    A row is what one output position sees of one group: tap after tap, with the group's channels for each.
    """

    graph: Graph
    node: Node
    norm: Node | None
    skip: Node | None
    rectifier: Node | None

    @cached_property
    def given(self) -> dict[str, Any]:
        return arguments(self.node)

    @property
    def source(self) -> Node:
        source: Node = self.given["input"]
        return source

    @property
    def normalised(self) -> Node:
        """The node that gives the output after `norm`, if there is one."""
        return self.norm or self.node

    @property
    def owner(self) -> Owner:
        return self.graph.owners[self.given["weight"]]

    @property
    def name(self) -> str:
        """The weight's name in the model."""
        return self.graph.names[self.given["weight"]]

    @property
    def weight(self) -> Tensor:
        weight: Tensor = getattr(*self.owner).detach()
        return weight

    @property
    def groups(self) -> int:
        return int(self.given.get("groups", 1))

    @property
    def transposed(self) -> bool:
        return operation(self.node) in TRANSPOSED_OPS

    @property
    def columns(self) -> int:
        """The length of a row."""
        return math.prod(self._by_output.shape[2:])

    @property
    def width(self) -> int:
        """The number of output channels."""
        return math.prod(self._by_output.shape[:2])

    @property
    def positions(self) -> int:
        """The number of output positions in a batch."""
        return math.prod(shape_of(self.node)) // self.width

    @property
    def matrix(self) -> Tensor:
        """The weight in float32, as (width, columns)."""
        return self._by_output.reshape(self.width, -1).float()

    @property
    def _by_output(self) -> Tensor:
        """A view of the weight as (groups, a group's outputs, *taps, a group's inputs)."""
        grouped: Tensor = self.weight.unflatten(0, (self.groups, -1))
        return grouped.movedim(1 if self.transposed else 2, -1)

    @property
    def offset(self) -> tuple[Tensor, int] | None:
        """The tensor by which a constant can be added to the output, and the sign that it goes in with."""
        bias = self.given["bias"]
        if bias in self.graph.owners and len(bias.users) == 1:
            return getattr(*self.graph.owners[bias]).detach(), 1
        mean = arguments(self.norm)["running_mean"] if self.norm else None
        if mean is not None and len(mean.users) == 1:
            return getattr(*self.graph.owners[mean]), -1
        return None

    def bias(self, state: Values) -> Tensor:
        bias: Tensor = state.get(self.given["bias"], self.weight.new_zeros(self.width))
        return bias.float()

    def affine(self, state: Values) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift by which `norm` maps each output."""
        if self.norm is None:
            return torch.ones_like(self.bias(state)), torch.zeros_like(self.bias(state))
        given = arguments(self.norm)
        scale = (state[given["running_var"]] + given["eps"]).rsqrt() * state.get(given["weight"], 1.0)
        return scale.float(), (state.get(given["bias"], 0.0) - state[given["running_mean"]] * scale).float()

    def outputs(self, y: Tensor) -> Tensor:
        """View a tensor that is shaped like the output as (positions, channels)."""
        return (y if self.weight.ndim == 2 else y.movedim(1, -1)).flatten(0, -2)

    def unpadded(self, batch: Inputs) -> Tensor | None:
        """Return a mask of the output positions that are not padding, or None if all count."""
        # Rows that were flattened, as in nn.MultiheadAttention, show their order once they get their axes back.
        unflattened = len(shape_of(self.node)) == 2 and (follower(self.node, "view") or follower(self.node, "reshape"))
        first, *rest = shape_of(unflattened or self.node)
        mask = Batch.of(batch).mask_for([first, *(rest[:-1] if self.weight.ndim == 2 else rest[1:])])
        return mask.ravel() if mask is not None and mask.numel() == self.positions else None

    def rows(self, x: Tensor, positions: Tensor) -> Tensor:
        """Gather what these output positions see of the input `x` (im2col), as (groups, positions, columns)."""
        if self.weight.ndim == 2:
            return x.flatten(0, -2).index_select(0, positions).float()[None]
        index = self._taps.to(positions.device)
        pixels = x.movedim(1, -1).flatten(0, -2)
        # (positions, taps): each position's sample, and within that the pixel under each tap.
        within = index[positions % len(index)]
        places = within.clamp(min=0) + (positions // len(index) * (len(pixels) // len(x)))[:, None]
        rows = pixels.index_select(0, places.ravel()).float()
        rows.index_fill_(0, (within < 0).ravel().nonzero()[:, 0], 0)
        by_group = rows.view(len(positions), index.shape[1], self.groups, x.shape[1] // self.groups)
        return by_group.movedim(2, 0).flatten(2)

    @cached_property
    def _taps(self) -> Tensor:
        """The input pixel that each tap reads, or -1 for padding, as (one sample's output positions, taps)."""
        kernel = self.weight.shape[2:]
        size = shape_of(self.source)[2:]
        out = shape_of(self.node)[2:]
        windows, by_axis = window_of(self.node, kernel), []
        for (stride, gap, padding), taps, inputs, outputs in zip(windows, kernel, size, out, strict=True):
            position = torch.arange(outputs)[:, None]
            reach = torch.arange(taps) * gap - padding // 2
            pixel = (position - reach) // stride if self.transposed else position * stride + reach
            missed = (pixel < 0) | (pixel >= inputs) | (self.transposed & ((position - reach) % stride != 0))
            by_axis.append(pixel.masked_fill(missed, -1))
        # The extra last entry along each axis is what -1 finds.
        numbers = pad(torch.arange(math.prod(size)).view(size), [0, 1] * len(size), value=-1)
        columns = [
            numbers[torch.meshgrid([axis[:, t] for axis, t in zip(by_axis, tap, strict=True)], indexing="ij")].ravel()
            for tap in product(*map(range, kernel))
        ]
        return torch.stack(columns, 1)

    def assign(self, matrix: Tensor) -> None:
        """Set the weight from a (width, columns) matrix."""
        self._by_output.copy_(matrix.reshape(self._by_output.shape))

    def add(self, change: Tensor) -> None:
        """Add a (width, columns) matrix to the weight."""
        self._by_output.add_(change.reshape(self._by_output.shape).to(self.weight))

    def shift(self, constant: Tensor) -> None:
        """Add a constant to each output, if the operation has an `offset`."""
        offset = self.offset
        if offset:
            offset[0].add_(constant.to(offset[0]), alpha=offset[1])


def find_linear_ops(graph: Graph, shared: bool = False) -> list[LinearOp]:
    """Return the Linear layers and convolutions that act on the input. Only with `shared` may others use a weight."""
    order = {node: number for number, node in enumerate([*graph.inputs, *graph.nodes])}
    uses = Counter(id(getattr(*graph.owners[each])) for each in graph.owners for _ in each.users)
    ops = []
    for node in graph.nodes:
        if operation(node) not in WEIGHT_OPS:
            continue
        given = arguments(node)
        weight = getattr(*graph.owners[given["weight"]]) if given["weight"] in graph.owners else None
        if not isinstance(weight, nn.Parameter) or given["input"] not in graph.fed:
            continue
        if uses[id(weight)] != 1 and not shared:
            continue
        if given["bias"] not in (None, *graph.owners) or len(shape_of(node)) < weight.ndim:
            continue
        norm = follower(node, "batch_norm") if weight.ndim > 2 or len(shape_of(node)) == 2 else None
        if norm and (arguments(norm)["training"] or arguments(norm)["running_mean"] not in graph.owners):
            norm = None
        last = norm or node
        skip = None
        add = follower(last, "add")
        if add and arguments(add).get("alpha", 1) == 1 and len(add.all_input_nodes) == 2:
            other = min(add.all_input_nodes, key=lambda term: order.get(term, len(order)))
            if other in graph.fed and order[other] < order[node] and shape_of(other) == shape_of(node):
                skip, last = other, add
        ops.append(LinearOp(graph, node, norm, skip, rectifier_after(last)))
    return ops


def rectifier_after(node: Node) -> Node | None:
    """Return the ReLU or ReLU6 that alone takes this value."""
    bounded = follower(node, "hardtanh")
    return follower(node, "relu") or follower(node, "relu6") or (bounded if bounded and is_relu6(bounded) else None)


def is_relu6(node: Node) -> bool:
    name = operation(node)
    return name == "relu6" or (name == "hardtanh" and tuple(node.args[1:]) == (0, 6))


def follower(node: Node, name: str) -> Node | None:
    """Return the one operation that takes this value, if it has that name. Dropout and copies are looked through."""
    while len(node.users) == 1:
        node = next(iter(node.users))
        if operation(node) == name:
            return node
        if operation(node) not in ("dropout", "clone"):
            break
    return None


def inference_state(graph: Graph) -> Values:
    """Return the graph's state with 2-D kernels channels-last, which makes their activations so too."""
    state = graph.state()
    for node in graph.nodes:
        if operation(node) == "conv2d" and arguments(node)["weight"] in state:
            weight = arguments(node)["weight"]
            state[weight] = state[weight].to(memory_format=torch.channels_last)
    return state
