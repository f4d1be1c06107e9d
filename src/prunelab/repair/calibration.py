"""The inputs that the repair and the quantiser learn from. Their labels are never read."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from prunelab.data import Feed, Samples
from prunelab.data.batch import Batch, Inputs
from prunelab.evaluation.measurement import predictions
from prunelab.structure.modules.running import CONVOLUTIONS, record_calls
from prunelab.support.errors import PrunelabError
from prunelab.tasks import Classify, Task

FEWEST_SAMPLES, USUAL_SAMPLES, MOST_SAMPLES = 384, 1024, 8192
# A cheap model gets more than the usual samples, and a costly one fewer, so that a pass takes between these FLOPs.
LEAST_FLOPS, MOST_FLOPS = 5e10, 7e11
# A pass with gradients takes the inputs that so many FLOPs pay for.
GRADIENT_FLOPS, FEWEST_WITH_GRADIENTS = 2e11, 128
# A late convolution has long rows and few positions. With fewer rows for each column than this, its channels seem to
# follow from each other, and go too readily: ResNet-18 loses a fifth more on 128 images than on 640.
NEEDED_ROWS_PER_COLUMN, NEEDED_FLOPS = 7, 1.2e12
# A rough repair takes those that so many FLOPs pay for, and at most one in so many.
ROUGH_FLOPS, ROUGH_SHARE, FEWEST_ROUGH = 1e11, 6, 64
# Enough batches for some to be held out of each fit.
FEWEST_BATCHES = 8
# In a smaller batch, the late layers of a large network spend their time reading weights.
FEWEST_IN_BATCH = 8
# Sequences and rows of tables are chosen from a pool so many times as large.
POOL = 8
FEW_SAMPLES = 32
# An input with more values than this has so many positions that fewer inputs will do.
USUAL_VALUES = 3 * 224**2
# Inputs that are brought to one size are held in memory.
MOST_VALUES = 2**28


@dataclass(frozen=True)
class Calibration:
    """The calibration inputs. A graph has one batch size, so all batches have `size` inputs, of one shape.

    `length_share` is the mean length of a sequence, over the length at which the model's FLOPs were counted.
    """

    feed: Feed
    size: int
    length_share: float = 1.0
    # The model's, for one input.
    flops: int = 1
    # The inputs that the covariances of its convolutions need, as far as they can be afforded.
    needed: int = 0

    @classmethod
    def of(cls, model: nn.Module, train: Feed, flops: int, task: Task, seed: int, samples: int | None) -> "Calibration":
        """Choose distinct training inputs: so many `samples`, or as many as the model's `flops` afford."""
        example, share = train.example(), 1.0
        needed = int(min(_needed(model, example), NEEDED_FLOPS / max(flops, 1), USUAL_SAMPLES))
        count = samples or max(_affordable(max(flops, 1), fewest(train, FEWEST_SAMPLES)), needed)
        count = min(count, max(2, MOST_VALUES // math.prod(train.shape)))
        pool = train.over(train.samples.limited(POOL * count, seed))
        lengths = None if Batch.of(example).mask is None else pool.lengths()
        if lengths is not None:
            # Each token has the same chance, which favours long sequences and so leaves less padding.
            share = float(lengths.square().sum() / lengths.sum()) / train.shape[0]
            count = samples or _affordable(max(flops * share, 1), FEW_SAMPLES)
            drawn = torch.multinomial(lengths + 1e-6, min(count, len(pool)))
            train = pool.over(pool.samples.subset(torch.cat(pool.parts())[drawn]))
        is_table = isinstance(example, Tensor) and example.ndim == 2
        has_class_per_row = is_table and isinstance(task, Classify) and not task.axis
        train = pool if has_class_per_row else train.over(train.samples.limited(count, seed)).at_one_size()
        chosen = _distinct(train)
        if len(chosen) < 2:
            raise PrunelabError("Calibration needs at least two different training inputs. Give more data.")
        if len(chosen) > count:
            # In traffic, the rare classes matter most. The model's own predictions stand in for the labels.
            chosen = replace(chosen, labels=predictions(model, train.over(chosen))).balanced(count, seed)
        feed = train.over(chosen.subset(torch.randperm(len(chosen))))
        size = max(2, min(max(feed.inference_batch(), fewest(feed, FEWEST_IN_BATCH)), len(feed) // FEWEST_BATCHES))
        # With as many inputs as tokens, an activation would not show which of the two comes first.
        is_square = size > 2 and feed.samples.store.shape()[:1] == (size,)
        return cls(feed, size - is_square, share, flops, needed)

    def for_gradients(self, flops: int | None = None, least: int = 0) -> "Calibration":
        """Return the batches for a costlier pass, with gradients. `flops` are those of a model that is cut already."""
        affordable = int(GRADIENT_FLOPS / max((flops or self.flops) * self.length_share, 1))
        return self.first(max(fewest(self.feed, FEWEST_WITH_GRADIENTS), affordable, least))

    def rough(self) -> "Calibration":
        """Return the batches for a repair that only has to tell a good plan from a bad one."""
        affordable = int(ROUGH_FLOPS / max(self.flops * self.length_share, 1))
        samples = max(min(affordable, len(self.feed) // ROUGH_SHARE), fewest(self.feed, FEWEST_ROUGH), 2 * self.size)
        return self.first(samples)

    def first(self, samples: int) -> "Calibration":
        """Return the first batches, with about so many samples."""
        count = min(len(self), math.ceil(samples / self.size)) * self.size
        return replace(self, feed=self.feed.over(self.feed.samples.subset(torch.arange(count))))

    def __len__(self) -> int:
        return len(self.feed) // self.size

    def __iter__(self) -> Iterator[Inputs]:
        return self.batches(range(len(self)))

    def batches(self, numbers: Iterable[int]) -> Iterator[Inputs]:
        return (inputs for inputs, _ in self.feed.stream([torch.arange(self.size) + self.size * n for n in numbers]))


def fewest(feed: Feed, usual: int) -> int:
    """Scale down the `usual` least number of inputs, where an image is large enough to stand for several."""
    return round(usual * min(max(USUAL_VALUES / math.prod(feed.shape), 1 / 8), 1))


def _needed(model: nn.Module, example: Inputs) -> float:
    """Count the inputs that give each convolution enough rows. One that sees a single position is a Linear layer."""
    counts = [0.0]
    for call in record_calls(model, example):
        if isinstance(call.module, CONVOLUTIONS) and call.output is not None:
            columns, positions = call.module.weight[0].numel(), math.prod(call.output.shape[2:])
            if positions > 1:
                counts.append(NEEDED_ROWS_PER_COLUMN * columns / positions)
    return max(counts)


def _affordable(flops: float, least: int) -> int:
    count = min(max(USUAL_SAMPLES, LEAST_FLOPS / flops), MOST_FLOPS / flops)
    return int(min(max(count, least), MOST_SAMPLES))


def _distinct(feed: Feed) -> Samples:
    """Drop repeated inputs. A copy of one among the held-out batches would vouch for any fit."""
    batches = (Batch.of(inputs) for inputs, _ in feed.batches())
    flat = ([x.reshape(len(x), -1).float() for x in each.tensors if each.is_batched(x)] for each in batches)
    rows = (row for parts in flat for row in torch.cat(parts, 1).cpu().numpy())
    places = {hashlib.sha256(row.tobytes()).digest(): place for place, row in enumerate(rows)}
    return feed.samples.subset(torch.tensor(sorted(places.values())))
