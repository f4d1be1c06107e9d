"""A Linear layer or convolution as two thinner ones."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

# A subclass may compute something else with its weight.
SPLITTABLE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def can_split(layer: Any, rank: int = 1) -> bool:
    return type(layer) in SPLITTABLE and getattr(layer, "groups", 1) == 1 and rank <= min(layer.weight.flatten(1).shape)


def factors_of(layer: Any, rank: int) -> nn.Sequential:
    """Return two new layers for this one, which stays as it is. The first has its window, and the second its bias."""
    weight, is_linear = layer.weight.detach(), isinstance(layer, nn.Linear)
    first = copy.deepcopy(layer, {id(layer.weight): None, id(layer.bias): None})
    setattr(first, "out_features" if is_linear else "out_channels", rank)
    with torch.random.fork_rng([]):
        second = type(layer)(rank, len(weight), *[1] * (not is_linear), bias=False, device="meta")
    mix, window = _factorised(weight.flatten(1).float(), rank)
    first.weight = nn.Parameter(window.reshape(rank, *weight.shape[1:]).to(weight), layer.weight.requires_grad)
    second.weight = nn.Parameter(mix.reshape(second.weight.shape).to(weight), layer.weight.requires_grad)
    second.bias = layer.bias
    return nn.Sequential(first, second).train(layer.training)


def _factorised(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return factors (outputs, rank) and (rank, columns) with entries of one size, so that they learn at one rate."""
    if matrix.is_meta:
        return matrix[:, :rank], matrix[:rank]
    lengths = matrix.norm(dim=1, keepdim=True).clamp(min=1e-20).cpu().double()
    even = matrix.cpu().double() / lengths
    basis = torch.linalg.eigh(even @ even.T)[1][:, -rank:]
    mix, window = lengths * basis, basis.T @ even
    balance = (window.square().mean() / mix.square().mean()).clamp(min=1e-40) ** 0.25
    return (mix * balance).contiguous(), window / balance


def is_pair(module: nn.Module) -> bool:
    """Tell whether the module has the form that `factors_of` gives. A factor may have been split again."""
    return (
        type(module) is nn.Sequential and len(module) == 2 and all(can_split(each) or is_pair(each) for each in module)
    )
