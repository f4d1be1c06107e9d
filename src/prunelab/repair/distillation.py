"""A loss for a repaired model: the original's outputs, and its feature maps or residual streams where they match."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.data.batch import Batch, Inputs
from prunelab.repair.origins import Origin
from prunelab.structure.edits.layers import MergingBlocks
from prunelab.structure.graph.linear_ops import Owner
from prunelab.structure.modules.running import CONVOLUTIONS, Call, channels_last, inside, record_calls
from prunelab.support import distributed
from prunelab.tasks import Task
from prunelab.training import Hook, Loss
from prunelab.training.losses import Forward, distillation

# So many inputs of a batch show a feature map's power well enough.
POWER_SAMPLES = 8


@dataclass
class Hint(ABC):
    """A module of the pruned model, and the original's whose `kept` channels it should give.

    Once the original has run on `batch` and then the pruned model, `error` over `power` is their relative error.
    Without a `batch`, as in validation, it does nothing.
    """

    student: nn.Module
    teacher: nn.Module
    kept: Tensor
    batch: Batch | None = None
    error: Tensor | None = None
    power: Tensor | None = None
    _target: Tensor | None = None

    def see_teacher(self, module: nn.Module, args: Any, output: Tensor) -> None:
        if self.batch is None:
            return
        # Both make a copy, which an activation in place cannot change.
        vectors = self._channels_last(output)
        self._target = vectors.clone() if len(self.kept) == vectors.shape[-1] else vectors[..., self.kept]

    def see_student(self, module: nn.Module, args: Any, kwargs: Mapping[str, Any], output: Tensor) -> None:
        if self._target is not None:
            self.error, self.power = self._compared(self._channels_last(output), self._target, kwargs)
            self.batch = self._target = None

    @abstractmethod
    def _channels_last(self, output: Tensor) -> Tensor: ...

    @abstractmethod
    def _compared(self, vectors: Tensor, target: Tensor, kwargs: Mapping[str, Any]) -> tuple[Tensor, Tensor]: ...


class MapHint(Hint):
    """A convolutional network's feature map. Its error and power are mean squares."""

    def _channels_last(self, output: Tensor) -> Tensor:
        return output.movedim(1, -1)

    def _compared(self, vectors: Tensor, target: Tensor, kwargs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        return _MeanSquare.apply(vectors - target), target[:POWER_SAMPLES].float().square().mean()


class _MeanSquare(torch.autograd.Function):
    """The mean square, in a third of the passes over memory that autograd would make."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return values.square().mean(dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        values: Tensor = ctx.saved_tensors[0]
        return values * (2 * gradient / values.numel())


@dataclass
class StreamHint(Hint):
    """A transformer block's output. Each token's error is relative to its own size, since a few tokens are huge.

    Where the pruned model has merged tokens, only the first `prefix` and the mean of all still have a counterpart.
    """

    prefix: int = 0

    def _channels_last(self, output: Tensor) -> Tensor:
        return output

    def _compared(self, vectors: Tensor, target: Tensor, kwargs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        vectors, target = vectors.float(), target.float()
        real = self.batch.mask_for(vectors.shape[:-1]) if self.batch else None
        if vectors.shape != target.shape:
            # (inputs, tokens, 1). The mask is the logarithm of each token's number of patches.
            shares = kwargs["attn_mask"][:, 0].float().softmax(-1).mT
            vectors = torch.cat([vectors[:, : self.prefix], (shares * vectors).sum(1, keepdim=True)], 1)
            target = torch.cat([target[:, : self.prefix], target.mean(1, keepdim=True)], 1)
            real = None
        errors = (vectors - target).square().sum(-1) / target.square().sum(-1).clamp(min=1e-12)
        error = errors.mean() if real is None else errors.where(real, 0).sum() / real.sum().clamp(min=1)
        return error, torch.ones_like(error)


@contextmanager
def hints_between(
    original: nn.Module, model: nn.Module, origins: Mapping[Owner, Origin], example: Inputs
) -> Iterator[list[Hint]]:
    matching = _Matching(original, model, origins, example)
    hints: list[Hint] = [*matching.maps(), *matching.streams()]
    with ExitStack() as hooks:
        for hint in hints:
            hooks.enter_context(hint.teacher.register_forward_hook(hint.see_teacher))
            hooks.enter_context(hint.student.register_forward_hook(hint.see_student, with_kwargs=True))
        yield hints


@dataclass(frozen=True)
class _Pair:
    """A module of the pruned model with so many `layers` inside, and its counterpart, with their outputs' shapes."""

    name: str
    student: nn.Module
    teacher: nn.Module
    shape: torch.Size
    teacher_shape: torch.Size
    # That of its last layer.
    origin: Origin
    layers: int


class _Matching:
    """Finds the modules of a pruned model whose outputs are still those of one of the original's."""

    def __init__(self, original: nn.Module, model: nn.Module, origins: Mapping[Owner, Origin], example: Inputs) -> None:
        self._model, self._origins, self._device = model, origins, example.device
        self._calls = record_calls(model, example)
        self._teacher_calls = {call.name: call for call in record_calls(original, example)}
        self._teacher_names = {module: name for name, module in original.named_modules()}

    def maps(self) -> list[MapHint]:
        """Match the outputs of blocks, the smallest modules with several convolutions, and each size's last map."""
        matched, last = [], dict[torch.Size, _Pair]()
        for pair in self._pairs(CONVOLUTIONS):
            channels, size = pair.shape[1], pair.shape[2:]
            if pair.teacher_shape[1:] == (pair.origin.width, *size) and channels == len(pair.origin.outputs):
                matched.append(pair)
                if size not in last or not inside(pair.name, last[size].name):
                    last[size] = pair
        blocks = _innermost([pair for pair in matched if pair.layers > 1])
        ends = [pair for pair in last.values() if not any(inside(block.name, pair.name) for block in blocks)]
        return [MapHint(pair.student, pair.teacher, self._kept(pair)) for pair in blocks + ends]

    def streams(self) -> list[StreamHint]:
        """Match the outputs of a transformer's blocks: the members of a list that have several Linear layers."""
        lists = [each for each in self._model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
        holders = {member: each for each in lists for member in each.children()}
        matched = []
        for pair in self._pairs(nn.Linear):
            is_block = pair.layers > 1 and pair.student in holders and not isinstance(pair.student, nn.Sequential)
            if not is_block or any(isinstance(each, CONVOLUTIONS) for each in pair.student.modules()):
                continue
            has_channels = (pair.shape[-1], pair.teacher_shape[-1]) == (len(pair.origin.outputs), pair.origin.width)
            has_tokens = pair.shape[:-1] == pair.teacher_shape[:-1] or isinstance(holders[pair.student], MergingBlocks)
            if has_channels and has_tokens and pair.shape[-2] <= pair.teacher_shape[-2]:
                matched.append(pair)
        return [
            StreamHint(pair.student, pair.teacher, self._kept(pair), prefix=getattr(holders[pair.student], "prefix", 0))
            for pair in _innermost(matched)
        ]

    def _pairs(self, kind: type[nn.Module]) -> Iterator[_Pair]:
        """Yield the modules that run once, hold layers of this kind, and give a vector at each of several positions."""
        layers = self._layers(kind)
        for call in self._calls:
            inner = [layer for layer in layers if layer.name.startswith(f"{call.name}.")]
            origin = self._origins.get((inner[-1].module, "weight")) if inner else None
            if origin is None or call.output is None or call.output.ndim < 3:
                continue
            # Deleting a block renumbers the others, so the original's module is found through its last layer.
            depth = inner[-1].name.count(".") - call.name.count(".")
            twin = self._teacher_calls.get(self._teacher_names[origin.owner[0]].rsplit(".", depth)[0])
            if twin and twin.output is not None and sum(other.module is call.module for other in self._calls) == 1:
                yield _Pair(
                    call.name, call.module, twin.module, call.output.shape, twin.output.shape, origin, len(inner)
                )

    def _layers(self, kind: type[nn.Module]) -> list[Call]:
        """Return the calls of this kind of layer. A split layer counts as one."""
        splits: dict[nn.Module, nn.Module] = {each: each[0] for each, _ in self._origins if type(each) is nn.Sequential}
        factors = {factor for split in splits for factor in split.children()}
        whole = [call for call in self._calls if call.module not in factors]
        return [call for call in whole if isinstance(splits.get(call.module, call.module), kind)]

    def _kept(self, pair: _Pair) -> Tensor:
        return pair.origin.outputs.to(self._device)


def _innermost(pairs: list[_Pair]) -> list[_Pair]:
    return [pair for pair in pairs if not any(other is not pair and inside(other.name, pair.name) for other in pairs)]


# The weight of the feature maps' relative squared error, beside the divergence; but the task limits their ratio, or
# a head that needs little of the maps would be pulled away from its outputs.
HINT_WEIGHT = 3000.0
# Residual streams alone count at most so many times as much as the outputs. Any more, and they do harm.
STREAM_RATIO = 3.0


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
    teacher: nn.Module,
    student: nn.Module,
    origins: Mapping[Owner, Origin],
    example: Inputs,
    task: Task,
    strength: float = 1.0,
) -> Iterator[Loss]:
    with hints_between(teacher, student, origins, example) as hints, channels_last(teacher, example):
        has_maps = any(isinstance(hint, MapHint) for hint in hints)
        ratio = task.hint_ratio if has_maps else min(task.hint_ratio, STREAM_RATIO)

        def loss(model: Forward, inputs: Inputs, labels: Tensor) -> Tensor:
            batch = Batch.of(inputs)
            for hint in hints:
                hint.batch = batch
            divergence = distillation(teacher, task)(model, inputs, labels)
            if not hints:
                return divergence
            errors = torch.stack([hint.error for hint in hints if hint.error is not None])
            powers = torch.stack([hint.power for hint in hints if hint.power is not None])
            # These set the weights of the terms, which must be the same on every rank.
            all_errors, overall = errors.detach().clone(), divergence.detach().clone()
            distributed.average([powers, all_errors, overall], len(labels))
            relative, all_relative = ((each / powers.clamp(min=1e-12)).mean() for each in (errors, all_errors))
            weight = (ratio * overall / all_relative.clamp(min=1e-12)).clamp(max=HINT_WEIGHT)
            return divergence + strength * weight * relative

        yield loss
