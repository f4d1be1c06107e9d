"""Test samples that a model has learnt from: they are left out or refused, or else the figures come with a warning."""

from typing import cast

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from prunelab.data import Data, Samples, SplitRecord, Splits
from prunelab.data.copies import has_copy_in
from prunelab.data.tables.chunks import RowStore
from prunelab.support.console import note, warn
from prunelab.support.errors import PrunelabError, listing

# Copies can raise accuracy by no more than their share. Up to this one, a published test split is worth more whole.
HARMLESS_SHARE = 0.01
FEWEST_LEFT = 20
ROWS = 6000
# Of the errors that always guessing the commonest class makes, the share that a column alone must avoid.
GIVES_AWAY = 0.9
FEWEST_TEST_ROWS = 5


def unseen_test(data: Data, splits: Splits, record: SplitRecord, learns: bool = False) -> Samples:
    """Return the test samples to measure on. `learns` says that the model is about to be trained on the labels."""
    test = splits.test
    if data.reading and not record.distinct:
        # `--split rows` allows copies.
        return test
    # What a record holds out has no copies in training, unless it is an older one.
    if data.test or not (record.distinct or record.copies_together):
        # A model that had separate validation data was also trained on what stands in for that now.
        train = splits.train if data.val or record.val else record.apply(data).train
        known = has_copy_in(test, train)
        if data.test and learns and known.mean() > 0.5:
            raise PrunelabError(
                f"{known.sum():,} of the {len(test):,} test samples are also training samples, so they cannot show "
                "what training achieved. Name other data with `--test`, or leave that out to have some held out."
            )
        # An older record keeps its whole test split, on which its stored figures rest.
        test = _without(test, known, can_leave_out=record.copies_together, is_named=bool(data.test))
    return test


def _without(test: Samples, known: np.ndarray, can_leave_out: bool, is_named: bool) -> Samples:
    """Leave the `known` samples out of the test, unless they are a harmless part or most of one that the user named."""
    if not known.any():
        return test
    found = f"{known.sum():,} of the {len(test):,} test samples are also training samples"
    if is_named and known.mean() <= HARMLESS_SHARE:
        note(f"{found}. The test split stays whole.")
        return test
    leaves_enough = known.mean() <= 0.5 or (not is_named and (~known).sum() >= FEWEST_LEFT)
    if can_leave_out and leaves_enough:
        warn(f"{found}, and are left out of the test.")
        return test.subset(~known)
    warn(f"{found}, so the figures may be too good. Name unseen data with `--test`.")
    return test


def check_validation(data: Data, splits: Splits, learns: bool) -> None:
    """Check that separate validation data is neither mostly the training data, nor mostly the test data."""
    if not data.val or (data.reading and data.reading.options.split == "rows"):
        return
    if has_copy_in(splits.val, splits.train).mean() > 0.5:
        found = "Most validation samples are also training samples, so what they decide may not hold on new data."
        if learns:
            raise PrunelabError(f"{found} Name other data with `--val`, or leave that out to have some held out.")
        warn(f"{found} Name unseen data with `--val`.")
    # A study's search tests on its validation data on purpose.
    if splits.test is not splits.val and has_copy_in(splits.test, splits.val).mean() > 0.5:
        warn("Most test samples are also validation samples, which decide the result. The figures may be too good.")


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
    small = [f"{classes[label]} ({sizes[label]})" for label in present if sizes[label] < FEWEST_TEST_ROWS]
    if small:
        warn(
            f"Classes too small to test, with their distinct test rows: {listing(small, 10)}. "
            "Their scores, and so macro-F1, are largely chance. `--group` can merge them into others."
        )
