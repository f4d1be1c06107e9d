"""The shape of a fresh network, and its training: for images and other arrays, and for packets and tables."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from prunelab.data import ArrayPreprocessing, Feed, Samples
from prunelab.data.batch import first_tensor
from prunelab.data.dataset import TensorStore
from prunelab.data.tables.scaling import PacketPreprocessing
from prunelab.evaluation.measurement import class_logits
from prunelab.evaluation.offsets import class_offsets
from prunelab.methods import Candidate, Problem
from prunelab.methods.meters import Meters
from prunelab.methods.search.bracket import Bracket, Outcome, halving, search
from prunelab.structure.edits.kinds import ReplaceModel, Selection
from prunelab.structure.modules.running import infer, logits_of
from prunelab.structure.modules.scores import LastBias
from prunelab.support import distributed
from prunelab.support.errors import PrunelabError
from prunelab.training import Hook, Loss, TrainingSettings, Turn

COMPARISONS_PER_UNIT = 5


@dataclass(frozen=True)
class MlpShape:
    """An MLP that reads `inputs` values. The last of `widths` is the number of classes."""

    inputs: int
    widths: tuple[int, ...]
    # All inputs, with the most useful first, if that is known before training.
    ranking: tuple[int, ...] = ()
    # If there are any, its first layer gets their results and nothing else. Each is an input and a threshold.
    comparisons: tuple[tuple[int, float], ...] = ()
    measured: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        problem: Problem,
        units: int,
        inputs: Callable[[int], int] | None,
        layers: int,
        ranking: tuple[int, ...] = (),
    ) -> "MlpShape":
        """Return hidden layers of one width. At that width it reads `inputs` of the values, or else all."""
        width, size = units * (problem.round_to or 1), input_size(problem)
        classes = infer(problem.original, problem.example).shape[1]
        return cls(min(size, inputs(width)) if inputs else size, (*[width] * layers, classes), ranking)

    def comparing(self, comparisons: Sequence[tuple[int, float]]) -> "MlpShape":
        """Return the same layers, behind as many of the first comparisons as suit their width."""
        chosen = tuple(sorted(comparisons[: COMPARISONS_PER_UNIT * self.widths[0]]))
        read = tuple(dict.fromkeys(place for place, _ in chosen))
        return replace(self, inputs=len(read), ranking=read, comparisons=chosen)

    def read(self, problem: Problem) -> np.ndarray:
        """Return a mask of the inputs to read. Unranked ones are spread out, which gives the C its longest list."""
        size = input_size(problem)
        return np.isin(np.arange(size), self.ranking[: self.inputs] or np.linspace(size - 1, 0, self.inputs).round())

    def untrained(self, problem: Problem, kept: np.ndarray | None = None) -> Candidate:
        """Return a network of this shape with random weights, which reads the `kept` inputs."""
        kept = self.read(problem) if kept is None else kept
        given = problem.given.with_fields(quantization=None)
        network = replace(given, origins={}, details={"fresh": True}, measured=dict(self.measured))
        comparisons = tuple((int(kept[:place].sum()), threshold) for place, threshold in self.comparisons)
        network.apply(ReplaceModel(inputs=Selection.of(kept, []), widths=self.widths, comparisons=comparisons))
        return network


def input_size(problem: Problem) -> int:
    return first_tensor(problem.example)[0].numel()


def largest_shape(problem: Problem, meters: Meters, with_units: Callable[[int], MlpShape]) -> MlpShape | None:
    """Find the widest shape within the budget, by bisection."""

    def attempt(units: float) -> Outcome[MlpShape]:
        shape = with_units(int(units))
        network = shape.untrained(problem)
        return Outcome(units, meters.admits(network), replace(shape, measured=network.measured))

    too_wide = math.isqrt(problem.budget.start.params) // (problem.round_to or 1) + 1
    return search(attempt, halving, Bracket[MlpShape](Outcome(0, True), Outcome(too_wide, False))).result


# Training a fresh network for images and other arrays.
#
# A wider network learns first, while the inputs that it needs least, by |gradient x input|, are taken away bit by bit.
# The small network then learns on those that are left.

SELECTOR_WIDTH = 64
SELECTING = 0.4
# The shares of the selector's steps at which inputs start and stop going, and in how many cuts.
FIRST_CUT, LAST_CUT, CUTS = 0.15, 0.85, 24
RATE = 1e-2
# A class with fewer samples counts as if it had this many.
RAREST = 10


class Selector(Hook):
    """A hook that scores and masks inputs. `probe` is a zero that is added to them, so that gradients reach them."""

    remembered = ("open", "_scores")

    def __init__(self, size: int, count: int, steps: int, device: torch.device) -> None:
        self.open, self._scores = torch.ones(size, device=device), torch.zeros(size, device=device)
        self._latest = torch.zeros(size, device=device)
        self.probe = nn.Parameter(torch.zeros((), device=device))
        places = np.linspace(0, 1, CUTS + 1)[1:]
        at = (steps * (FIRST_CUT + (LAST_CUT - FIRST_CUT) * places)).astype(int)
        counts = np.round(size * (count / size) ** places).astype(int)
        self._counts = dict(zip(at.tolist(), counts.tolist(), strict=True))

    def masked(self, inputs: Tensor) -> Tensor:
        def score(gradient: Tensor) -> None:
            self._latest = (gradient * values).abs().sum(0)

        values = inputs.flatten(1) * self.open
        x = values + self.probe
        x.register_hook(score)
        return x

    def after_step(self, step: int) -> None:
        distributed.average([self._latest], samples=1)
        self._scores += self._latest
        if step in self._counts:
            self.keep(self._counts[step])

    def keep(self, count: int) -> None:
        best = self._scores.nan_to_num().where(self.open > 0, -1).topk(count).indices
        self.open = torch.zeros_like(self.open).index_fill_(0, best, 1)
        self._scores *= 0.5


def fresh_for_arrays(problem: Problem, shape: MlpShape, steps: int) -> Candidate:
    size, classes, trainer = input_size(problem), shape.widths[-1], problem.trainer
    settings = fresh_settings(problem, "adamw", weight_decay=0.01)
    kept, selecting = np.ones(size, bool), int(SELECTING * steps) * (shape.inputs < size)
    if shape.inputs < size:
        width = max(SELECTOR_WIDTH, shape.widths[0])
        wide = MlpShape(size, (width, width, classes)).untrained(problem).model
        selector = Selector(size, shape.inputs, selecting, problem.example.device)
        slower = replace(settings, lr=settings.lr / 3)
        loss = _loss(problem, classes, selector.masked)
        turn = Turn(problem.train, slower, hooks=[selector], aux=[selector.probe], aux_rate=0)
        trainer.take_turns(wide, selecting, loss, [turn], keep_zeros=False, label="Choosing inputs")
        selector.keep(shape.inputs)
        kept = selector.open.bool().cpu().numpy()
    network = shape.untrained(problem, kept)
    loss, turn = _loss(problem, classes, lambda x: x), Turn(problem.train, settings)
    trainer.take_turns(network.model, steps - selecting, loss, [turn], keep_zeros=False, label="A fresh network")
    return replace(network, training=settings)


def fresh_settings(problem: Problem, optimizer: str, weight_decay: float) -> TrainingSettings:
    # Without a period, each phase has a whole cycle.
    own: dict[str, Any] = {"schedule": "onecycle", "weight_decay": weight_decay, "clip": 1.0, "period": 0}
    # The rate suits only this optimiser.
    own |= {} if "optimizer" in problem.trainer.chosen else {"optimizer": optimizer, "lr": RATE}
    return problem.trainer.settings_with(own)


def _loss(problem: Problem, classes: int, prepared: Callable[[Tensor], Tensor]) -> Loss:
    """Return cross-entropy with rare classes weighted up. Distilling as well is much slower, and no better."""
    counts = problem.train.samples.labels.bincount(minlength=classes)
    weights = counts.clamp(min=RAREST).rsqrt().to(problem.example.device)
    return lambda model, inputs, labels: cross_entropy(logits_of(model(prepared(inputs))).float(), labels, weights)


# Training a fresh network for packets and tables, whose classes often hang on a few exact values.
#
# Gradients pass over such inputs, so decision trees choose them. SOAP then fits the sharp edges that Adam leaves blunt.

# The trees see at most so many values.
MOST_VALUES = 2**25
MOST_TUNING_ROWS = 200_000
# This share of the values in a batch is taken from another row, so that no class rests on one input's quirk.
SWAPPED = 0.01
# So small a network goes on gaining long after a large one would have stopped: for so many steps, or passes.
ROWS_BATCH, MOST_ROWS_STEPS, MOST_ROWS_PASSES = 512, 7500, 1000


def takes_rows(problem: Problem) -> bool:
    return problem.train.preprocessing.kind in ("packets", "table")


def settings_for_rows(problem: Problem) -> TrainingSettings:
    settings = fresh_settings(problem, "soap", weight_decay=0.1)
    is_free = problem.trainer.allowance and "batch_size" not in problem.trainer.chosen
    return replace(settings, batch_size=ROWS_BATCH) if is_free else settings


def fresh_for_rows(problem: Problem, shape: MlpShape, steps: int) -> Candidate:
    kept, labels = shape.read(problem), problem.train.samples.labels
    candidate = shape.untrained(problem, kept)
    candidate.training = settings = settings_for_rows(problem)
    # A rare class's rows are repeated. Weighting them instead would make a few batches count for too much.
    sizes = labels.bincount().clamp(min=RAREST)
    rows = torch.arange(len(labels)).repeat_interleave((sizes.max() / sizes).sqrt().round().long()[labels])
    children = list(candidate.model.children())
    first = next(number for number, each in enumerate(children) if isinstance(each, nn.Linear))
    front, layers = nn.Sequential(*children[:first]), nn.Sequential(*children[first:])
    inputs = torch.cat([front(x) for x, _ in problem.train.batches()])
    # Comparisons are far from a mean of zero, which slows training. The first bias takes their mean over afterwards.
    centre = inputs.mean(0) * bool(shape.comparisons)
    feed = Feed(Samples(TensorStore(inputs - centre), rows, labels[rows]), ArrayPreprocessing(), problem.train.device)

    def loss(_: object, x: Tensor, classes: Tensor) -> Tensor:
        return cross_entropy(layers(x.where(torch.rand_like(x) > SWAPPED, x.roll(1, 0))).float(), classes)

    turn = Turn(feed, settings)
    problem.trainer.take_turns(candidate.model, steps, loss, [turn], keep_zeros=False, label="A fresh network")
    with torch.no_grad():
        layers.get_parameter("0.bias").sub_(layers.get_parameter("0.weight") @ centre)
    add_class_offsets(problem, candidate.model)
    return candidate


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
