"""A chain of Linear layers with its scaling, as the arrays and calls of its C."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunelab.artifact.quantization import NumberFormat
from prunelab.structure.graph.capturing import capture
from prunelab.structure.graph.plain_chain import ACROSS_UNITS, Activation, PlainChain, plain_chain
from prunelab.targets.c.integer_chain import EXP, LOG, IntegerActivation, IntegerChain
from prunelab.targets.c.layouts import Layout, Packed, pack, sharing_weights
from prunelab.targets.c.literals import Array, narrowest, number
from prunelab.targets.deployed import Deployed

# Without a cross-compiler, an allowance for the kernels and the frame parser, and for each layer's calls.
CODE_BYTES, CODE_BYTES_PER_LAYER = 2560, 160
# Return addresses, saved registers and the kernels' own sums.
STACK_BYTES = 512


@dataclass(frozen=True)
class ChainCode:
    """A chain's C. `scaling` has a C expression in the input's index `i` for each number. int8 has `integers`."""

    chain: PlainChain
    layers: list[Packed]
    arrays: list[Array]
    scaling: dict[str, str]
    selects: bool
    places: list[int]
    integers: IntegerChain | None

    @property
    def comparisons(self) -> int:
        """How many comparisons come before the first layer."""
        return 0 if self.chain.thresholds is None else len(self.chain.thresholds)

    @property
    def steps(self) -> list[tuple[Packed, tuple[Activation, ...]]]:
        return [(packed, layer.activations) for packed, layer in zip(self.layers, self.chain.layers, strict=True)]

    def table_of(self, activation: IntegerActivation) -> str:
        """Return the C name of an activation's table."""
        table = activation.table
        if table is None:
            return "NULL"
        return next(each.name for each in self.arrays if np.array_equal(each.values, table))

    @property
    def buffers(self) -> tuple[int, int]:
        """The lengths of the two arrays that the layers write in turn. The first starts with the inputs."""
        widths = [len(self.chain.inputs), *(layer.outputs + layer.sparse for layer in self.layers)]
        return max(widths[::2]), max(widths[1::2])

    @property
    def input_buffer(self) -> int:
        """The length of the array that takes the inputs. It is the first of `buffers`, unless they are compared."""
        return len(self.places) if self.comparisons else self.buffers[0]

    @property
    def flash(self) -> int:
        constants = sum(-(-array.values.nbytes // 4) * 4 for array in self.arrays)
        return constants + CODE_BYTES + CODE_BYTES_PER_LAYER * len(self.layers)

    @property
    def ram(self) -> int:
        return 4 * (sum(self.buffers) + len(self.places) * bool(self.comparisons)) + STACK_BYTES


def chain_of(deployed: Deployed, precision: NumberFormat = NumberFormat.FLOAT32) -> PlainChain | None:
    """Return the model as a chain of Linear layers without its unread units, or None if it is not one."""
    assert deployed.preprocessing.shape is not None
    chain = plain_chain(capture(deployed.model, torch.zeros(2, *deployed.preprocessing.shape)))
    # The C compares whole numbers, which only a packet's features are sure to be.
    if chain is None or (chain.thresholds is not None and deployed.preprocessing.kind != "packets"):
        return None
    chain = chain.without_unread_units()
    read = chain.layers[0].weight.any(0)
    # Picking inputs out one by one is slower than reading a run of them, unless most are left out. But in int8 they
    # share an exponent, which one that is not read must not set.
    most_picked = len(read) if precision.is_quantised else len(read) / 4
    return chain.reading(read) if 0 < read.sum() <= most_picked else chain


def chain_code(deployed: Deployed, chain: PlainChain, precision: NumberFormat, layout: Layout) -> ChainCode:
    def by_input(values: Tensor) -> np.ndarray:
        return values.expand(deployed.preprocessing.shape or ()).flatten()[chain.inputs].numpy()

    numbers: dict[str, np.ndarray] = {}
    if deployed.mean is not None and deployed.std is not None:
        numbers |= {"mean": by_input(deployed.mean), "gain": by_input(1 / deployed.std)}
    if deployed.low is not None and deployed.high is not None:
        numbers |= {"low": by_input(deployed.low), "high": by_input(deployed.high)}
    if deployed.knees is not None:
        # A biased exponent, as in a float's bits.
        numbers["knee"] = (np.log2(by_input(deployed.knees)).round() + 127).astype(np.uint8)
    places = chain.inputs if deployed.kept is None else deployed.kept[chain.inputs]
    if deployed.bgr:
        places = torch.arange(math.prod(deployed.shape)).view(deployed.shape).flip(0).flatten()[places]
    compared: dict[str, Tensor] = {}
    if chain.thresholds is not None:
        places, indices = places.unique(return_inverse=True)
        compared = {"inputs": indices, "thresholds": _unscaled(chain.thresholds, numbers)}
        numbers = {}
    integers = IntegerChain.of(chain, places, numbers, compared) if precision.is_quantised else None
    if integers:
        # An appended −1 forces a signed type, so that C does not make their sums with other numbers unsigned.
        numbers = {
            name: narrowest(np.append(each.numpy(), -(name not in ("gain", "knee"))))[:-1]
            for name, each in integers.scaling.items()
        }
        weights = [(each.weight.numpy(), {"scale": each.scale, "bias": each.bias}) for each in integers.layers]
    else:
        weights = [(each.weight.numpy(), {"bias": each.bias.numpy()}) for each in chain.layers]
    varying = {name: values for name, values in numbers.items() if (values != values[0]).any()}
    arrays = [Array(f"input_{name}", values) for name, values in varying.items()] + _tables(integers)
    arrays += [Array(f"compared_{name}", narrowest(values.numpy())) for name, values in compared.items()]
    literals = {name: (number if each.dtype.kind == "f" else str)(each[0]) for name, each in numbers.items()}
    scaling = literals | {name: f"input_{name}[i]" for name in varying}
    selects = not places.equal(torch.arange(len(places)))
    if selects:
        arrays.append(Array("input_places", narrowest(places.numpy())))
    layers = [pack(place, matrix, by_output, layout) for place, (matrix, by_output) in enumerate(weights, 1)]
    layers = sharing_weights(layers)
    arrays += {array.name: array for layer in layers for array in layer.arrays.values()}.values()
    return ChainCode(chain, layers, arrays, scaling, selects, places.tolist(), integers)


def _unscaled(thresholds: Tensor, numbers: dict[str, np.ndarray]) -> Tensor:
    """Return the largest value of a packet's feature that is not above each threshold once it is scaled."""
    mean, gain = (torch.from_numpy(numbers[name]).double() for name in ("mean", "gain"))
    return (thresholds / gain + mean).floor().clamp(-1, 2**16 - 1).long()


def _tables(integers: IntegerChain | None) -> list[Array]:
    steps = [each for layer in (integers.layers if integers else ()) for each in layer.activations]
    distinct = {each.table.tobytes(): each.table for each in steps if each.table is not None}
    tables = [Array(f"curve_table{place}", table) for place, table in enumerate(distinct.values(), 1)]
    has_softmax = any(each.kind in ACROSS_UNITS for each in steps)
    return [*tables, Array("exp_table", EXP), Array("log_table", LOG)] if has_softmax else tables
