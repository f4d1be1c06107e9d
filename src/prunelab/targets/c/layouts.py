"""How a layer's weights lie in memory, so that a compiler can vectorise their loop without reordering a sum."""

from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from prunelab.targets.c.literals import Array, narrowest

Layout: TypeAlias = Literal["auto", "dense", "sparse"]

TILES = (32, 8)
# With more inputs than this, the rows left over from the wide tiles go faster one by one than in narrow tiles.
LONG_ROW = 128
SLICE = 4
# What a stored sparse weight costs, in dense ones. See "C" in docs/measurements.md.
SPARSE_COST = 6


@dataclass(frozen=True)
class Call:
    """A call of a C `kernel`, which computes `count` outputs from `first` on, with the weights from `offset` on."""

    kernel: str
    offset: int
    first: int
    count: int


@dataclass(frozen=True)
class Packed:
    """A layer as C stores it. `arrays` are by role, such as "weights" and "bias". A sparse layer has no `calls`."""

    inputs: int
    outputs: int
    arrays: dict[str, Array]
    calls: list[Call] = field(default_factory=list)

    @property
    def sparse(self) -> bool:
        return not self.calls


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight as whole numbers from −127 to 127, and a scale for each output."""
    scale = weight.abs().amax(1) / 127
    scale = scale.where(scale > 0, 1.0)
    return (weight / scale[:, None]).round().to(torch.int8), scale


def pack(number: int, matrix: np.ndarray, by_output: dict[str, np.ndarray], layout: Layout) -> Packed:
    values, calls = dict(by_output), list[Call]()
    sparse_is_faster = SPARSE_COST * (np.count_nonzero(matrix) + 2 * len(matrix)) < matrix.size
    if layout == "sparse" or (layout == "auto" and sparse_is_faster):
        values |= _sliced(matrix)
    elif matrix.dtype == np.int8:
        # A compiler may reorder a sum of whole numbers, so plain rows vectorise.
        values["weights"], calls = matrix.ravel(), [Call("rows", 0, 0, len(matrix))]
    else:
        values["weights"], calls = _tiled(matrix)
    arrays = {role: Array(f"layer{number}_{role}", each) for role, each in values.items()}
    return Packed(matrix.shape[1], len(matrix), arrays, calls)


def sharing_weights(layers: list[Packed]) -> list[Packed]:
    """Return the layers, with each later call of one reading the first call's weights."""
    first: dict[tuple[str, bytes], Array] = {}

    def shared(array: Array) -> Array:
        return first.setdefault((array.type, array.values.tobytes()), array)

    def with_shared(arrays: dict[str, Array]) -> dict[str, Array]:
        return {role: shared(each) if role in ("weights", "columns") else each for role, each in arrays.items()}

    return [replace(layer, arrays=with_shared(layer.arrays)) for layer in layers]


def _tiled(matrix: np.ndarray) -> tuple[np.ndarray, list[Call]]:
    """Lay a matrix out as tiles of outputs, each input by input, and then the remaining rows. Nothing is padded."""
    (outputs, inputs), first = matrix.shape, 0
    parts, calls = [], []
    for width in TILES[: 1 if inputs > LONG_ROW else None]:
        count = (outputs - first) // width * width
        if count:
            parts.append(matrix[first : first + count].reshape(-1, width, inputs).transpose(0, 2, 1).ravel())
            calls.append(Call(f"tiles{width}", first * inputs, first, count))
            first += count
    if first < outputs:
        parts.append(matrix[first:].ravel())
        calls.append(Call("rows", first * inputs, first, outputs - first))
    return np.concatenate(parts), calls


def _sliced(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """Lay a matrix out as sliced ELLPACK: rows sorted by their nonzeros, in zero-padded slices that advance together.

    A row that fills up the last slice is written to a spare place after the outputs.
    """
    counts = np.count_nonzero(matrix, axis=1)
    order = np.argsort(-counts, kind="stable")
    lengths = counts[order][::SLICE]
    columns, weights = [], []
    for start, length in zip(range(0, len(order), SLICE), lengths, strict=True):
        places, values = np.zeros((length, SLICE), np.int64), np.zeros((length, SLICE), matrix.dtype)
        for lane, row in enumerate(order[start : start + SLICE]):
            (used,) = matrix[row].nonzero()
            places[: len(used), lane], values[: len(used), lane] = used, matrix[row, used]
        columns.append(places.ravel())
        weights.append(values.ravel())
    return {
        "weights": np.concatenate(weights),
        "columns": narrowest(np.concatenate(columns)),
        "lengths": narrowest(lengths),
        "order": narrowest(np.append(order, [len(order)] * (-len(order) % SLICE))),
    }
