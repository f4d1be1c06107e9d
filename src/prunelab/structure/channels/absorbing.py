"""Closed-form repair: let the channels that stay stand in for those that go."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.structure.channels.dependencies import Consumer
from prunelab.structure.channels.groups import ChannelMap
from prunelab.structure.modules.running import WEIGHT_LAYERS, infer


@torch.no_grad()
def absorb_units(channel_map: ChannelMap, going: np.ndarray, staying: np.ndarray, batches: Sequence[Tensor]) -> None:
    """Fit the going channels as linear combinations of the staying ones, and move their weights onto those.

    This is done in each Linear layer and ungrouped convolution that reads them.
    """
    deps, model = channel_map.deps, channel_map.deps.graph.model
    (group,) = (group for group in channel_map.groups if going[0] in group.units)
    readers: dict[nn.Module, Consumer] = {}
    for reader in channel_map.readers(group):
        module = deps.module(reader.node)
        if isinstance(module, WEIGHT_LAYERS) and getattr(module, "groups", 1) == 1:
            readers[module] = reader
    moments: dict[nn.Module, Tensor] = {}

    def observe(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].movedim(readers[layer].axis, -1).flatten(0, -2).float()
        moments[layer] = moments.get(layer, 0) + (rows.T @ rows).cpu().double()

    with ExitStack() as hooks:
        for layer in readers:
            hooks.enter_context(layer.register_forward_pre_hook(observe))
        for batch in batches:
            infer(model, batch)
    for layer, moment in moments.items():
        reader = readers[layer]
        units = channel_map.unit_of[deps.ids(reader.source, reader.axis)]
        gone, kept = (torch.from_numpy(np.isin(units, chosen)) for chosen in (going, staying))
        if moment.isfinite().all():
            weight = layer.get_parameter("weight").movedim(reader.weight_axis, -1)
            moved = weight[..., gone] @ ridge_fit(moment[kept][:, kept], moment[kept][:, gone]).T.to(weight)
            # A sparse layer's zeros stay.
            weight[..., kept] += moved * (weight[..., kept] != 0)


def ridge_fit(inputs: Tensor, targets: Tensor, ridge: float = 1e-4) -> Tensor:
    """Solve (XᵀX + λI)⁻¹ XᵀY from XᵀX and XᵀY, where λ is `ridge` times the mean of XᵀX's diagonal."""
    damping = ridge * float(inputs.diagonal().mean()) or 1.0
    solution: Tensor = torch.linalg.solve(inputs + damping * torch.eye(len(inputs), dtype=inputs.dtype), targets)
    return solution
