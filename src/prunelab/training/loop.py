"""The training loop, which also keeps the count of gradient steps."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunelab.console import progress
from prunelab.data import Feed
from prunelab.structure.running import channels_last, modes_kept
from prunelab.training.hooks import Hook, KeepZeros
from prunelab.training.losses import Loss, label_loss
from prunelab.training.settings import Recipe

# Reading the loss makes a GPU wait, so it is looked at only this often.
STEPS_BETWEEN_CHECKS = 20


@dataclass(frozen=True)
class Turn:
    """One optimiser with its own data. It moves the model's `weights`, a method's `aids`, or both.

    Aids, such as gates or auxiliary heads, have no weight decay, and learn at `aid_rate` times the recipe's rate.
    """

    feed: Feed
    recipe: Recipe
    weights: bool = True
    aids: Sequence[nn.Parameter] = ()
    aid_rate: float = 1.0
    hooks: Sequence[Hook] = ()


@dataclass
class Trainer:
    """Spends `allowed` steps over any number of phases, and refuses to spend more.

    A phase whose loss stops being finite is undone, sets `diverged`, and ends all training.
    """

    feed: Feed
    recipe: Recipe
    allowed: int
    spent: int = 0
    diverged: bool = False

    @property
    def remaining(self) -> int:
        return self.allowed - self.spent

    def expect(self, phases: int) -> None:
        """Where steps were given for each phase and not in total, allow this many more phases."""
        if self.recipe.period:
            self.allowed = self.spent + phases * self.recipe.period

    def before_last_phase(self, share: float, phases: int = 1) -> int:
        """The steps for the `phases` that a last one follows: `share` of what is left, or each phase's own."""
        self.expect(phases + 1)
        return phases * self.recipe.period if self.recipe.period else math.ceil(share * self.remaining)

    def fit(
        self,
        model: nn.Module,
        steps: int,
        loss: Loss = label_loss,
        *,
        hooks: Sequence[Hook] = (),
        keep_zeros: bool = True,
        label: str = "Training",
    ) -> None:
        """One phase, with its own optimiser and schedule."""
        self.take_turns(
            model, steps, loss, [Turn(self.feed, self.recipe, hooks=hooks)], keep_zeros=keep_zeros, label=label
        )

    def take_turns(
        self, model: nn.Module, steps: int, loss: Loss, turns: Sequence[Turn], *, keep_zeros: bool = True, label: str
    ) -> None:
        """One phase in which the turns alternate, a step each. If none moves the weights, the model is in eval mode."""
        if steps > self.remaining:
            raise RuntimeError(f"A phase asks for {steps} steps, and {self.remaining} are left.")
        if steps == 0 or self.diverged:
            return
        before = {key: value.clone() for key, value in model.state_dict().items()}
        with modes_kept(model), channels_last(model, self.feed.example()), _trainable(model) as weights:
            model.train(any(turn.weights for turn in turns))
            zeros = [KeepZeros(model)] if keep_zeros else []
            descents = [_Descent(model, weights, loss, turn, [*turn.hooks, *zeros], steps) for turn in turns]
            total = torch.zeros((), device=self.feed.device)
            for step in progress(range(steps), label, steps):
                total += descents[step % len(descents)].take(step)
                self.spent += 1
                if step % STEPS_BETWEEN_CHECKS == 0 and not total.isfinite():
                    break
        if not total.isfinite() or not all(weight.isfinite().all() for weight in weights):
            self.diverged = True
            model.load_state_dict(before)


class _Descent:
    def __init__(
        self, model: nn.Module, weights: list[nn.Parameter], loss: Loss, turn: Turn, hooks: list[Hook], steps: int
    ) -> None:
        self._model, self._loss, self._recipe, self._hooks, self._steps = model, loss, turn.recipe, hooks, steps
        groups = [
            {"params": weights if turn.weights else [], "factor": 1.0},
            {"params": list(turn.aids), "factor": turn.aid_rate, "weight_decay": 0.0},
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
        for group in self._optimizer.param_groups:
            group["lr"] = group["factor"] * self._recipe.rate(step, self._steps)
        for hook in self._hooks:
            hook.before_step(step)
        with torch.autocast(self._device, self._half, enabled=self._recipe.mixed_precision):
            value = self._loss(self._model, *next(self._batches))
        for hook in self._hooks:
            value = value + hook.penalty()
        self._scaler.scale(value).backward(inputs=self._moved)
        self._scaler.unscale_(self._optimizer)
        if self._recipe.clip:
            nn.utils.clip_grad_norm_(self._moved, self._recipe.clip, foreach=True)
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


@contextmanager
def _trainable(model: nn.Module) -> Iterator[list[nn.Parameter]]:
    """Frozen parameters stay frozen, unless all are: that marks a model set up for inference."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    thawed = [] if parameters else [p for p in model.parameters() if p.is_floating_point()]
    for parameter in thawed:
        parameter.requires_grad_()
    try:
        with torch.enable_grad():
            yield parameters or thawed
    finally:
        for parameter in thawed:
            parameter.requires_grad_(False)
