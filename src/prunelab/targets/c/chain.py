"""A chain of Linear layers with its scaling, as the arrays and calls of its C."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from prunelab.structure.graph import capture
from prunelab.structure.plain_chain import Activation, PlainChain, plain_chain
from prunelab.targets.c.layouts import Layout, Packed, pack, quantised
from prunelab.targets.c.literals import Array, narrowest, number
from prunelab.targets.deployed import Deployed

# An allowance for the kernels and the frame parser, and for each layer's calls. The tests hold a compiler to it.
CODE_BYTES, CODE_BYTES_PER_LAYER = 2560, 160
# Return addresses, saved registers and the kernels' own sums.
STACK_BYTES = 512


@dataclass(frozen=True)
class ChainCode:
    """`scaling` gives, for each of its numbers, a C expression in the input's position `i`."""

    chain: PlainChain
    layers: list[Packed]
    arrays: list[Array]
    scaling: dict[str, str]
    selects: bool

    @property
    def steps(self) -> list[tuple[Packed, tuple[Activation, ...]]]:
        return [(packed, layer.activations) for packed, layer in zip(self.layers, self.chain.layers, strict=True)]

    @property
    def buffers(self) -> tuple[int, int]:
        """The lengths of the two arrays that the layers write in turn. The first starts with the inputs."""
        widths = [len(self.chain.inputs), *(layer.outputs + layer.sparse for layer in self.layers)]
        return max(widths[::2]), max(widths[1::2])

    @property
    def flash(self) -> int:
        constants = sum(-(-array.values.nbytes // 4) * 4 for array in self.arrays)
        return constants + CODE_BYTES + CODE_BYTES_PER_LAYER * len(self.layers)

    @property
    def ram(self) -> int:
        return 4 * sum(self.buffers) + STACK_BYTES


def chain_of(deployed: Deployed) -> PlainChain | None:
    assert deployed.preprocessing.shape is not None
    chain = plain_chain(capture(deployed.model, torch.zeros(2, *deployed.preprocessing.shape)))
    if chain is None:
        return None
    chain = chain.without_unread_units()
    read = chain.layers[0].weight.any(0)
    # Picking inputs out one by one is slower than reading a run of them, unless most are left out.
    return chain.reading(read) if 0 < read.sum() <= len(read) / 4 else chain


def with_int8_weights(chain: PlainChain) -> PlainChain:
    """What the C computes, in floats."""
    pairs = ((layer, *quantised(layer.weight)) for layer in chain.layers)
    return replace(chain, layers=tuple(replace(layer, weight=whole * scale[:, None]) for layer, whole, scale in pairs))


def chain_code(deployed: Deployed, chain: PlainChain, int8: bool, layout: Layout) -> ChainCode:
    def by_input(values: Tensor) -> np.ndarray:
        return values.expand(deployed.preprocessing.shape or ()).flatten()[chain.inputs].numpy()

    numbers: dict[str, np.ndarray] = {}
    if deployed.mean is not None and deployed.std is not None:
        numbers |= {"mean": by_input(deployed.mean), "gain": by_input(1 / deployed.std)}
    if deployed.low is not None and deployed.high is not None:
        numbers |= {"low": by_input(deployed.low), "high": by_input(deployed.high)}
    arrays = [Array(f"input_{name}", values) for name, values in numbers.items() if (values != values[0]).any()]
    scaling = {
        n: f"input_{n}[i]" if (values != values[0]).any() else number(values[0]) for n, values in numbers.items()
    }
    places = chain.inputs if deployed.kept is None else deployed.kept[chain.inputs]
    if selects := not places.equal(torch.arange(len(places))):
        arrays.append(Array("input_places", narrowest(places.numpy())))
    layers = [pack(n, layer.weight, layer.bias, int8, layout) for n, layer in enumerate(chain.layers, 1)]
    return ChainCode(chain, layers, arrays + [a for layer in layers for a in layer.arrays.values()], scaling, selects)
