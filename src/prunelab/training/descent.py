"""One optimiser's steps within a phase of training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prunelab import distributed
from prunelab.data import Feed
from prunelab.training.batchnorm import running_statistics
from prunelab.training.hooks import Hook
from prunelab.training.journal import State
from prunelab.training.losses import Loss
from prunelab.training.settings import Recipe


@dataclass(frozen=True)
class Turn:
    """One optimiser with its own data. It moves the model's `weights`, a method's `aux`, or both.

    Aids, such as gates or auxiliary heads, have no weight decay, and learn at `aux_rate` times the recipe's rate.
    """

    feed: Feed
    recipe: Recipe
    weights: bool = True
    aux: Sequence[nn.Parameter] = ()
    aux_rate: float = 1.0
    hooks: Sequence[Hook] = ()


class Descent:
    """The running state of one `Turn`: its optimiser, its gradient scaler and its place in the data."""

    def __init__(
        self, model: nn.Module, weights: list[nn.Parameter], loss: Loss, turn: Turn, hooks: list[Hook], steps: int
    ) -> None:
        self._model, self._loss, self._recipe, self._hooks, self._steps = model, loss, turn.recipe, hooks, steps
        self._aids = list(turn.aux)
        groups = [
            {"params": weights if turn.weights else [], "factor": 1.0},
            {"params": self._aids, "factor": turn.aux_rate, "weight_decay": 0.0},
        ]
        self._optimizer = turn.recipe.make_optimizer([group for group in groups if group["params"]])
        self._moved = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        self._batches = turn.feed.shuffled(turn.recipe.batch_size, turn.recipe.augment)
        self._epoch_length, self._taken = turn.feed.steps_per_epoch(turn.recipe.batch_size), 0
        self._device = turn.feed.device.type
        old_gpu = self._device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
        self._half = torch.float16 if old_gpu else torch.bfloat16
        self._scaler = torch.GradScaler(self._device, enabled=turn.recipe.mixed_precision and old_gpu)

    def take(self, step: int) -> Tensor:
        """Take one optimiser step, and return its loss."""
        for group in self._optimizer.param_groups:
            group["lr"] = group["factor"] * self._recipe.rate(step, self._steps)
        for hook in self._hooks:
            hook.before_step(step)
        with torch.autocast(self._device, self._half, enabled=self._recipe.mixed_precision):
            inputs, labels = next(self._batches)
            value = self._loss(self._model, inputs, labels)
        for hook in self._hooks:
            value = value + hook.penalty()
        self._scaler.scale(value).backward(inputs=self._moved)
        if distributed.world_size() > 1:
            self._average_over_ranks(value, len(labels))
        self._scaler.unscale_(self._optimizer)
        if self._recipe.clip:
            nn.utils.clip_grad_norm_(self._moved, self._recipe.clip)
        for hook in self._hooks:
            hook.after_backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self._taken += 1
        for hook in self._hooks:
            hook.after_step(step)
            if self._taken % self._epoch_length == 0:
                hook.after_epoch(self._taken // self._epoch_length - 1)
        return value.detach()

    def _average_over_ranks(self, loss: Tensor, samples: int) -> None:
        """Make the loss and the gradients those of the whole batch, and BatchNorm's statistics the ranks' mean."""
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in self._moved]
        # A branch of the model may have run on some ranks only.
        reached = torch.tensor([float(each.grad is not None) for each in self._moved])
        distributed.average([loss, *gradients, *running_statistics(self._model)], samples)
        for parameter, gradient, ranks in zip(self._moved, gradients, distributed.all_reduce(reached), strict=True):
            parameter.grad = gradient if ranks else None
        distributed.broadcast_generators()

    def state(self, finished: bool) -> State:
        """Return the state for a checkpoint; once the phase is `finished`, only what the method may still look at."""
        state = {"aids": [aid.detach() for aid in self._aids], "hooks": [hook.state_dict() for hook in self._hooks]}
        return state if finished else state | {"taken": self._taken} | {k: v.state_dict() for k, v in self._parts()}

    def restore(self, state: State) -> None:
        for aid, values in zip(self._aids, state["aids"], strict=True):
            aid.detach().copy_(values)
        for hook, remembered in zip(self._hooks, state["hooks"], strict=True):
            hook.load_state_dict(remembered)
        if "taken" in state:
            self._taken = state["taken"]
            for name, part in self._parts():
                part.load_state_dict(state[name])

    def _parts(self) -> list[tuple[str, Any]]:
        return [("optimizer", self._optimizer), ("scaler", self._scaler), ("batches", self._batches)]
