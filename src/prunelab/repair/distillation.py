"""A loss for a repaired model: the original's outputs, and its feature maps where they can be matched."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.data.batch import Inputs
from prunelab.repair.origins import Origin
from prunelab.structure.graph.linear_ops import Owner
from prunelab.structure.modules.running import CONVOLUTIONS, channels_last, inside, record_calls
from prunelab.support import distributed
from prunelab.tasks import Task
from prunelab.training import Hook, Loss
from prunelab.training.losses import Forward, distillation


@dataclass
class Hint:
    """A module of the pruned model, and the original's whose feature map it should give.

    Once the original has run and then the pruned model, `error` and `power` are the mean squares of error and target.
    """

    student: nn.Module
    teacher: nn.Module
    kept: Tensor
    error: Tensor | None = None
    power: Tensor | None = None
    _target: Tensor | None = None

    def see_teacher(self, module: nn.Module, inputs: Any, output: Tensor) -> None:
        self._target = output.clone() if len(self.kept) == output.shape[1] else output[:, self.kept]

    def see_student(self, module: nn.Module, inputs: Any, output: Tensor) -> None:
        if self._target is not None:
            target, self._target = self._target.float(), None
            self.error = (output.float() - target).square().mean()
            self.power = target.square().mean()


@contextmanager
def hints_between(
    original: nn.Module, model: nn.Module, origins: Mapping[Owner, Origin], example: Inputs
) -> Iterator[list[Hint]]:
    hints = _hints(original, model, origins, example)
    with ExitStack() as hooks:
        for hint in hints:
            hooks.enter_context(hint.teacher.register_forward_hook(hint.see_teacher))
            hooks.enter_context(hint.student.register_forward_hook(hint.see_student))
        yield hints


def _hints(original: nn.Module, model: nn.Module, origins: Mapping[Owner, Origin], example: Inputs) -> list[Hint]:
    """Match the outputs of blocks, the smallest modules with several convolutions, and each size's last map."""
    teacher = {call.name: call for call in record_calls(original, example)}
    calls = record_calls(model, example)
    names = {module: name for name, module in original.named_modules()}
    matched: dict[str, Hint] = {}
    several, last = [], dict[tuple[int, ...], str]()
    # A split layer counts as one.
    splits: dict[nn.Module, nn.Module] = {each: each[0] for each, _ in origins if isinstance(each, nn.Sequential)}
    factors = {factor for split in splits for factor in split.children()}
    layers = [call for call in calls if call.module not in factors]
    convolutions = [call for call in layers if isinstance(splits.get(call.module, call.module), CONVOLUTIONS)]
    for call in calls:
        inner = [c for c in convolutions if c.name.startswith(f"{call.name}.")]
        origin = origins.get((inner[-1].module, "weight")) if inner else None
        if origin is None or call.output is None or call.output.ndim < 3:
            continue
        # Deleting a block renumbers the others, so the original's module is found through its last convolution.
        depth = inner[-1].name.count(".") - call.name.count(".")
        counterpart = teacher.get(names[origin.owner[0]].rsplit(".", depth)[0])
        _, channels, *size = call.output.shape
        if counterpart is None or counterpart.output is None or sum(other.module is call.module for other in calls) > 1:
            continue
        if counterpart.output.shape[1:] == (origin.width, *size) and channels == len(origin.outputs):
            matched[call.name] = Hint(call.module, counterpart.module, origin.outputs.to(example.device))
            several += [call.name] * (len(inner) > 1)
            if tuple(size) not in last or not inside(call.name, last[tuple(size)]):
                last[tuple(size)] = call.name
    blocks = [name for name in several if not any(other != name and inside(other, name) for other in several)]
    ends = [name for name in last.values() if not any(inside(block, name) for block in blocks)]
    return [matched[name] for name in blocks + ends]


# The weight of the feature maps' relative squared error, beside the divergence; but the task limits their ratio, or
# a head that needs little of the maps would be pulled away from its outputs.
HINT_WEIGHT = 1000.0


class Deterministic(Hook):
    """A hook that trains with BatchNorm's stored statistics and without dropout, as the repair fitted the weights."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def before_step(self, step: int) -> None:
        for module in self._model.modules() if self._model.training else ():
            # cuDNN has no backward pass for a recurrent layer in eval mode.
            module.training = isinstance(module, nn.RNNBase)


@contextmanager
def distillation_with_hints(
    teacher: nn.Module, student: nn.Module, origins: Mapping[Owner, Origin], example: Inputs, task: Task
) -> Iterator[Loss]:
    with hints_between(teacher, student, origins, example) as hints, channels_last(teacher, example):

        def loss(model: Forward, inputs: Inputs, labels: Tensor) -> Tensor:
            divergence = distillation(teacher, task)(model, inputs, labels)
            if not hints:
                return divergence
            errors = torch.stack([hint.error for hint in hints if hint.error is not None])
            powers = torch.stack([hint.power for hint in hints if hint.power is not None])
            # These set the weights of the terms, which must be the same on every rank.
            all_errors, overall = errors.detach().clone(), divergence.detach().clone()
            distributed.average([powers, all_errors, overall], len(labels))
            relative, all_relative = ((each / powers.clamp(min=1e-12)).mean() for each in (errors, all_errors))
            weight = (task.hint_ratio * overall / all_relative.clamp(min=1e-12)).clamp(max=HINT_WEIGHT)
            return divergence + weight * relative

        yield loss
