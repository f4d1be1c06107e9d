"""Fast inference on a graph, for batches that advance through it together.

BatchNorm is folded into the convolution before it. On a CPU, it runs on channels-last memory, and a residual sum and a
ReLU follow in place. Small maps with many channels go through Winograd's algorithm.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from prunelab.data.batch import Inputs
from prunelab.structure.graph.capturing import NORM_TENSORS, Graph, arguments, operation, shape_of
from prunelab.structure.graph.program import Program, Step, Values

# Lavin and Gray's Bᵀ, 24 G and Aᵀ.
INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
KERNEL_IN_24THS = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


class Lockstep:
    """Batches that advance through a graph together. `batches` has each one's live activations.

    A layer's weights are read as the batches pass it. `rewritten` may give the steps, which by default are fused.
    """

    def __init__(self, graph: Graph, rewritten: Callable[[list[Node]], list[Step]] | None = None) -> None:
        self._graph, self._rewritten = graph, rewritten
        self._position = {node: number for number, node in enumerate(graph.nodes)}
        self._last_use = {
            node: max((self._position.get(user, len(graph.nodes)) for user in node.users), default=-1)
            for node in (*graph.inputs, *graph.nodes)
        }
        self._state = graph.state()
        self._done = 0
        self._passed: list[Program] = []
        self.batches: list[Values] = []

    def add(self, batch: Inputs) -> None:
        """Bring another batch to where the others are."""
        values = self._graph.bound(batch)
        for stretch in self._passed:
            stretch.run(values, self._state)
        self.batches.append(values)

    def advance(self, *, before: Node | None = None, through: Node | None = None) -> None:
        """Run all batches up to one node, or through it."""
        stop = self._position[before] if before else self._position[through or self._graph.nodes[-1]] + 1
        if stop <= self._done:
            return
        nodes = self._graph.nodes[self._done : stop]
        self._done = stop
        steps = self._rewritten(nodes) if self._rewritten else folded_steps(nodes, self._state, self._live(stop))
        stretch = Program(steps, self._live(stop))
        self._passed.append(stretch)
        for values in self.batches:
            stretch.run(values, self._state)

    def bytes_at(self, node: Node) -> int:
        """Estimate the size of one batch's live activations just before this node or just after, whichever is more."""
        stops = self._position[node], self._position[node] + 1
        return max(4 * sum(math.prod(shape_of(each)) for each in self._live(stop)) for stop in stops)

    def _live(self, stop: int) -> list[Node]:
        return [n for n, last in self._last_use.items() if self._position.get(n, -1) < stop <= last]


@dataclass
class _Chain:
    """A convolution and the nodes that it absorbs; `addend` is the other term of an absorbed sum."""

    nodes: list[Node]
    norm: Node | None = None
    addend: Node | None = None
    relu: bool = False


def folded_steps(nodes: list[Node], state: Values, needed: Collection[Node]) -> list[Step]:
    """Return steps for `nodes`. The value of each node in `needed` is still computed."""
    steps = {node: Step.of(node) for node in nodes}
    taken: set[Node] = set()
    for node in nodes:
        if operation(node) == "conv2d" and _is_stored(node, ("weight", "bias"), state):
            chain = _chain(node, state, needed, taken)
            taken.update(chain.nodes)
            for absorbed in chain.nodes:
                steps.pop(absorbed, None)
            steps[chain.nodes[-1]] = _fused(chain, state)
    return [steps[node] for node in nodes if node in steps]


def _is_stored(node: Node, names: tuple[str, ...], state: Values) -> bool:
    return all(arguments(node)[name] is None or arguments(node)[name] in state for name in names)


def _is_float32_on_cpu(convolution: Node, state: Values) -> bool:
    given = arguments(convolution)
    weight = state[given["weight"]]
    plain = len(shape_of(convolution)) == 4 and not isinstance(given["padding"], str)
    return plain and weight.is_cpu and weight.dtype == torch.float32


def _chain(convolution: Node, state: Values, needed: Collection[Node], taken: set[Node]) -> _Chain:
    chain = _Chain([convolution])

    def follower(name: str) -> Node | None:
        last = chain.nodes[-1]
        user = next(iter(last.users), None)
        alone = len(last.users) == 1 and last not in needed and user not in taken
        return user if user is not None and alone and operation(user) == name else None

    norm = follower("batch_norm")
    if norm and not arguments(norm)["training"] and _is_stored(norm, NORM_TENSORS, state):
        chain.nodes.append(norm)
        chain.norm = norm
    if not _is_float32_on_cpu(convolution, state):
        return chain
    add = follower("add")
    if add and arguments(add).get("alpha", 1) == 1:
        others = [term for term in add.all_input_nodes if term is not chain.nodes[-1]]
        if len(others) == 1 and shape_of(others[0]) == shape_of(convolution):
            chain.nodes.append(add)
            chain.addend = others[0]
    relu = follower("relu")
    if relu:
        chain.nodes.append(relu)
        chain.relu = True
    return chain


def _fused(chain: _Chain, state: Values) -> Step:
    convolution, result = chain.nodes[0], chain.nodes[-1]
    given = arguments(convolution)
    source, weight, bias = given["input"], state[given["weight"]], state.get(given["bias"])
    if chain.norm:
        norm = arguments(chain.norm)
        mean, variance = state[norm["running_mean"]], state[norm["running_var"]]
        scale, shift = state.get(norm["weight"]), state.get(norm["bias"])
        weight, bias = torch.nn.utils.fuse_conv_bn_weights(weight, bias, mean, variance, norm["eps"], scale, shift)
    weight = weight.detach().to(memory_format=torch.channels_last)
    target: Any = convolution.target
    geometry = [given[key] for key in ("stride", "padding", "dilation", "groups")]
    if not _is_float32_on_cpu(convolution, state):
        return Step(result, lambda x: target(x, weight, bias, *geometry), (source,))
    is_unit = given["groups"] == 1 and all(set(each) == {1} for each in geometry[:3])
    is_winograd = is_unit and is_faster(weight, shape_of(source))
    by_winograd = WinogradConvolution(weight, shape_of(source)[2]) if is_winograd else None

    def convolve(x: Tensor, addend: Tensor | None = None) -> Tensor:
        if by_winograd is None:
            y: Tensor = target(x.contiguous(memory_format=torch.channels_last), weight, bias, *geometry)
        else:
            y = by_winograd(x) if bias is None else by_winograd(x).add_(bias[:, None, None])
        if addend is not None:
            y += addend
        return y.relu_() if chain.relu else y

    return Step(result, convolve, (source, chain.addend) if chain.addend else (source,))


def is_faster(weight: Tensor, shape: tuple[int, ...]) -> bool:
    """Tell whether Winograd wins at stride 1 and padding 1. Small batches would spend their time reading kernels."""
    batch, _, height, width = shape
    tiles = batch * math.ceil(width / 4)
    return weight.shape[2:] == (3, 3) and 7 <= height == width <= min(weight.shape[:2]) // 8 and tiles >= 16


class WinogradConvolution:
    """A 3 x 3 convolution by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray 2016, arXiv:1509.09308).

    It needs a quarter of the multiplications and pays for that with transforms of the input and the output, so it
    wins where maps are small and channels many. With memory laid out as (height, width, batch, channel), every
    transform is a plain matrix product.
    """

    def __init__(self, weight: Tensor, side: int) -> None:
        transform = torch.tensor(KERNEL_IN_24THS, dtype=weight.dtype) / 24
        self._kernel = torch.einsum("pi,qj,ocij->pqco", transform, transform, weight).flatten(0, 1).contiguous()
        # All tiles along one side at once, with the zero padding built in: (tile, point, pixel).
        tiles = math.ceil(side / 4)
        into = weight.new_zeros(tiles, 6, 4 * tiles + 2)
        back = weight.new_zeros(tiles, 6, 4 * tiles)
        for tile in range(tiles):
            into[tile, :, 4 * tile : 4 * tile + 6] = torch.tensor(INPUT)
            back[tile, :, 4 * tile : 4 * tile + 4] = torch.tensor(OUTPUT).T
        into, back = into[..., 1 : side + 1], back[..., :side]
        self._tiles = tiles
        self._rows_in = into.flatten(0, 1).contiguous()
        self._rows_out = back.flatten(0, 1).T.contiguous()
        self._columns_in = into.transpose(0, 1).flatten(0, 1).repeat(6, 1, 1)
        self._columns_out = back.transpose(0, 1).flatten(0, 1).T.repeat(6, 1, 1)

    def __call__(self, x: Tensor) -> Tensor:
        """Convolve `x`. It and the result are (batch, channel, height, width); only the strides are unusual."""
        batch, channels, side, _ = x.shape
        rows = (self._rows_in @ x.permute(2, 3, 0, 1).reshape(side, -1)).view(self._tiles, 6, side, -1)
        mixed = x.new_empty(self._tiles, 6, side, batch * self._kernel.shape[2])
        # One row of tiles at a time stays in the cache.
        for row, out in zip(rows, mixed, strict=True):
            points = torch.bmm(self._columns_in, row).view(36, -1, channels)
            torch.bmm(self._columns_out, torch.bmm(points, self._kernel).view(6, 6 * self._tiles, -1), out=out)
        return (self._rows_out @ mixed.view(6 * self._tiles, -1)).view(side, side, batch, -1).permute(2, 3, 0, 1)
