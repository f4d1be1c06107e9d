"""A fresh network for packets and tables, whose classes often hang on a few exact values.

Gradients pass over such inputs, so decision trees choose them. SOAP then fits the sharp edges that Adam leaves blunt.
"""

from itertools import product
from typing import Any

import numpy as np
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from prunelab.data import ArrayPreprocessing, Feed, Samples
from prunelab.data.samples import TensorStore
from prunelab.methods.auto.candidate import Candidate
from prunelab.methods.fresh.arrays import RAREST, RATE, Shape, largest_shape
from prunelab.methods.job import Job
from prunelab.methods.meters import Meters
from prunelab.training import Turn

# The trees see at most so many values.
MOST_VALUES = 2**25
# A third hidden layer pays from this width on.
NARROWEST_DEEP = 16
# This share of the values in a batch is taken from another row, so that no class rests on one input's quirk.
SWAPPED = 0.01


def largest_for_rows(job: Job, meters: Meters, cuts_inputs: bool) -> Shape | None:
    """Beyond some dozens, more inputs let a network learn its few rare rows by heart."""
    inputs = (lambda width: min(4 * width // 3, 24 + width // 4)) if cuts_inputs else None
    deep = largest_shape(job, meters, inputs, layers=3)
    return deep if deep and deep.widths[0] >= NARROWEST_DEEP else largest_shape(job, meters, inputs)


def fresh_for_rows(job: Job, shape: Shape, steps: int) -> Candidate:
    own: dict[str, Any] = {"schedule": "onecycle", "weight_decay": 0.1, "clip": 1.0}
    recipe = job.recipe_with(own if "optimizer" in job.chosen_training else own | {"optimizer": "soap", "lr": RATE})
    kept, labels = _chosen_by_trees(job, shape.inputs), job.train.samples.labels
    candidate = Candidate(job.original, {}, details={"fresh": True}, measured=dict(shape.measured), recipe=recipe)
    candidate.apply(shape.edit(kept))
    # A rare class's rows are repeated. Weighting them instead would make a few batches count for too much.
    sizes = labels.bincount().clamp(min=RAREST)
    rows = torch.arange(len(labels)).repeat_interleave((sizes.max() / sizes).sqrt().round().long()[labels])
    inputs = torch.cat([x[:, torch.from_numpy(kept)] for x, _ in job.train.batches()])
    feed = Feed(Samples(TensorStore(inputs), rows, labels[rows]), ArrayPreprocessing(), job.train.device)
    layers = nn.Sequential(*(each for each in candidate.model.children() if isinstance(each, nn.Linear | nn.ReLU)))

    def loss(_: object, x: Tensor, classes: Tensor) -> Tensor:
        return cross_entropy(layers(x.where(torch.rand_like(x) > SWAPPED, x.roll(1, 0))).float(), classes)

    job.trainer.take_turns(
        candidate.model, steps, loss, [Turn(feed, recipe)], keep_zeros=False, label="A fresh network"
    )
    return candidate


def _chosen_by_trees(job: Job, count: int) -> np.ndarray:
    if count >= (size := job.train.example()[0].numel()):
        return np.ones(size, bool)
    sample = job.calibration(MOST_VALUES // size)
    x, y = (each.cpu().numpy() for each in sample.take(torch.arange(len(sample))))
    importance = np.zeros(size)
    for criterion, balance in product(("gini", "entropy"), (0.0, 0.75)):
        tree = DecisionTreeClassifier(criterion=criterion, random_state=job.seed)
        importance += tree.fit(x, y, np.bincount(y)[y] ** -balance).feature_importances_
    # Of those that no tree uses, the ones that vary come first.
    return np.isin(np.arange(size), np.lexsort((-x.std(0), -importance))[:count])
