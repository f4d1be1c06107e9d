"""A runtime on another machine, as a target. Its times are predicted from the timings file that a kit wrote there."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from torch import nn

from prunelab.artifact import Manifest
from prunelab.artifact.quantization import Precision
from prunelab.errors import PrunelabError, validated
from prunelab.files import read_versioned
from prunelab.structure.cost.layer_shapes import LayerShape
from prunelab.targets.deployed import Deployed
from prunelab.targets.latency import Latency
from prunelab.targets.probing.description import FORMAT_VERSION, Timings, Work
from prunelab.targets.probing.predicting import Predictor
from prunelab.targets.target import ProbeableTarget, Target, TimedTarget
from prunelab.targets.timing import LatencyOptions, Predicted, Timed

REMEDY = "Give the timings.json that a kit's script wrote on the device."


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

    def require_suited(self, manifest: Manifest, deployed: Callable[[], Deployed], precision: Precision) -> None:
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

    def check(self, deployed: Deployed, int8: bool) -> None:
        self._local.check(deployed, int8)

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
    if not issubclass(local := runtimes.get(timings.kit.target, Target), ProbeableTarget):
        raise PrunelabError(f"{file} is for another runtime, {timings.kit.target}, for which there is no probe.")
    own = {"name": local.name, "format": local.format, "runtime": f"{local.runtime}, as predicted for {timings.device}"}
    own |= {"precisions": (timings.kit.precision,), "local": local, "timings": timings, "file": file}  # type: ignore[dict-item]
    return type(Device.__name__, (Device,), own)


def _can_become(whole: LayerShape, part: LayerShape) -> bool:
    """Tell whether cutting or splitting the first layer can give the second."""
    is_mix = len(part.kernel) == len(whole.kernel) and set(part.kernel) <= {1} and part.inputs <= whole.outputs
    is_narrower = (part.kernel, part.stride) == (whole.kernel, whole.stride) and part.inputs <= whole.inputs
    return part.outputs <= whole.outputs and (is_mix or is_narrower)
