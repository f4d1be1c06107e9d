"""Writing a kit: a model's layers at several widths, a few whole models, and the script that times them."""

import inspect
import math
import zipfile
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator
from torch import nn

from prunelab.artifact.quantization import NumberFormat
from prunelab.quantization.calls import quantizable_ops
from prunelab.quantization.integer_graph import NO_EFFECT, dummy_scales
from prunelab.structure.channels.cost_model import CostModel
from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.channels.groups import ChannelGroup
from prunelab.structure.cost import LayerShape
from prunelab.structure.graph.capturing import capture, operation, shape_of
from prunelab.structure.graph.linear_ops import find_linear_ops, rectifier_after
from prunelab.structure.graph.plain_chain import RESHAPES
from prunelab.structure.modules.running import clone
from prunelab.support.console import progress
from prunelab.targets.deployed import Deployed
from prunelab.targets.latency import layer_grids
from prunelab.targets.probing import script
from prunelab.targets.target import PlanSpace, ProbeableTarget

FORMAT_VERSION = 1
# Where the wider takes hardly longer, the device pads channels to a multiple of 16.
NARROWER, WIDER = (
    LayerShape(width, width, (28, 28), 1, (3, 3), (1, 1), (1, 1), (2, 2), activation="relu") for width in (40, 48)
)
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]

SCRIPT = "time_on_device.py"
FILES = (SCRIPT, script.DESCRIPTION, script.MODELS)
# The shares of its width at which each side of a layer is timed.
WIDTHS = (1, 0.8, 0.6, 0.42, 0.25, 0.1)
# For each whole model, the range in which each channel group's share lies.
THINNED = ((0.6, 1.0), (0.3, 0.9), (0.3, 0.5), (0.1, 0.3))
# Weights that repeat after so many values compress well.
PERIOD = 251


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Layers(_Record):
    """Layers of one precision."""

    integer: bool
    shapes: tuple[LayerShape, ...]


class Work(_Record):
    """A model's work for one input: float and int8 `layers`, a count of `operations`, and the non-layers' `values`."""

    layers: tuple[Layers, Layers]
    operations: NonNegativeInt
    values: NonNegativeInt

    @classmethod
    def of(cls, deployed: Deployed) -> Self:
        graph = capture(deployed.model, deployed.scaled(deployed.example_inputs(2)))
        ops, integer = find_linear_ops(graph), deployed.quantization.integer_layers if deployed.quantization else ()
        fused = {node for op in ops for node in (op.node, op.norm, op.rectifier, rectifier_after(op.normalised))}
        others = [n for n in graph.nodes if n in graph.fed - fused and operation(n) not in NO_EFFECT | RESHAPES]
        floats, integers = (
            Layers(integer=kind, shapes=tuple(LayerShape.of(op) for op in ops if (op.name in integer) == kind))
            for kind in (False, True)
        )
        values = sum(abs(math.prod(shape_of(node))) for node in others) // 2
        return cls(layers=(floats, integers), operations=len(others) + len(ops), values=values)

    @property
    def precision(self) -> NumberFormat:
        return NumberFormat.INT8 if self.layers[1].shapes else NumberFormat.FLOAT32


class Description(_Record):
    """A kit's kit.json. `models` has the original, and then thinner versions of it at the kit's precision."""

    format_version: int = FORMAT_VERSION
    target: str
    model: str
    precision: NumberFormat
    batch: PositiveInt
    input_shapes: tuple[tuple[int, ...], ...]
    layers: tuple[Layers, ...]
    models: tuple[Work, ...] = Field(min_length=2)


class Timings(_Record):
    """The timings.json that a kit's script writes on the device."""

    format_version: int
    kit: Description
    device: str = Field(max_length=200)
    runtime_version: str = Field(max_length=200)
    threads: int = Field(ge=1, le=1024)
    layer_seconds: tuple[tuple[Seconds, ...], ...]
    model_seconds: tuple[Annotated[Seconds, Field(gt=0)], ...]
    conversion_seconds: Seconds

    @model_validator(mode="after")
    def _complete(self) -> Self:
        counts = [len(each.shapes) for each in self.kit.layers], len(self.kit.models)
        if counts != (list(map(len, self.layer_seconds)), len(self.model_seconds)) or not sum(counts[0]):
            raise ValueError("there must be a time for each layer and each model of the kit")
        return self


def write_kit(
    deployed: Deployed, name: str, target: ProbeableTarget, precision: NumberFormat, folder: Path
) -> Description:
    """Write the kit's files into a folder, and return its description."""
    model = _with_made_up_weights(deployed.model)
    batch = target.timing.batch
    example = deployed.scaled(deployed.example_inputs(2))
    engine = ChannelEngine(deployed.model, example)

    def at_precision(variant: nn.Module) -> Deployed:
        if not precision.is_quantised:
            return deployed.with_model(variant)
        graph = capture(variant, example)
        scales = dummy_scales(graph, [op.name for op in quantizable_ops(graph)], target.name)
        return deployed.with_model(variant, scales)

    variants = [_thinned(model, engine, shares, seed) for seed, shares in enumerate(THINNED)]
    if precision.is_quantised:
        variants.insert(0, model)
    wholes = [deployed.with_model(model, None), *map(at_precision, variants)]
    work = tuple(map(Work.of, wholes))
    # Even an int8 model may keep a layer in floats, and the original has them all so.
    wanted = {kind: [shape for each in work for shape in each.layers[kind].shapes] for kind in (False, True)}
    wanted[False] += [NARROWER, WIDER]
    wanted[precision.is_quantised] += chain.from_iterable(chain.from_iterable(layer_grids(_plan_space(engine))[1]))
    layers = tuple(Layers(integer=kind, shapes=tuple(dict.fromkeys(each))) for kind, each in wanted.items() if each)
    with zipfile.ZipFile(folder / script.MODELS, "w", zipfile.ZIP_DEFLATED, compresslevel=4) as archive:
        for number, group in enumerate(layers):
            for place, content in enumerate(target.layer_models(group.shapes, group.integer)):
                archive.writestr(f"layers-{number}/{place}", content)
        for number, whole in enumerate(progress(wholes, "Exporting", len(wholes))):
            for ending, content in target.files(whole, batch).items():
                archive.writestr(f"model-{number}{ending}", content)
    sizes = tuple(tuple(each.shape) for each in deployed.example_inputs(batch).tensors)
    description = Description(
        target=target.name, model=name, precision=precision, batch=batch, input_shapes=sizes, layers=layers, models=work
    )
    (folder / script.DESCRIPTION).write_text(description.model_dump_json(), encoding="utf-8")
    (folder / SCRIPT).write_text(_script(target), encoding="utf-8")
    return description


def _script(target: ProbeableTarget) -> str:
    """Join `script.py` and the runtime's device code into one module. A name that both define must be equal."""
    start = 'if __name__ == "__main__":\n    import sys\n\n    main(Path(__file__).parent, sys.modules[__name__])\n'
    return "\n\n".join([inspect.getsource(script), inspect.getsource(target.device_code), start])


def _kept_units(group: ChannelGroup, share: float) -> int:
    """Return about that share of a group's units, so that its channels are a multiple of a vector's length."""
    channels = len(group) * group.channels_per_unit
    multiple = 16 if channels >= 64 else 8 if channels >= 16 else 1
    step = multiple // math.gcd(multiple, group.channels_per_unit)
    return len(group) if share == 1 else min(len(group), step * max(1, round(share * len(group) / step)))


def _plan_space(engine: ChannelEngine) -> PlanSpace:
    costs = CostModel(engine.map)
    levels = np.array([[_kept_units(group, share) for group in engine.map.groups] for share in WIDTHS], int)
    # Each group also moves alone, or two of one width would be taken for one.
    units = np.vstack([levels, np.where(np.eye(levels.shape[1]), levels[-1], levels[0])])
    return PlanSpace(costs, lambda: replace(costs.whole(), units=units), (), len(WIDTHS))


def _thinned(model: nn.Module, engine: ChannelEngine, shares: tuple[float, float], seed: int) -> nn.Module:
    def cut() -> np.ndarray:
        kept, generator = engine.map.everything(), np.random.RandomState(seed)
        for group in engine.map.groups:
            kept[group.units[_kept_units(group, generator.uniform(*shares)) :]] = group in engine.frozen
        return kept

    return engine.checked(cut)[1].apply(clone(model))


def _with_made_up_weights(model: nn.Module) -> nn.Module:
    copy, generator = clone(model), torch.Generator().manual_seed(0)
    for weight in (each.detach() for each in copy.parameters() if each.ndim > 1):
        pattern = torch.randn(PERIOD, generator=generator) / weight[0].numel() ** 0.5
        weight.copy_(pattern.repeat(weight.numel() // PERIOD + 1)[: weight.numel()].view_as(weight))
    for module in copy.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.reset_parameters()
    return copy
