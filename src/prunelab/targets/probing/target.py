"""A runtime on another machine, as a target. Its times are predicted from the timings file that a kit wrote there."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import ClassVar

import numpy as np
from scipy.optimize import nnls
from torch import nn

from prunelab.artifact import Manifest
from prunelab.artifact.quantization import NumberFormat
from prunelab.structure.cost import LayerShape
from prunelab.support.errors import PrunelabError, validated
from prunelab.support.files import read_versioned
from prunelab.targets.deployed import Deployed
from prunelab.targets.latency import Latency
from prunelab.targets.probing.kit import FORMAT_VERSION, NARROWER, WIDER, Timings, Work
from prunelab.targets.target import ProbeableTarget, Target, TimedTarget
from prunelab.targets.timing import LatencyOptions, Predicted, Timed

# A model's time on a device, from the timings that a kit's script made there.
#
# A layer's speed is that of the nearest layers that were timed. The sum of the layers misses what happens between them,
# so it is fitted, with the number of the other operations and of their values, to the whole models that were timed.

# Inverse distance weighting: a timed layer counts by this power of its distance.
POWER = -4
# The distance is in logarithms of sizes. Another kind of layer, or another sum, activation or stride, counts so much.
OTHER_KIND, OTHER_EPILOGUE = 10.0, 0.3
SHORTEST_SECONDS = 2e-7
PADDED_SHARE = 0.9

REMEDY = "Give the timings.json that a kit's script wrote on the device."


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
        self._factors = {}
        for precision in NumberFormat:
            alike = [(work, seconds) for work, seconds in pairs if work.precision is precision]
            self._factors[precision] = self._fitted(alike or pairs)

    def layer_seconds(self, shapes: Sequence[LayerShape], integer: bool) -> list[float]:
        found = []
        for shape in map(self._padded, shapes):
            weights = (np.linalg.norm(self._points - _coordinates(shape, integer), axis=1) + 1e-3) ** POWER
            found.append(shape.flops * math.exp(weights @ self._log_flop_seconds / weights.sum()))
        return found

    def seconds(self, work: Work) -> float:
        return float(self._terms(work) @ self._factors[work.precision])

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


class Device(TimedTarget):
    """Another machine, with a subclass for each timings file. The `local` runtime exports and scores the models."""

    integer_kernels = True
    resources = {"latency": Latency}  # noqa: RUF012
    local: ClassVar[type[ProbeableTarget]]
    timings: ClassVar[Timings]
    file: ClassVar[Path]

    def __init__(self, timing: LatencyOptions) -> None:
        super().__init__(timing.model_copy(update={"batch": self.timings.kit.batch, "threads": self.timings.threads}))
        self._local, self._predictor = self.local(timing), Predictor(self.timings)
        self.channel_multiple = self._predictor.channel_multiple

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(self.timings.model_dump_json().encode()).hexdigest()

    def provenance(self) -> dict[str, str]:
        return super().provenance() | {"device": self.timings.device, "timings": self.version[:24]}

    def require_suited(self, manifest: Manifest, deployed: Callable[[], Deployed], precision: NumberFormat) -> None:
        kit, scales = self.timings.kit, manifest.quantization
        given = deployed()
        timed = [shape for each in kit.models[0].layers for shape in each.shapes]
        own = [shape for each in Work.of(given).layers for shape in each.shapes]
        is_same = sorted(each.weight_shape for each in own) == sorted(each.weight_shape for each in timed)
        is_cut_from_it = manifest.edits and kit.model in (manifest.base.name, type(given.model).__name__)
        is_cut_from_it = is_cut_from_it and all(any(_can_become(whole, each) for whole in timed) for each in own)
        if not (is_same or is_cut_from_it) or sum(each.flops for each in own) > sum(each.flops for each in timed):
            raise PrunelabError(
                f"{self.file} is for another model: {kit.model}, with {len(timed)} layers and inputs of "
                f"{kit.input_shapes[0][1:]}. Run a probe of this one, or of the one that it was pruned from."
            )
        if scales and scales.target != kit.target:
            raise PrunelabError(
                f"{self.file} is for another runtime: {kit.target}, and this model was quantised for {scales.target}. "
                f"Probe with `--target {scales.target}`."
            )
        if precision != kit.precision:
            raise PrunelabError(
                f"{self.file} is for another precision: {kit.precision}, and this is {precision}. "
                f"Probe with `--precision {precision}`."
            )

    def check(self, deployed: Deployed, precision: NumberFormat) -> None:
        self._local.check(deployed, precision)

    def shipped(self, deployed: Deployed) -> nn.Module:
        return self._local.shipped(deployed)

    def timed(self, deployed: Deployed) -> Timed:
        return Predicted(self._predictor.seconds(Work.of(deployed)))

    def time_layers(self, shapes: Sequence[LayerShape], integer: bool) -> list[float]:
        return self._predictor.layer_seconds(shapes, integer)

    def time_conversion(self) -> float:
        return self.timings.conversion_seconds


def device_of(file: Path, runtimes: dict[str, type[Target]]) -> type[Device]:
    content = read_versioned(file.resolve(), FORMAT_VERSION, "timings file", REMEDY)
    if "kit" not in content:
        raise PrunelabError(f"{file} has no timings. {REMEDY}")
    timings = validated(Timings, content, f"entry in {file}:")
    local = runtimes.get(timings.kit.target, Target)
    if not issubclass(local, ProbeableTarget):
        raise PrunelabError(f"{file} is for another runtime, {timings.kit.target}, for which there is no probe.")
    own = {"name": local.name, "format": local.format, "runtime": f"{local.runtime}, as predicted for {timings.device}"}
    own |= {"precisions": (timings.kit.precision,), "local": local, "timings": timings, "file": file}  # type: ignore[dict-item]
    own |= {key: getattr(local, key) for key in ("dynamic_scales", "integer_tables")}
    return type(Device.__name__, (Device,), own)


def _can_become(whole: LayerShape, part: LayerShape) -> bool:
    """Tell whether cutting or splitting the first layer can give the second."""
    is_mix = len(part.kernel) == len(whole.kernel) and set(part.kernel) <= {1} and part.inputs <= whole.outputs
    is_narrower = (part.kernel, part.stride) == (whole.kernel, whole.stride) and part.inputs <= whole.inputs
    return part.outputs <= whole.outputs and (is_mix or is_narrower)
