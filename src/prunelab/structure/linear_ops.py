"""The Linear layers and ungrouped convolutions of a graph, each seen as a matrix that multiplies rows."""

from collections import Counter
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.nn.functional import pad

from prunelab.structure.graph import CONVOLUTION_OPS, Graph, arguments, operation, shape_of, window_of
from prunelab.structure.program import Values

# A weight's module and its name there, which stay the same through edits that renumber modules.
Owner: TypeAlias = tuple[nn.Module, str]


@dataclass(frozen=True, eq=False)
class LinearOp:
    """Its output may go through `norm`, then be added to `skip`, which is computed earlier, then be `rectified`.

    A row is what one output position sees: tap after tap, with all channels for each.
    """

    graph: Graph
    node: Node
    norm: Node | None
    skip: Node | None
    rectified: bool

    @property
    def given(self) -> dict[str, Any]:
        return arguments(self.node)

    @property
    def source(self) -> Node:
        source: Node = self.given["input"]
        return source

    @property
    def owner(self) -> Owner:
        return self.graph.owners[self.given["weight"]]

    @property
    def weight(self) -> Tensor:
        weight: Tensor = getattr(*self.owner).detach()
        return weight

    @property
    def matrix(self) -> Tensor:
        """(outputs, a row's length)"""
        return self.weight.movedim(1, -1).flatten(1).float()

    @property
    def offset(self) -> tuple[Tensor, int] | None:
        """The tensor by which a constant can be added to the output, and the sign that it goes in with."""
        if (bias := self.given["bias"]) in self.graph.owners and len(bias.users) == 1:
            return getattr(*self.graph.owners[bias]).detach(), 1
        if self.norm and len((mean := arguments(self.norm)["running_mean"]).users) == 1:
            return getattr(*self.graph.owners[mean]), -1
        return None

    def bias(self, state: Values) -> Tensor:
        bias: Tensor = state.get(self.given["bias"], self.weight.new_zeros(len(self.weight)))
        return bias.float()

    def affine(self, state: Values) -> tuple[Tensor, Tensor]:
        """The scale and the shift by which `norm` maps each output."""
        if self.norm is None:
            return torch.ones_like(self.bias(state)), torch.zeros_like(self.bias(state))
        given = arguments(self.norm)
        scale = (state[given["running_var"]] + given["eps"]).rsqrt() * state.get(given["weight"], 1.0)
        return scale.float(), (state.get(given["bias"], 0.0) - state[given["running_mean"]] * scale).float()

    def outputs(self, y: Tensor) -> Tensor:
        """(positions, channels) of a tensor that is shaped like the output."""
        return (y if self.weight.ndim == 2 else y.movedim(1, -1)).flatten(0, -2)

    def rows(self, x: Tensor, positions: Tensor) -> Tensor:
        if self.weight.ndim == 2:
            return x.flatten(0, -2).index_select(0, positions).float()
        kernel = self.weight.shape[2:]
        stride, dilation, totals = zip(*window_of(self.node, kernel), strict=True)
        x = x.movedim(1, -1)
        if any(totals):
            x = pad(x, [0, 0, *(part for total in reversed(totals) for part in (total // 2, total - total // 2))])
        steps = [step // x.shape[-1] for step in torch.empty(x.shape, device="meta").stride()[:-1]]
        places = torch.unravel_index(positions, (len(x), *shape_of(self.node)[2:]))
        corners = sum(place * by * step for place, by, step in zip(places, [1, *stride], steps, strict=True))
        taps = [
            sum(t * gap * step for t, gap, step in zip(tap, dilation, steps[1:], strict=True))
            for tap in product(*map(range, kernel))
        ]
        index = torch.as_tensor(corners)[:, None] + positions.new_tensor(taps)
        return x.flatten(0, -2).index_select(0, index.ravel()).view(len(positions), len(taps) * x.shape[-1]).float()

    def add(self, change: Tensor, constant: Tensor) -> None:
        """To the matrix, and to the output."""
        weight = self.weight.movedim(1, -1)
        weight += change.view(weight.shape).to(weight)
        if offset := self.offset:
            offset[0].add_(constant.to(offset[0]), alpha=offset[1])


def find_linear_ops(graph: Graph) -> list[LinearOp]:
    order = {node: number for number, node in enumerate([graph.input, *graph.nodes])}
    uses = Counter(id(getattr(*graph.owners[each])) for each in graph.owners for _ in each.users)
    ops = []
    for node in graph.nodes:
        if operation(node) not in ("linear", *CONVOLUTION_OPS) or (given := arguments(node)).get("groups", 1) != 1:
            continue
        weight = getattr(*graph.owners[given["weight"]]) if given["weight"] in graph.owners else None
        if not isinstance(weight, nn.Parameter) or uses[id(weight)] != 1 or given["input"] not in graph.fed:
            continue
        if given["bias"] not in (None, *graph.owners) or len(shape_of(node)) < weight.ndim:
            continue
        last, norm = node, _follower(node, "batch_norm")
        on_outputs = weight.ndim > 2 or len(shape_of(node)) == 2
        if norm and on_outputs and not arguments(norm)["training"] and arguments(norm)["running_mean"] in graph.owners:
            last = norm
        else:
            norm = None
        skip, add = None, _follower(last, "add")
        if add and arguments(add).get("alpha", 1) == 1 and len(terms := add.all_input_nodes) == 2:
            other = min(terms, key=lambda term: order.get(term, len(order)))
            if other in graph.fed and order[other] < order[node] and shape_of(other) == shape_of(node):
                skip, last = other, add
        ops.append(LinearOp(graph, node, norm, skip, _follower(last, "relu") is not None))
    return ops


def _follower(node: Node, name: str) -> Node | None:
    """The one operation that takes this value, if it has that name. Dropout does nothing in eval mode."""
    while len(node.users) == 1:
        node = next(iter(node.users))
        if operation(node) == name:
            return node
        if operation(node) not in ("dropout", "clone"):
            break
    return None


def inference_state(graph: Graph) -> Values:
    """With 2-D kernels channels-last, which makes their activations so too."""
    state = graph.state()
    for node in graph.nodes:
        if operation(node) == "conv2d" and (weight := arguments(node)["weight"]) in state:
            state[weight] = state[weight].to(memory_format=torch.channels_last)
    return state
