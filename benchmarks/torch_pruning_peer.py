"""Torch-Pruning at its best, as the peer of `auto`."""

import copy
from dataclasses import dataclass, replace

import torch
import torch_pruning as tp
from torch import nn

from prunelab.data import Feed
from prunelab.libraries.builtin import BasicBlock, CifarResNet
from prunelab.structure.cost import measure_cost
from prunelab.structure.modules.running import channels_last, find_head
from prunelab.training import Trainer, TrainingSettings, distillation, label_loss
from prunelab.training.batchnorm import reestimate_batchnorm


@dataclass(frozen=True)
class Choice:
    """`normalizer` makes the groups' scores comparable. Without `norms`, BatchNorm's scales do not count."""

    importance: str
    is_global: bool
    normalizer: str = "mean"
    norms: bool = True
    round_to: int | None = None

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


def cut(model: nn.Module, choice: Choice, kind: str, ceiling: int, example: torch.Tensor, grads: list) -> nn.Module:
    """The least pruning ratio that meets the ceiling, by bisection. Its steps are coarse, so it may go 2% over."""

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
            round_to=choice.round_to,
        ).step()
        pruned.zero_grad()
        return pruned

    if choice.round_to:
        # A group that would round to nothing stays whole, so the cost does not always fall with the ratio.
        tried = (at(step / 40) for step in range(1, 40))
        return next((each for each in tried if getattr(measure_cost(each, example), kind) <= 1.02 * ceiling), None)
    low, high, best = 0.0, 1.0, None
    for _ in range(9):
        pruned = at(ratio := (low + high) / 2)
        if getattr(measure_cost(pruned, example), kind) <= 1.02 * ceiling:
            high, best = ratio, pruned
        else:
            low = ratio
    return best


def with_new_statistics(model: nn.Module, calibration: Feed) -> nn.Module:
    model = copy.deepcopy(model)
    reestimate_batchnorm(model, calibration)
    return model


def tuned(
    model: nn.Module, original: nn.Module, feed: Feed, settings: TrainingSettings, lr: float, loss: str, steps: int
) -> nn.Module:
    model = copy.deepcopy(model)
    with channels_last(original, feed.example()):
        Trainer(feed, replace(settings, lr=lr), steps).fit(
            model, steps, label_loss if loss == "labels" else distillation(original)
        )
    return model
