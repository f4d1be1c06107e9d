"""Training a fresh network for packets and tables, whose classes often hang on a few exact values.

Gradients pass over such inputs, so decision trees choose them. SOAP then fits the sharp edges that Adam leaves blunt.
"""

from itertools import product

import numpy as np
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from prunelab.data import ArrayPreprocessing, Feed, Samples
from prunelab.data.samples import TensorStore
from prunelab.methods import Candidate, Problem
from prunelab.methods.fresh.arrays import RAREST, fresh_recipe
from prunelab.methods.fresh.shapes import MlpShape, input_size
from prunelab.training import Turn

# The trees see at most so many values.
MOST_VALUES = 2**25
# This share of the values in a batch is taken from another row, so that no class rests on one input's quirk.
SWAPPED = 0.01


def fresh_for_rows(problem: Problem, shape: MlpShape, steps: int) -> Candidate:
    kept, labels = _chosen_by_trees(problem, shape.inputs), problem.train.samples.labels
    candidate = shape.untrained(problem, kept)
    candidate.recipe = recipe = fresh_recipe(problem, "soap", weight_decay=0.1)
    # A rare class's rows are repeated. Weighting them instead would make a few batches count for too much.
    sizes = labels.bincount().clamp(min=RAREST)
    rows = torch.arange(len(labels)).repeat_interleave((sizes.max() / sizes).sqrt().round().long()[labels])
    inputs = torch.cat([x[:, torch.from_numpy(kept)] for x, _ in problem.train.batches()])
    feed = Feed(Samples(TensorStore(inputs), rows, labels[rows]), ArrayPreprocessing(), problem.train.device)
    layers = nn.Sequential(*(each for each in candidate.model.children() if isinstance(each, nn.Linear | nn.ReLU)))

    def loss(_: object, x: Tensor, classes: Tensor) -> Tensor:
        return cross_entropy(layers(x.where(torch.rand_like(x) > SWAPPED, x.roll(1, 0))).float(), classes)

    turn = Turn(feed, recipe)
    problem.trainer.take_turns(candidate.model, steps, loss, [turn], keep_zeros=False, label="A fresh network")
    return candidate


def _chosen_by_trees(problem: Problem, count: int) -> np.ndarray:
    if count >= (size := input_size(problem)):
        return np.ones(size, bool)
    sample = problem.balanced_sample(MOST_VALUES // size)
    x, y = (each.cpu().numpy() for each in sample.take(torch.arange(len(sample))))
    importance = np.zeros(size)
    for criterion, balance in product(("gini", "entropy"), (0.0, 0.75)):
        tree = DecisionTreeClassifier(criterion=criterion, random_state=problem.seed)
        importance += tree.fit(x, y, np.bincount(y)[y] ** -balance).feature_importances_
    # Of those that no tree uses, the ones that vary come first.
    return np.isin(np.arange(size), np.lexsort((-x.std(0), -importance))[:count])
