"""Torch-Pruning at its best, as the peer of `auto`."""

import copy
from dataclasses import dataclass

import torch
import torch_pruning as tp
from torch import nn

from benchmarks.plain_int8 import divergence
from prunelab.data import Feed
from prunelab.libraries.builtin import BasicBlock, CifarResNet
from prunelab.structure.cost import measure_cost
from prunelab.structure.modules.running import channels_last, find_head, infer
from prunelab.training.batchnorm import reestimate_batchnorm


@dataclass(frozen=True)
class Choice:
    """`normalizer` makes the groups' scores comparable. Without `norms`, BatchNorm's scales do not count."""

    importance: str
    is_global: bool
    normalizer: str = "mean"
    norms: bool = True

    def __str__(self) -> str:
        scope = f"global by {self.normalizer}" if self.is_global else "uniform"
        return f"{self.importance}{'' if self.norms else ' without BatchNorm'}, {scope}"

    def scorer(self) -> tp.importance.Importance:
        kind = {"magnitude": tp.importance.GroupMagnitudeImportance, "taylor": tp.importance.GroupTaylorImportance}
        types = {} if self.norms else {"target_types": [nn.Conv2d, nn.Linear]}
        return kind[self.importance](normalizer=self.normalizer, **types)


CHOICES = [
    *(Choice("magnitude", True, normalizer, norms) for normalizer in ("mean", "max") for norms in (True, False)),
    *(Choice("taylor", True, normalizer) for normalizer in ("mean", "max")),
    *(Choice(importance, False) for importance in ("magnitude", "taylor")),
]


def gradients(model: nn.Module, calibration: Feed) -> list[torch.Tensor]:
    trained = copy.deepcopy(model).eval()
    with channels_last(trained, calibration.example()):
        for inputs, labels in calibration.batches():
            nn.functional.cross_entropy(trained(inputs), labels, reduction="sum").backward()
    return [parameter.grad.contiguous() for parameter in trained.parameters()]


def cut(model: nn.Module, choice: Choice, ceiling: float, example: torch.Tensor, grads: list) -> nn.Module | None:
    """The least pruning ratio that meets the FLOPs, by bisection. Its steps are coarse, so it may go 2% over."""

    def at(ratio: float) -> nn.Module:
        pruned = copy.deepcopy(model).eval()
        for parameter, grad in zip(pruned.parameters(), grads, strict=True):
            parameter.grad = grad.clone()
        ignored = [find_head(pruned, example)]
        if isinstance(pruned, CifarResNet):
            # It cannot follow the zero-padded shortcuts.
            ignored += [pruned.conv1, *(block.conv2 for block in pruned.modules() if isinstance(block, BasicBlock))]
        tp.pruner.BasePruner(
            pruned,
            example[:1],
            choice.scorer(),
            global_pruning=choice.is_global,
            pruning_ratio=ratio,
            max_pruning_ratio=0.98,
            ignored_layers=ignored,
        ).step()
        pruned.zero_grad()
        return pruned

    low, high, best = 0.0, 1.0, None
    for _ in range(9):
        pruned = at(ratio := (low + high) / 2)
        if measure_cost(pruned, example).flops <= 1.02 * ceiling:
            high, best = ratio, pruned
        else:
            low = ratio
    return best


def best_cut(model: nn.Module, ceiling: float, calibration: Feed, validation: Feed) -> tuple[nn.Module, Choice]:
    """Of all the setups, with BatchNorm's statistics estimated again, the one that is nearest to the model."""
    example = calibration.example()

    def scores(module: nn.Module) -> torch.Tensor:
        with channels_last(module, example):
            return torch.cat([infer(module, inputs) for inputs, _ in validation.batches()])

    grads, expected, cuts = gradients(model, calibration), scores(model), {}
    for choice in CHOICES:
        pruned = cut(model, choice, ceiling, example, grads)
        if pruned is not None:
            reestimate_batchnorm(pruned, calibration)
            cuts[choice] = pruned
    best = min(cuts, key=lambda choice: divergence(expected, scores(cuts[choice])))
    return cuts[best], best
