"""The inputs that `auto` learns from. Their labels are never read."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn

from prunelab.data import Feed, Samples
from prunelab.data.batch import Inputs
from prunelab.errors import PrunelabError
from prunelab.evaluation.measurement import predictions

FEWEST_SAMPLES, USUAL_SAMPLES, MOST_SAMPLES = 384, 1024, 8192
# A cheap model gets more than the usual samples, and a dear one fewer, so that a pass takes between these FLOPs.
LEAST_FLOPS, MOST_FLOPS = 5e10, 7e11
# Enough batches for some to be held out of each fit.
FEWEST_BATCHES = 8
# In a smaller batch, the late layers of a large network spend their time reading weights.
FEWEST_IN_BATCH = 8
POOL = 8
FEW_SAMPLES = 32


@dataclass(frozen=True)
class Calibration:
    """A graph has one batch size, so all batches have `size` inputs."""

    feed: Feed
    size: int

    @classmethod
    def of(cls, model: nn.Module, train: Feed, flops: int, seed: int, samples: int | None) -> "Calibration":
        count = samples or _affordable(max(flops, 1))
        rows = len(train.preprocessing.shape or train.samples.store.shape()) == 1
        chosen = _distinct(train.over(train.samples.limited(count * (POOL if rows else 1), seed)))
        if len(chosen) < 2:
            raise PrunelabError("auto needs at least two different training inputs to calibrate on. Give more data.")
        if len(chosen) > count:
            # In traffic, the rare classes matter most. The model's own predictions stand in for the labels.
            chosen = replace(chosen, labels=predictions(model, train.over(chosen))).balanced(count, seed)
        feed = train.over(chosen.subset(torch.randperm(len(chosen))))
        return cls(feed, max(2, min(max(feed.inference_batch(), FEWEST_IN_BATCH), len(feed) // FEWEST_BATCHES)))

    def first(self, samples: int) -> "Calibration":
        """The first batches, with about so many samples."""
        count = min(len(self), math.ceil(samples / self.size)) * self.size
        return replace(self, feed=self.feed.over(self.feed.samples.subset(torch.arange(count))))

    def __len__(self) -> int:
        return math.floor(len(self.feed) / self.size)

    def __iter__(self) -> Iterator[Inputs]:
        return (self.feed.take(torch.arange(self.size) + number * self.size)[0] for number in range(len(self)))


def _affordable(flops: int) -> int:
    count = min(max(USUAL_SAMPLES, LEAST_FLOPS / flops), MOST_FLOPS / flops)
    return int(min(max(count, FEWEST_SAMPLES), MOST_SAMPLES))


def _distinct(feed: Feed) -> Samples:
    """A copy of an input among the held-out batches would vouch for any fit."""
    rows = (row for inputs, _ in feed.batches() for row in inputs.float().cpu().numpy())
    places = {hashlib.sha256(row.tobytes()).digest(): place for place, row in enumerate(rows)}
    return feed.samples.subset(torch.tensor(sorted(places.values())))
