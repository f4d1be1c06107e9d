"""Training a fresh network for packets and tables, whose classes often hang on a few exact values.

Gradients pass over such inputs, so decision trees choose them. SOAP then fits the sharp edges that Adam leaves blunt.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from prunelab.data import ArrayPreprocessing, Feed, Samples
from prunelab.data.dataset import TensorStore
from prunelab.data.tables.scaling import PacketPreprocessing
from prunelab.evaluation.measurement import class_logits
from prunelab.evaluation.offsets import class_offsets
from prunelab.methods import Candidate, Problem
from prunelab.methods.fresh.network import RAREST, MlpShape, fresh_settings, input_size
from prunelab.structure.modules.scores import LastBias
from prunelab.support.errors import PrunelabError
from prunelab.training import TrainingSettings, Turn

# The trees see at most so many values.
MOST_VALUES = 2**25
MOST_TUNING_ROWS = 200_000
# This share of the values in a batch is taken from another row, so that no class rests on one input's quirk.
SWAPPED = 0.01
# So small a network goes on gaining long after a large one would have stopped: for so many steps, or passes.
ROWS_BATCH, MOST_ROWS_STEPS, MOST_ROWS_PASSES = 512, 7500, 1000
# From so many passes over a table on, the network also learns from gradient boosting, whose time grows with the
# classes. That gave 0.015 of macro-F1 on 4,500 flows, and nothing on 60,000.
BY_HEART, MOST_TAUGHT_CLASSES = 200, 32
# So many rows are made up for each real one. One takes up to this share of its values from its partner.
MIXED_PER_ROW, MOST_MIXED = 20, 0.4


def takes_rows(problem: Problem) -> bool:
    return problem.train.preprocessing.kind in ("packets", "table")


def settings_for_rows(problem: Problem) -> TrainingSettings:
    settings = fresh_settings(problem, "soap", weight_decay=0.1)
    is_free = problem.trainer.allowance and "batch_size" not in problem.trainer.chosen
    return replace(settings, batch_size=ROWS_BATCH) if is_free else settings


def takes_table(problem: Problem) -> bool:
    return problem.train.preprocessing.kind == "table"


def balanced_feed(problem: Problem, inputs: Tensor) -> Feed:
    """Return a feed of these inputs, one for each training row, in which a rare class's rows are repeated.

    Weighting them instead would make a few batches count for too much.
    """
    labels = problem.train.samples.labels
    sizes = labels.bincount().clamp(min=RAREST)
    repeats = (sizes.max() / sizes).sqrt().round().long()[labels]
    if problem.criterion:
        repeats = problem.criterion.repeats(labels, repeats)
    rows = torch.arange(len(labels)).repeat_interleave(repeats)
    return Feed(Samples(TensorStore(inputs), rows, labels[rows]), ArrayPreprocessing(), problem.train.device)


def with_swapped_values(inputs: Tensor) -> Tensor:
    return inputs.where(torch.rand_like(inputs) > SWAPPED, inputs.roll(1, 0))


def fresh_for_rows(problem: Problem, shape: MlpShape, steps: int) -> Candidate:
    candidate = shape.untrained(problem)
    candidate.training = settings = settings_for_rows(problem)
    children = list(candidate.model.children())
    first = next(number for number, each in enumerate(children) if isinstance(each, nn.Linear))
    front, layers = nn.Sequential(*children[:first]), nn.Sequential(*children[first:])
    inputs = torch.cat([front(x) for x, _ in problem.train.batches()])
    # Comparisons are far from a mean of zero, which slows training. The first bias takes their mean over afterwards.
    centre = inputs.mean(0) * bool(shape.comparisons)
    feed = balanced_feed(problem, inputs - centre)
    is_taught = _needs_teacher(problem, steps * settings.batch_size)
    mixed, taught = mixed_rows(inputs, feed.samples, shape.widths[-1], problem.seed) if is_taught else (None, None)

    def loss(_: object, x: Tensor, classes: Tensor) -> Tensor:
        on_labels = cross_entropy(layers(with_swapped_values(x)).float(), classes)
        if mixed is None or taught is None:
            return on_labels
        drawn = torch.randint(len(mixed), (settings.batch_size,))
        return (on_labels + cross_entropy(layers(mixed[drawn]).float(), taught[drawn])) / 2

    turn = Turn(feed, settings)
    problem.trainer.take_turns(candidate.model, steps, loss, [turn], keep_zeros=False, label="A fresh network")
    with torch.no_grad():
        layers.get_parameter("0.bias").sub_(layers.get_parameter("0.weight") @ centre)
    add_class_offsets(problem, candidate.model)
    return candidate


def _needs_teacher(problem: Problem, rows_drawn: int) -> bool:
    """Say whether a table is so small that the network would learn its rows by heart."""
    is_small = rows_drawn >= BY_HEART * len(problem.train)
    classes = len(problem.train.samples.labels.unique())
    return takes_table(problem) and is_small and not problem.criterion and 1 < classes <= MOST_TAUGHT_CLASSES


def mixed_rows(inputs: Tensor, balanced: Samples, classes: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return made-up rows, each with the values of two rows of one class, and gradient boosting's probabilities.

    `balanced` has the places of the rows in `inputs`, with their repeats.
    """
    x, rows, labels = inputs.cpu(), balanced.rows, balanced.labels
    teacher = HistGradientBoostingClassifier(l2_regularization=1.0, early_stopping=False, random_state=seed)
    own_labels = torch.zeros(len(x), dtype=torch.long).index_put_((rows,), labels)
    teacher.fit(x.numpy(), own_labels.numpy(), rows.bincount().numpy())
    drawn = torch.randint(len(rows), (MIXED_PER_ROW * len(x),))
    # Sorted by class, each has a partner of its class in a second such order.
    first, second = (each[labels[each].argsort(stable=True)] for each in (drawn, drawn[torch.randperm(len(drawn))]))
    shares = MOST_MIXED * torch.rand(len(drawn), 1)
    mixed = x[rows[first]].where(torch.rand(len(drawn), x.shape[1]) > shares, x[rows[second]])
    probabilities = torch.zeros(len(mixed), classes)
    probabilities[:, teacher.classes_] = torch.from_numpy(teacher.predict_proba(mixed.numpy())).float()
    return mixed.to(inputs), probabilities.to(inputs.device)


def add_class_offsets(problem: Problem, model: nn.Module) -> None:
    """Tune the last bias for macro-F1, unless something else judges the model."""
    if problem.criterion or problem.val_metric:
        return
    feeds = [each.over(each.samples.limited(MOST_TUNING_ROWS, problem.seed)) for each in (problem.train, problem.val)]
    logits = torch.cat([class_logits(model, each) for each in feeds if len(each)]).numpy()
    offsets = class_offsets(logits, torch.cat([each.samples.labels for each in feeds]).numpy())
    # A model without a last bias stays as it is.
    with suppress(PrunelabError):
        for number in offsets.nonzero()[0].tolist():
            LastBias(model, problem.example, [number]).add(offsets[number])


def _trees(problem: Problem) -> tuple[np.ndarray, list[DecisionTreeClassifier]]:
    """Return a sample of the inputs, and trees of several kinds that were grown on it."""
    sample = problem.balanced_sample(MOST_VALUES // input_size(problem))
    x, y = (each.cpu().numpy() for each in sample.take(torch.arange(len(sample))))
    trees = [
        DecisionTreeClassifier(criterion=criterion, random_state=problem.seed).fit(x, y, np.bincount(y)[y] ** -balance)
        for criterion, balance in product(("gini", "entropy"), (0.0, 0.75))
    ]
    return x, trees


def ranked_by_trees(problem: Problem) -> tuple[int, ...]:
    x, trees = _trees(problem)
    importance = sum(tree.feature_importances_ for tree in trees)
    # Of those that no tree uses, the ones that vary come first.
    return tuple(np.lexsort((-x.std(0), -importance)).tolist())


def comparisons_of_trees(problem: Problem) -> list[tuple[int, float]]:
    """Return the trees' tests of a packet, each an input and a threshold, by the impurity that they take away."""
    scaling = problem.train.preprocessing
    assert isinstance(scaling, PacketPreprocessing)
    mean, std = np.array(scaling.mean), np.array(scaling.std)
    gains: dict[tuple[int, float], float] = defaultdict(float)
    for tree in _trees(problem)[1]:
        nodes = tree.tree_
        splits = (nodes.children_left > 0).nonzero()[0]
        impurity = nodes.weighted_n_node_samples * nodes.impurity
        gain = impurity[splits] - impurity[nodes.children_left[splits]] - impurity[nodes.children_right[splits]]
        places = nodes.feature[splits]
        # A threshold goes halfway between two whole numbers, where no rounding changes its result.
        whole = np.floor(nodes.threshold[splits] * std[places] + mean[places] + 0.25)
        thresholds = (whole + 0.5 - mean[places]) / std[places]
        for place, threshold, share in zip(places.tolist(), thresholds.tolist(), gain / gain.sum(), strict=True):
            gains[place, threshold] += share
    return sorted(gains, key=gains.__getitem__, reverse=True)
