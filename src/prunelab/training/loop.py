"""The training loop, which also keeps the count of gradient steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from prunelab.console import progress
from prunelab.data import Feed
from prunelab.structure.running import channels_last, modes_kept
from prunelab.training.hooks import Hook, KeepZeros
from prunelab.training.losses import Loss, label_loss
from prunelab.training.settings import Recipe

# Reading the loss makes a GPU wait, so it is looked at only this often.
STEPS_BETWEEN_CHECKS = 20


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

    def fit(
        self,
        model: nn.Module,
        steps: int,
        loss: Loss = label_loss,
        *,
        hooks: Sequence[Hook] = (),
        keep_zeros: bool = True,
        recipe: Recipe | None = None,
        label: str = "Training",
    ) -> None:
        """One phase, with its own optimiser and schedule."""
        if steps > self.remaining:
            raise RuntimeError(f"A phase asks for {steps} steps, and {self.remaining} are left.")
        if steps == 0 or self.diverged:
            return
        recipe = recipe or self.recipe
        before = {key: value.clone() for key, value in model.state_dict().items()}
        with modes_kept(model), channels_last(model, self.feed.example()), _trainable(model) as parameters:
            model.train()
            all_hooks = [*hooks, KeepZeros(model)] if keep_zeros else list(hooks)
            finite = self._descend(model, parameters, steps, loss, all_hooks, recipe, label)
        if not finite or not all(parameter.isfinite().all() for parameter in parameters):
            self.diverged = True
            model.load_state_dict(before)

    def _descend(
        self,
        model: nn.Module,
        parameters: list[nn.Parameter],
        steps: int,
        loss: Loss,
        hooks: list[Hook],
        recipe: Recipe,
        label: str,
    ) -> bool:
        device = self.feed.device.type
        half = torch.float16 if device == "cuda" and not torch.cuda.is_bf16_supported(False) else torch.bfloat16
        scaler = torch.GradScaler(device, enabled=recipe.mixed_precision and half == torch.float16)
        optimizer = recipe.make_optimizer(parameters)
        batches = self.feed.shuffled(recipe.batch_size, recipe.augment)
        epoch_length = self.feed.steps_per_epoch(recipe.batch_size)
        total = torch.zeros((), device=self.feed.device)
        for step in progress(range(steps), label, steps):
            for group in optimizer.param_groups:
                group["lr"] = recipe.rate(step, steps)
            for hook in hooks:
                hook.before_step(step)
            with torch.autocast(device, half, enabled=recipe.mixed_precision):
                value = loss(model, *next(batches))
            for hook in hooks:
                value = value + hook.penalty()
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            self.spent += 1
            for hook in hooks:
                hook.after_step(step)
                if (step + 1) % epoch_length == 0:
                    hook.after_epoch(step // epoch_length)
            total += value.detach()
            if step % STEPS_BETWEEN_CHECKS == 0 and not total.isfinite():
                break
        return bool(total.isfinite())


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
