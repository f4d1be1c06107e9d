"""Gradient steps after the repair: the original's softened scores, and its feature maps where they can be matched."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from prunelab.methods.auto.candidate import Candidate
from prunelab.methods.job import Job
from prunelab.repair.hints import hints_between
from prunelab.structure.running import channels_last, logits_of
from prunelab.training import Hook, Recipe, Turn
from prunelab.training.losses import Forward, softened_divergence
from prunelab.training.soap import typical_size

# The weight of the feature maps' relative squared error, beside the divergence; but it counts at most so many times
# as much, or a head that needs little of the maps would be pulled away from the scores.
HINT_WEIGHT, MOST_HINT_RATIO = 1000.0, 100.0
# The repaired model is near an optimum, and a usual rate would throw it out. So the peak rate is this share of
# the weights' typical size for a hundred steps, and grows with the fourth root of their number.
RELATIVE_RATE = 0.03


class Deterministic(Hook):
    """The repair fitted the weights to BatchNorm's stored statistics and without dropout, and so it stays."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def before_step(self, step: int) -> None:
        for module in self._model.modules() if self._model.training else ():
            # cuDNN has no backward pass for a recurrent layer in eval mode.
            module.training = isinstance(module, nn.RNNBase)


def distil(job: Job, candidate: Candidate, steps: int) -> None:
    if job.recovery != "distill" or not steps:
        replace(job, model=candidate.model).fine_tune(steps)
        return
    with (
        hints_between(job.original, candidate.model, candidate.origins, job.example) as hints,
        channels_last(job.original, job.example),
    ):

        def loss(model: Forward, inputs: Tensor, labels: Tensor) -> Tensor:
            with torch.no_grad():
                target = logits_of(job.original(inputs.clone()))
            divergence = softened_divergence(logits_of(model(inputs)), target)
            if not hints:
                return divergence
            error = torch.stack([hint.error for hint in hints if hint.error is not None]).mean()
            weight = (MOST_HINT_RATIO * divergence / error.clamp(min=1e-12)).clamp(max=HINT_WEIGHT)
            return divergence + weight.detach() * error

        candidate.recipe = _recipe(job, candidate.model, steps)
        turn = Turn(job.train, candidate.recipe, hooks=[Deterministic(candidate.model)])
        job.trainer.take_turns(candidate.model, steps, loss, [turn], label="Distilling")


def _recipe(job: Job, model: nn.Module, steps: int) -> Recipe:
    """For a model that would by default be trained with SGD. What the user chose stays."""
    recipe, chosen = job.trainer.recipe, job.chosen_training
    if recipe.optimizer != "sgd":
        return recipe
    if chosen & {"optimizer", "lr"}:
        # Without batch statistics, nothing else keeps a step of SGD in bounds.
        return job.recipe_with({"clip": 1.0})
    rate = RELATIVE_RATE * (steps / 100) ** 0.25 * typical_size([*model.parameters()])
    return job.recipe_with({"optimizer": "soap", "lr": rate, "schedule": "onecycle", "weight_decay": 0.0})
