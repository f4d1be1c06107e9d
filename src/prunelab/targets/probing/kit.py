"""Writing a kit: a model's layers at several widths, a few whole models, and the script that times them."""

import inspect
import math
import zipfile
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import nn

from prunelab.artifact.quantization import Precision
from prunelab.console import progress
from prunelab.data.batch import Batch
from prunelab.quantization.assignment import dummy_scales
from prunelab.quantization.calls import quantizable_ops
from prunelab.structure.channels.cost_model import CostModel
from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.channels.groups import ChannelGroup
from prunelab.structure.graph.capturing import capture
from prunelab.structure.modules.running import clone
from prunelab.targets.deployed import Deployed
from prunelab.targets.latency_table import layer_grids
from prunelab.targets.probing import script
from prunelab.targets.probing.description import NARROWER, WIDER, Description, Layers, Work
from prunelab.targets.target import PlanSpace, ProbeableTarget

SCRIPT = "time_on_device.py"
FILES = (SCRIPT, script.DESCRIPTION, script.MODELS)
# The shares of its width at which each side of a layer is timed.
WIDTHS = (1, 0.8, 0.6, 0.42, 0.25, 0.1)
# For each whole model, the range in which each channel group's share lies.
THINNED = ((0.6, 1.0), (0.3, 0.9), (0.3, 0.5), (0.1, 0.3))
# Weights that repeat after so many values compress well.
PERIOD = 251


def write_kit(
    deployed: Deployed, name: str, target: ProbeableTarget, precision: Precision, folder: Path
) -> Description:
    model, batch, is_int8 = _with_made_up_weights(deployed.model), target.timing.batch, precision == "int8"
    engine = ChannelEngine(deployed.model, example := deployed.scaled(deployed.example_inputs(2)))

    def at_precision(variant: nn.Module) -> Deployed:
        graph = capture(variant, example)
        scales = dummy_scales(graph, [op.name for op in quantizable_ops(graph)], target.name) if is_int8 else None
        return deployed.with_model(variant, scales)

    variants = [model] * is_int8 + [_thinned(model, engine, shares, seed) for seed, shares in enumerate(THINNED)]
    wholes = [deployed.with_model(model, None), *map(at_precision, variants)]
    work = tuple(map(Work.of, wholes))
    # Even an int8 model may keep a layer in floats, and the original has them all so.
    wanted = {kind: [shape for each in work for shape in each.layers[kind].shapes] for kind in (False, True)}
    wanted[False] += [NARROWER, WIDER]
    wanted[is_int8] += chain.from_iterable(chain.from_iterable(layer_grids(_plan_space(engine))[1]))
    layers = tuple(Layers(integer=kind, shapes=tuple(dict.fromkeys(each))) for kind, each in wanted.items() if each)
    with zipfile.ZipFile(folder / script.MODELS, "w", zipfile.ZIP_DEFLATED, compresslevel=4) as archive:
        for number, group in enumerate(layers):
            for place, content in enumerate(target.layer_models(group.shapes, group.integer)):
                archive.writestr(f"layers-{number}/{place}", content)
        for number, whole in enumerate(progress(wholes, "Exporting", len(wholes))):
            for ending, content in target.files(whole, batch).items():
                archive.writestr(f"model-{number}{ending}", content)
    sizes = tuple(tuple(each.shape) for each in Batch.of(deployed.example_inputs(batch)).tensors)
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
