"""Gradient steps after the repair: the original's softened scores, and its feature maps where they can be matched."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from prunelab.methods.auto.trial import Trial
from prunelab.methods.job import Job
from prunelab.structure.running import CONVOLUTIONS, channels_last, logits_of, record_calls
from prunelab.training import Hook, Recipe, Turn
from prunelab.training.losses import Forward, softened_divergence

# The weight of the feature maps' relative squared error, beside the divergence; but it counts at most so many times
# as much, or a head that needs little of the maps would be pulled away from the scores.
HINT_WEIGHT, MOST_HINT_RATIO = 100.0, 4.0
# The repaired model is near an optimum, and a usual rate would throw it out. So Adam's peak rate is this share of
# the weights' typical size for a hundred steps, and grows with the fourth root of their number.
RELATIVE_RATE = 0.004


class Deterministic(Hook):
    """The repair fitted the weights to BatchNorm's stored statistics and without dropout, and so it stays."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def before_step(self, step: int) -> None:
        for module in self._model.modules() if step == 0 else ():
            # cuDNN has no backward pass for a recurrent layer in eval mode.
            module.training = isinstance(module, nn.RNNBase)


def distil(job: Job, trial: Trial, steps: int) -> None:
    if job.recovery != "distill" or not steps:
        replace(job, model=trial.model).fine_tune(steps)
        return
    with _hints(job, trial) as hints, channels_last(job.original, job.example):

        def loss(model: Forward, inputs: Tensor, labels: Tensor) -> Tensor:
            with torch.no_grad():
                target = logits_of(job.original(inputs.clone()))
            divergence = softened_divergence(logits_of(model(inputs)), target)
            if not hints:
                return divergence
            error = torch.stack([_relative_error(seen, outputs) for seen, outputs in hints]).mean()
            weight = (MOST_HINT_RATIO * divergence / error.clamp(min=1e-12)).clamp(max=HINT_WEIGHT)
            return divergence + weight.detach() * error

        trial.recipe = _recipe(job, trial.model, steps)
        turn = Turn(job.train, trial.recipe, hooks=[Deterministic(trial.model)])
        job.trainer.take_turns(trial.model, steps, loss, [turn], label="Distilling")


def _relative_error(seen: dict[str, Tensor], outputs: Tensor) -> Tensor:
    aim = seen.pop("original").float()
    aim = aim if len(outputs) == aim.shape[1] else aim[:, outputs]
    return nn.functional.mse_loss(seen.pop("pruned").float(), aim) / aim.square().mean().clamp(min=1e-12)


def _recipe(job: Job, model: nn.Module, steps: int) -> Recipe:
    """For a model that would by default be trained with SGD. What the user chose stays."""
    recipe, chosen = job.trainer.recipe, job.chosen_training
    if recipe.optimizer != "sgd":
        return recipe
    if chosen & {"optimizer", "lr"}:
        # Without batch statistics, nothing else keeps a step of SGD in bounds.
        return job.recipe_with({"clip": 1.0})
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters() if parameter.ndim > 1])
    rate = RELATIVE_RATE * (steps / 100) ** 0.25 * float(weights.float().square().mean().sqrt())
    return job.recipe_with({"optimizer": "adamw", "lr": rate, "schedule": "onecycle", "weight_decay": 0.0})


@contextmanager
def _hints(job: Job, trial: Trial) -> Iterator[list[tuple[dict[str, Tensor], Tensor]]]:
    """For each size of feature map, the outermost module that gives the last one, if both models have it."""
    theirs = {call.name: call for call in record_calls(job.original, job.example)}
    last: dict[torch.Size, tuple[nn.Module, nn.Module, Tensor]] = {}
    calls = record_calls(trial.model, job.example)
    names = {module: name for name, module in job.original.named_modules()}
    for call in calls:
        inner = [c for c in calls if isinstance(c.module, CONVOLUTIONS) and c.name.startswith(f"{call.name}.")]
        origin = trial.origins.get((inner[-1].module, "weight")) if inner else None
        if origin is None or call.output is None or call.output.ndim < 3:
            continue
        # Deleting a block renumbers the others, so the original's module is found through its last convolution.
        their = theirs.get(names[origin.owner[0]].rsplit(".", inner[-1].name.count(".") - call.name.count("."))[0])
        size = call.output.shape[2:]
        if their is None or their.output is None or (size in last and call.module in set(last[size][0].modules())):
            continue
        if their.output.shape[1:] == (len(getattr(*origin.owner)), *size) and call.output.shape[1] == len(
            origin.outputs
        ):
            last[size] = call.module, their.module, origin.outputs.to(job.example.device)
    hints: list[tuple[dict[str, Tensor], Tensor]] = []
    with ExitStack() as hooks:
        for ours, their_module, outputs in last.values():
            seen: dict[str, Tensor] = {}
            hints.append((seen, outputs))
            for module, key in ((ours, "pruned"), (their_module, "original")):
                hooks.enter_context(
                    module.register_forward_hook(lambda _, __, y, seen=seen, key=key: seen.update({key: y.clone()}))
                )
        yield hints
