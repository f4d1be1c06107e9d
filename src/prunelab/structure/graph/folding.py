"""Rewrite a graph's steps for fast inference.

BatchNorm is folded into the convolution before it. On a CPU, it runs on channels-last memory, and a residual sum and a
ReLU follow in place. Small maps with many channels go through Winograd's algorithm.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from prunelab.structure.graph import winograd
from prunelab.structure.graph.capturing import arguments, operation, shape_of
from prunelab.structure.graph.program import Step, Values

STATISTICS = ("running_mean", "running_var", "weight", "bias")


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
    if norm and not arguments(norm)["training"] and _is_stored(norm, STATISTICS, state):
        chain.nodes.append(norm)
        chain.norm = norm
    if not _is_float32_on_cpu(convolution, state):
        return chain
    if (add := follower("add")) and arguments(add).get("alpha", 1) == 1:
        others = [term for term in add.all_input_nodes if term is not chain.nodes[-1]]
        if len(others) == 1 and shape_of(others[0]) == shape_of(convolution):
            chain.nodes.append(add)
            chain.addend = others[0]
    if relu := follower("relu"):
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
    is_winograd = is_unit and winograd.is_faster(weight, shape_of(source))
    by_winograd = winograd.WinogradConvolution(weight, shape_of(source)[2]) if is_winograd else None

    def convolve(x: Tensor, addend: Tensor | None = None) -> Tensor:
        if by_winograd is None:
            y: Tensor = target(x.contiguous(memory_format=torch.channels_last), weight, bias, *geometry)
        else:
            y = by_winograd(x) if bias is None else by_winograd(x).add_(bias[:, None, None])
        if addend is not None:
            y += addend
        return y.relu_() if chain.relu else y

    return Step(result, convolve, (source, chain.addend) if chain.addend else (source,))
