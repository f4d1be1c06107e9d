"""Warnings about a split of rows that would make a model look better, or less certain, than it is."""

from typing import cast

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from prunelab.console import warn
from prunelab.data.dataset import Splits
from prunelab.data.tables.chunks import RowStore
from prunelab.errors import listing

ROWS = 6000
# Of the errors that always guessing the commonest class makes, the share that a column alone must avoid.
GIVES_AWAY = 0.9
FEWEST_TEST_ROWS = 5


def warn_of_leaks(splits: Splits) -> None:
    """Warn of columns that leak the label. Each alone is given to a decision tree, which is scored on other rows."""
    sample = splits.train.limited(ROWS, seed=0)
    labels = sample.labels.numpy()
    scored = np.random.RandomState(0).rand(len(labels)) < 1 / 3
    if min(scored.sum(), (~scored).sum()) < 10 or len(np.unique(labels[scored])) < 2:
        return
    guessing = np.bincount(labels[scored]).max() / scored.sum()
    found = {}
    for name, view in cast(RowStore, sample.store).select(sample.rows.numpy()).column_groups().items():
        values = np.nan_to_num(view.astype(np.float32), nan=-1e30, posinf=1e30, neginf=-1e30)
        tree = DecisionTreeClassifier(random_state=0).fit(values[~scored], labels[~scored])
        accuracy = tree.score(values[scored], labels[scored])
        kinds = len(np.unique(values, axis=0))
        is_identifier = view.shape[1] == 1 and kinds == len(view) > 100
        if accuracy - guessing >= GIVES_AWAY * (1 - guessing):
            found[name] = f"{name} alone gives {accuracy:.1%} accuracy"
        elif kinds > 1 and len(np.unique(np.column_stack([labels, values]), axis=0)) == len(np.unique(labels)):
            found[name] = f"{name} has one value in each class"
        elif is_identifier and np.array_equal(np.diff(view[:, 0]), np.diff(sample.rows)):
            found[name] = f"{name} numbers the rows"
    if "addresses" in found:
        found = {name: text for name, text in found.items() if name not in ("srcip", "dstip")}
    if found:
        warn(
            f"The label may be given away: {listing(found.values())}. A model can learn that and nothing else. "
            f"To see what it does without, leave out any `--use` of it, and train with `--drop {','.join(found)}`."
        )


def warn_of_small_classes(splits: Splits, classes: tuple[str, ...]) -> None:
    test = splits.test
    identities = cast(RowStore, test.store).select(test.rows.numpy()).identities()
    sizes = np.bincount(np.unique([test.labels.numpy(), identities], axis=1)[0], minlength=len(classes))
    present = sorted({*splits.train.labels.unique().tolist(), *test.labels.unique().tolist()})
    if small := [f"{classes[label]} ({sizes[label]})" for label in present if sizes[label] < FEWEST_TEST_ROWS]:
        warn(
            f"Classes too small to test, with their distinct test rows: {listing(small, 10)}. "
            "Their scores, and so macro-F1, are largely chance. `--group` can merge them into others."
        )
