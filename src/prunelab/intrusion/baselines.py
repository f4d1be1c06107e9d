"""What a security team would try first: a decision tree of the same flash, and gradient boosting of any size.

Both learn from the network's training rows, unscaled, are tuned on its validation rows, and get its threshold rule.
Without one, the tree gets its offsets for each class.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, TypeAlias

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.tree import DecisionTreeClassifier

from prunelab.artifact.quantization import NumberFormat
from prunelab.data import Feed, Splits
from prunelab.data.feed import feature_places, raw_features
from prunelab.evaluation import Measurement
from prunelab.evaluation.offsets import class_offsets, macro_f1
from prunelab.intrusion.figures import alarm_figures
from prunelab.intrusion.subject import Subject
from prunelab.intrusion.thresholds import Alarms
from prunelab.support.console import progress
from prunelab.support.errors import PrunelabError, unknown
from prunelab.targets.c.chain import chain_of
from prunelab.targets.c.sources import CModel
from prunelab.targets.deployed import Deployed

NAMES = ("tree", "boosting")
# True stands for both.
BaselinesLike: TypeAlias = bool | str | Sequence[str]

# A split is a float, a feature and two children, of which a leaf is just its class. The loop that walks them is code.
SPLIT_BYTES, CODE_BYTES = 8, 128
# A row's weight is the size of its class to the power of minus this.
CLASS_WEIGHT_POWERS = (0.0, 0.5, 1.0)
CRITERIA = ("gini", "entropy")
SIZES_TRIED = 12
# Without the penalty, a rare class's leaves grow without bound.
BOOSTING = {"max_iter": 300, "l2_regularization": 1.0, "early_stopping": True, "n_iter_no_change": 10, "tol": 1e-4}
# Boosting's time grows with features x classes, so beyond this it gets the features that the trees use most.
MOST_BOOSTED_FEATURES = 256
FAR = 1e30

# A study's cells share their training rows, and a smaller tree is the start of a larger one.
_FULL_TREES: dict[tuple[str, str], list[DecisionTreeClassifier]] = {}


def tree_logits(tree: DecisionTreeClassifier, splits: int, features: np.ndarray, classes: int) -> np.ndarray:
    """Return the logits of a tree cut to its first `splits`. Grown best first, its nodes are numbered in that order."""
    nodes = tree.tree_
    goes_on = (nodes.children_left > 0) & (nodes.children_left < 2 * splits)
    at = np.zeros(len(features), np.intp)  # each row's node
    while goes_on[at].any():
        rows = goes_on[at].nonzero()[0]
        own = at[rows]
        is_left = features[rows, nodes.feature[own]] <= nodes.threshold[own]
        at[rows] = np.where(is_left, nodes.children_left[own], nodes.children_right[own])
    # Of two pure leaves, the one with more rows is the surer.
    counts = np.zeros((nodes.node_count, classes))
    counts[:, tree.classes_] = nodes.value[:, 0] * nodes.n_node_samples[:, None]
    logits: np.ndarray = np.log(counts + 1 / classes)[at]
    return logits


@dataclass(frozen=True)
class FittedBaseline:
    """A fitted baseline: a function from features to `logits`, and `facts` about its size."""

    logits: Callable[[np.ndarray], np.ndarray]
    facts: dict[str, int]


class Baselines:
    """The baselines for one data set. They are tuned for detection if there are `alarms`, or else for macro-F1."""

    def __init__(self, train: Feed, val: Feed, classes: int, alarms: Alarms | None, seed: int) -> None:
        self._classes, self._alarms, self._seed = classes, alarms, seed
        self._places = feature_places(train)
        self._x, self._y = self._features(train), train.samples.labels.numpy()
        self._val, self._val_labels = self._features(val), val.samples.labels.numpy()
        self._key = train.samples.fingerprint(), f"{train.preprocessing.model_dump_json()} {seed}"

    def tree(self, flash: float) -> FittedBaseline:
        """Return the best decision tree that fits in `flash` bytes."""
        candidates = []
        for tree in self._full_trees():
            most = max(min(int(flash - CODE_BYTES) // SPLIT_BYTES, tree.tree_.node_count // 2), 1)
            by_size = []
            for splits in sorted({round(size) for size in np.geomspace(max(most / 32, 1), most, SIZES_TRIED)}):
                sizes = {"flash_bytes": CODE_BYTES + SPLIT_BYTES * splits, "flash_allowed": int(flash)}
                logits = partial(tree_logits, tree, splits, classes=self._classes)
                by_size.append(FittedBaseline(logits, sizes | {"splits": splits}))
            best = max(by_size, key=self._validation_score)
            candidates += [best, self._with_offsets(best), self._with_offsets(by_size[-1])]
        return max(candidates, key=self._validation_score)

    def boosting(self) -> FittedBaseline:
        used = np.arange(self._x.shape[1])
        if len(used) > MOST_BOOSTED_FEATURES:
            used = np.argsort(-sum(tree.feature_importances_ for tree in self._full_trees()))[:MOST_BOOSTED_FEATURES]
        known = np.isin(self._val_labels, self._y)

        def fitted(power: float) -> FittedBaseline:
            model = HistGradientBoostingClassifier(**BOOSTING, random_state=self._seed)
            held = {"X_val": self._val[known][:, used], "y_val": self._val_labels[known]}
            model.fit(self._x[:, used], self._y, self._sample_weights(power), **held)

            def logits(x: np.ndarray) -> np.ndarray:
                found = np.zeros((len(x), self._classes))
                found[:, model.classes_] = model.predict_proba(x[:, used])
                return np.log(found + 1 / FAR)

            return FittedBaseline(logits, {"trees": model.n_iter_ * model.n_trees_per_iteration_})

        # It has its training rows by heart, so offsets would rest on a few validation rows, and make it worse.
        return max(map(fitted, progress(CLASS_WEIGHT_POWERS[:2], "Gradient boosting", 2)), key=self._validation_score)

    def measured(
        self, fitted: FittedBaseline, test: Feed, classes: Sequence[str], benign: Sequence[int]
    ) -> dict[str, Any]:
        logits = self._pooled(fitted.logits(self._features(test)))
        if self._alarms:
            logits[:, self._alarms.benign] += self._alarms.threshold(self._pooled(fitted.logits(self._val)))
        labels, predicted = test.samples.labels.numpy(), logits.argmax(1)
        scores = {"accuracy": float((labels == predicted).mean()), "macro_f1": macro_f1(labels, predicted)}
        alarms = alarm_figures(logits, predicted, test.samples, classes, benign)
        detection = alarms.pop("detection")
        return scores | alarms | fitted.facts | {"detection": detection}

    def _with_offsets(self, fitted: FittedBaseline) -> FittedBaseline:
        """Add the offsets that a network gets for macro-F1. They take no flash: a leaf only gets another class."""
        if self._alarms:
            return fitted
        logits = np.concatenate([fitted.logits(self._x), fitted.logits(self._val)])
        offsets = class_offsets(logits, np.concatenate([self._y, self._val_labels]))
        return replace(fitted, logits=lambda features: fitted.logits(features) + offsets)

    def _pooled(self, logits: np.ndarray) -> np.ndarray:
        """Pool the classes on each side of a threshold: a leaf that is unsure which attack it has is sure of one."""
        if self._alarms:
            is_benign = np.isin(np.arange(self._classes), self._alarms.benign)
            for side in (is_benign, ~is_benign):
                logits[:, side] += (np.logaddexp.reduce(logits[:, side], 1) - logits[:, side].max(1))[:, None]
        return logits

    def _validation_score(self, fitted: FittedBaseline) -> float:
        logits = self._pooled(fitted.logits(self._val))
        if self._alarms:
            return float(self._alarms.detected(logits).sum())
        return macro_f1(self._val_labels, logits.argmax(1))

    def _full_trees(self) -> list[DecisionTreeClassifier]:
        if self._key not in _FULL_TREES:
            settings = list(product(CRITERIA, CLASS_WEIGHT_POWERS))
            # A limit on the leaves, even one that is never reached, makes scikit-learn grow the best split first.
            new_tree = partial(DecisionTreeClassifier, max_leaf_nodes=len(self._y) + 1, random_state=self._seed)
            grown = [
                new_tree(criterion=criterion).fit(self._x, self._y, self._sample_weights(power))
                for criterion, power in progress(settings, "Decision trees", len(settings))
            ]
            _FULL_TREES.clear()
            _FULL_TREES[self._key] = grown
        return _FULL_TREES[self._key]

    def _sample_weights(self, power: float) -> np.ndarray:
        weights: np.ndarray = np.bincount(self._y)[self._y] ** -power
        return np.asarray(weights / weights.mean())

    def _features(self, feed: Feed) -> np.ndarray:
        return np.asarray(np.nan_to_num(raw_features(feed, self._places), nan=-2 * FAR, posinf=FAR, neginf=-FAR))


def wanted_baselines(asked: BaselinesLike, subject: Subject, splits: Callable[[], Splits]) -> tuple[str, ...]:
    """Return the baselines' names, and refuse now what would fail after the work."""
    if isinstance(asked, bool):
        asked = NAMES if asked else ()
    names = (asked,) if isinstance(asked, str) else tuple(asked)
    for name in set(names) - set(NAMES):
        raise unknown("baseline", name, NAMES)
    if not names:
        return ()
    if not subject.is_plain or len(subject.manifest.preprocessing.shape or ()) != 1:
        raise PrunelabError("`--baselines` is for classifiers of packets, tables and other rows of features.")
    parts = splits()
    if not (subject.data.has_classes(parts.train) and subject.data.has_classes(parts.val)):
        raise PrunelabError("The baselines learn from labels, and the data has none. Leave out `--baselines`.")
    if "tree" in names:
        flash_of(lambda: subject.deployed(subject.model), {})
    return names


def flash_of(
    deploy: Callable[[], Deployed], budget: Mapping[str, Any], precision: NumberFormat = NumberFormat.FLOAT32
) -> float:
    """Return the bytes that the tree may take: the model's whole budget of flash, or else the size of its C."""
    if "flash" in budget.get("achieved", ()):
        return float(max(budget["achieved"]["flash"], budget["ceilings"]["flash"]))
    deployed = deploy()
    return CModel.of(deployed, precision if chain_of(deployed) else NumberFormat.FLOAT32).flash


def with_baselines(
    measurement: Measurement,
    names: Sequence[str],
    subject: Subject,
    splits: Splits,
    flash: Callable[[], float],
    seed: int,
) -> Measurement:
    """Fit and measure the baselines, with the benign classes and the false-alarm rate of the subject's detector."""
    if not names:
        return measurement
    detector = subject.manifest.detector
    known = subject.class_names
    classes = subject.data.classes or known
    benign = subject.manifest.benign(known)
    alarms = Alarms.of(splits.val, benign, detector.false_alarms) if detector and detector.false_alarms else None
    rivals = Baselines(subject.feed(splits.train), subject.feed(splits.val), len(known), alarms, seed)
    fitted = {name: rivals.tree(flash()) if name == "tree" else rivals.boosting() for name in names}
    found = {name: rivals.measured(each, subject.feed(splits.test), classes, benign) for name, each in fitted.items()}
    return replace(measurement, baselines=found)
