"""White-box attacks within an L∞ ball: FGSM (Goodfellow et al. 2015) and PGD (Madry et al. 2018).

Normalisation is a rising linear map of each channel. So ε and the valid range are mapped through it, which gives
the same inputs as attacking the pixels and normalising afterwards.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunelab.data import Feed
from prunelab.structure.modules.running import backward_in_eval_mode, channels_last, evaluating, logits_of
from prunelab.support.console import progress
from prunelab.support.errors import PrunelabError, explained

MOST_SAMPLES_FOR_RANGE = 50_000


@dataclass(frozen=True)
class ValidRange:
    """The least and the most value of each channel or feature, as the model receives it."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, feed: Feed, images: bool) -> "ValidRange":
        """Return the range of pixels, for 8-bit data or images within 0..1, or else what the feed's samples span."""
        sample = feed.over(feed.samples.limited(MOST_SAMPLES_FOR_RANGE, seed=0))
        stored = sample.samples.store.read(sample.samples.rows[:1], feed.preprocessing)
        if not feed.example().is_floating_point():
            raise PrunelabError("The model's inputs are whole numbers, which have no gradient to attack along.")
        if stored.dtype == torch.uint8 or (images and sample.holds_pixels()):
            extremes = torch.stack([torch.zeros(stored.shape[1:]), torch.ones(stored.shape[1:])])
            batches = iter([feed.preprocessing(extremes.to(feed.device))])
        else:
            batches = (inputs for inputs, _ in sample.batches())
        lows, highs = zip(*(inputs.transpose(0, 1).flatten(1).aminmax(dim=1) for inputs in batches), strict=True)
        shape = (-1,) + (1,) * (stored.ndim - 2)
        return cls(torch.stack(lows).amin(0).view(shape), torch.stack(highs).amax(0).view(shape))


@dataclass(frozen=True)
class Attack:
    """PGD with `steps`, or FGSM without. `epsilon` is a share of the valid range."""

    valid: ValidRange
    epsilon: float
    steps: int | None = None
    seed: int = 0

    def perturbed(self, model: nn.Module, inputs: Tensor, labels: Tensor, generator: torch.Generator) -> Tensor:
        radius = self.epsilon * (self.valid.high - self.valid.low)
        # A value that is outside the range already is not pulled in, which could take it further than ε.
        low = torch.maximum(inputs - radius, self.valid.low).minimum(inputs)
        high = torch.minimum(inputs + radius, self.valid.high).maximum(inputs)
        if self.steps is None:
            return (inputs + radius * _gradient_sign(model, inputs, labels)).clamp(low, high)
        start = 2 * torch.rand(inputs.shape, generator=generator).to(inputs) - 1
        x = (inputs + radius * start).clamp(low, high)
        for _ in range(self.steps):
            x = (x + 2.5 / self.steps * radius * _gradient_sign(model, x, labels)).clamp(low, high)
        return x

    def accuracy(self, model: nn.Module, feed: Feed) -> float:
        size = feed.inference_batch()
        correct = 0
        generator = torch.Generator().manual_seed(self.seed)
        with evaluating(model), channels_last(model, feed.example()):
            for inputs, labels in progress(feed.batches(size), "Attacking", feed.steps_per_epoch(size)):
                logits = logits_of(model(self.perturbed(model, inputs, labels, generator))).reshape(len(inputs), -1)
                correct += int(((logits.argmax(1) == labels) & logits.amax(1).isfinite()).sum())
        return correct / len(feed)


def _gradient_sign(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """Return the sign of cross-entropy's gradient with respect to the inputs.

    Cross-entropy is softplus of the margin below, so their gradients have the same signs. Its own rounds to zero
    where the model is very sure, which would make such a model look robust.
    """
    problem = "The model has no gradient with respect to its inputs, so it cannot be attacked"
    with torch.enable_grad(), backward_in_eval_mode(model), explained(problem):
        x = inputs.detach().requires_grad_()
        logits = logits_of(model(x.clone())).reshape(len(x), -1)
        own = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
        margins = logits.masked_fill(own, -torch.inf).logsumexp(1) - (logits * own).sum(1)
        (gradient,) = torch.autograd.grad(margins.sum(), x)
    return gradient.nan_to_num(0.0).sign()
