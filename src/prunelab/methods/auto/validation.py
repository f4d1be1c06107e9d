"""How near models are to the original, on validation inputs. Their labels are not read."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from prunelab.methods.job import Job
from prunelab.structure.running import channels_last, evaluating, logits_of
from prunelab.training.losses import softened_divergence

MOST_SAMPLES = 5000


def validation_inputs(job: Job, most: int = MOST_SAMPLES) -> Iterator[Tensor]:
    feed = job.val if len(job.val) else job.train
    return (inputs for inputs, _ in feed.over(feed.samples.limited(most, job.seed)).batches())


def divergences(job: Job, models: Sequence[nn.Module], most: int = MOST_SAMPLES) -> list[float]:
    """Each model's softened divergence from the original, summed over the inputs."""
    totals = [0.0] * len(models)
    with ExitStack() as stack:
        for model in (job.original, *models):
            stack.enter_context(evaluating(model))
            stack.enter_context(channels_last(model, job.example))
        for inputs in validation_inputs(job, most):
            teacher = logits_of(job.original(inputs.clone()))
            for number, model in enumerate(models):
                found = softened_divergence(logits_of(model(inputs.clone())), teacher)
                totals[number] += len(inputs) * float(found.nan_to_num(torch.inf))
    return totals
