"""A model's time on a device, from the timings that a kit's script made there.

A layer's speed is that of the nearest layers that were timed. The sum of the layers misses what happens between them,
so it is fitted, with the number of the other operations and of their values, to the whole models that were timed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from scipy.optimize import nnls

from prunelab.structure.cost.layer_shapes import LayerShape
from prunelab.targets.probing.description import NARROWER, WIDER, Timings, Work

# Inverse distance weighting: a timed layer counts by this power of its distance.
POWER = -4
# The distance is in logarithms of sizes. Another kind of layer, or another sum, activation or stride, counts so much.
OTHER_KIND, OTHER_EPILOGUE = 10.0, 0.3
SHORTEST_SECONDS = 2e-7
PADDED_SHARE = 0.9


class Predictor:
    def __init__(self, timings: Timings) -> None:
        layers = [(shape, group.integer) for group in timings.kit.layers for shape in group.shapes]
        timed = dict(zip(layers, chain.from_iterable(timings.layer_seconds), strict=True))
        is_padded = timed.get((NARROWER, False), 0) > PADDED_SHARE * timed.get((WIDER, False), math.inf)
        self.channel_multiple = 16 if is_padded else 8
        self._points = np.array([_coordinates(self._padded(shape), integer) for shape, integer in timed])
        per_flop = [max(each, SHORTEST_SECONDS) / self._padded(shape).flops for (shape, _), each in timed.items()]
        self._log_flop_seconds = np.log(per_flop)
        pairs = list(zip(timings.kit.models, timings.model_seconds, strict=True))
        self._factors = {
            kind: self._fitted([pair for pair in pairs if pair[0].is_int8 == kind] or pairs) for kind in (False, True)
        }

    def layer_seconds(self, shapes: Sequence[LayerShape], integer: bool) -> list[float]:
        found = []
        for shape in map(self._padded, shapes):
            weights = (np.linalg.norm(self._points - _coordinates(shape, integer), axis=1) + 1e-3) ** POWER
            found.append(shape.flops * math.exp(weights @ self._log_flop_seconds / weights.sum()))
        return found

    def seconds(self, work: Work) -> float:
        return float(self._terms(work) @ self._factors[work.is_int8])

    def _terms(self, work: Work) -> np.ndarray:
        layers = sum(sum(self.layer_seconds(each.shapes, each.integer)) for each in work.layers)
        return np.array([layers, work.values, work.operations])

    def _fitted(self, pairs: Sequence[tuple[Work, float]]) -> np.ndarray:
        """Fit the factors of the three terms by least relative error. With few models, fit only the layers'."""
        terms = np.array([self._terms(work) / seconds for work, seconds in pairs])
        terms[:, 1:] *= len(pairs) > 3
        sizes = terms.max(0) + 1e-30
        factors: np.ndarray = nnls(terms / sizes, np.ones(len(pairs)))[0] / sizes
        return factors

    def _padded(self, shape: LayerShape) -> LayerShape:
        def padded(width: int) -> int:
            return width if width < self.channel_multiple // 2 else width + -width % self.channel_multiple

        is_dense = shape.kernel and shape.groups == 1
        return replace(shape, inputs=padded(shape.inputs), outputs=padded(shape.outputs)) if is_dense else shape


def _coordinates(shape: LayerShape, integer: bool) -> np.ndarray:
    sizes = shape.inputs, shape.outputs, shape.repeats * math.prod(shape.output_size), math.prod(shape.kernel)
    kinds = integer, bool(shape.kernel), shape.groups > 1, shape.transposed
    epilogue = shape.adds, shape.activation not in ("", "relu"), math.prod(shape.stride) > 1
    return np.concatenate([np.log(sizes), OTHER_KIND * np.array(kinds), OTHER_EPILOGUE * np.array(epilogue)])
