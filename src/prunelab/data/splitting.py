"""Seeded splits. An artifact stores a `SplitRecord`, so what a record gives must never change."""

import base64
import zlib
from typing import Self, cast

import numpy as np
from pydantic import BaseModel, Field

from prunelab.data.batch_stores import BatchStore
from prunelab.data.copies import copy_sets, has_copy_in
from prunelab.data.dataset import Data, Samples, Splits
from prunelab.data.tables.chunks import RowStore
from prunelab.support.console import note, warn
from prunelab.support.errors import PrunelabError, explained

TEST_SHARE = 0.2
# A stored split without validation samples takes this share when it is used, so a change would alter those.
VAL_SHARE = 0.1
MOST_VAL_SAMPLES = 5000
# Models of texts, or of several tensors, are as a rule too large to test on a fifth of their data.
MOST_HELD_OUT = 1000
# Where a sample goes. A record's `moves` has one of these for each.
UNMOVED, TRAIN, VAL, TEST, LEFT_OUT = range(5)


class SplitRecord(BaseModel, frozen=True, extra="forbid"):
    """The seed and sizes of the splits that were held out of the main part of the data with this fingerprint."""

    fingerprint: str
    seed: int = Field(ge=0, lt=2**32)
    test: int = Field(ge=0)
    val: int = Field(ge=0)
    distinct: bool = False
    # Whether each set of copies is on one side: by `distinct` in a table, and else by `moves`. False in older records.
    copies_together: bool = False
    # The samples that go elsewhere than the seed puts them: a byte for each sample, deflated, in base64. They are
    # stored, since a fingerprint does not cover the content of image files or of a Dataset.
    moves: str = Field("", repr=False)

    @classmethod
    def plan(cls, data: Data, fingerprint: str, seed: int, calibrates: bool = False) -> "SplitRecord":
        """Choose the splits' sizes. A run that `calibrates` a rate takes all the validation samples that it can get."""
        test = 0 if data.test else max(1, round(TEST_SHARE * len(data.main)))
        val = 0 if data.val else max(1, round(VAL_SHARE * (len(data.main) - test)))
        val = val if calibrates else min(val, MOST_VAL_SAMPLES)
        if isinstance(data.main.store, BatchStore):
            test, val = min(test, MOST_HELD_OUT), min(val, MOST_HELD_OUT)
        if len(data.main) - test - val < 2:
            raise PrunelabError(
                f"{data.source} has {len(data.main)} samples, too few to split for training and testing."
            )
        distinct = data.reading is not None and data.reading.options.split == "distinct"
        return cls(fingerprint=fingerprint, seed=seed, test=test, val=val, distinct=distinct).with_copies_together(data)

    def with_copies_together(self, data: Data) -> Self:
        """Deal the samples that have copies out again, in whole sets. All others stay where the seed puts them."""
        if data.reading:
            return self.model_copy(update={"copies_together": self.distinct})
        record = self.model_copy(update={"copies_together": True, "moves": ""})
        positions, sets = copy_sets(data.main) if self.test or self.val else (np.zeros(0, int),) * 2
        if not len(positions):
            return record
        sides, labels = record._sides(data), data.main.labels.numpy()[positions]
        seeded = sides[positions]
        sides[positions] = TRAIN
        for side, size in ((TEST, self.test), (VAL, self.val)):
            free = sides[positions] == TRAIN
            wanted = np.bincount(labels[seeded == side], minlength=labels.max() + 1)
            is_empty = size > 0 and not (sides == side).any()
            held = _hold_out_duplicates(sets[free], labels[free], wanted, self.seed, each_class=is_empty)
            sides[positions[free][held]] = side
        if self.test and not (sides == TEST).any():
            return record.model_copy(update={"copies_together": False})
        return record._with_sides(data, sides)

    def without_copies_of_held_parts(self, data: Data) -> Self:
        """Leave out the samples that are also in the data's own test or validation part, which stay whole.

        A split keeps them if they are most of it, and training keeps those of a class that has no others.
        """
        if not (data.test or data.val) or (data.reading and not self.distinct):
            return self
        sides, labels = self._sides(data), data.main.labels.numpy()
        before = sides.copy()
        for name, part, yielding in (("test", data.test, (TRAIN, VAL)), ("validation", data.val, (TRAIN,))):
            if part is None:
                continue
            is_copy, count = has_copy_in(data.main, part), 0
            for side in yielding:
                going, staying = (sides == side) & is_copy, (sides == side) & ~is_copy
                if going.sum() <= staying.sum():
                    going &= np.isin(labels, labels[staying]) | (side != TRAIN)
                    sides[going] = LEFT_OUT
                    count += going.sum()
            if count:
                note(f"{count:,} samples of {data.source} are also {name} samples, and are left out of training.")
        return self if np.array_equal(sides, before) else self._with_sides(data, sides)

    def apply(self, data: Data) -> Splits:
        if not self.moves:
            return self._seeded(data)
        sides = self._sides(data)
        return Splits(*(data.main.subset((sides == side).nonzero()[0]) for side in (TRAIN, VAL, TEST)))

    def _sides(self, data: Data) -> np.ndarray:
        """Return where each sample of the main part goes."""
        seeded, rows = self._seeded(data), data.main.rows.numpy()
        sides = np.full(len(rows), LEFT_OUT, np.uint8)
        for side, part in ((TRAIN, seeded.train), (VAL, seeded.val), (TEST, seeded.test)):
            sides[np.isin(rows, part.rows.numpy())] = side
        if not self.moves:
            return sides
        with explained("The artifact's record of its split is damaged", "Copy or make it again."):
            inflated = zlib.decompressobj().decompress(base64.b64decode(self.moves), len(sides))
            moves = np.frombuffer(inflated, np.uint8).reshape(sides.shape)
        return np.where(moves == UNMOVED, sides, moves)

    def _with_sides(self, data: Data, sides: np.ndarray) -> Self:
        seeded = self.model_copy(update={"moves": ""})._sides(data)
        moves = np.where(sides == seeded, UNMOVED, sides).astype(np.uint8)
        packed = base64.b64encode(zlib.compress(moves.tobytes())).decode()
        return self.model_copy(update={"moves": packed if moves.any() else ""})

    def _seeded(self, data: Data) -> Splits:
        if self.distinct and data.reading:
            return _split_distinct(data.main, data.reading.undersampling, self)
        rest, test = hold_out(data.main, self.test, self.seed)
        train, val = hold_out(rest, self.val, self.seed)
        return Splits(train, val, test)


def split(data: Data, record: SplitRecord) -> Splits:
    """Split the data: its own validation and test parts where it has them, else those that the record holds out."""
    held = record.apply(data)
    train, val, test = held.train, data.val or held.val, data.test or held.test
    if not test and record.test:
        raise PrunelabError(f"{data.source} has too few distinct rows to hold any out. Give more, or `--split rows`.")
    if not test and held.val:
        warn("The model was trained on this data without a test split, so its validation split stands in.")
        test, val = held.val, data.val or held.test
    if not test:
        raise PrunelabError(
            f"The model was trained on all of {data.source}, so none of it can serve as a test split. "
            "Name separate data with `--test`."
        )
    if not val and len(train) > 1:
        train, val = hold_out(train, max(1, round(VAL_SHARE * len(train))), record.seed)
    return Splits(train, val, test)


def hold_out(samples: Samples, count: int, seed: int) -> tuple[Samples, Samples]:
    """Return (the rest, `count` samples): stratified, or plainly random if `count` is below the number of classes."""
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    order = np.random.RandomState(seed).permutation(len(samples))
    labels = samples.labels.numpy()[order]
    classes, sizes = np.unique(labels, return_counts=True)
    if count >= len(classes):
        # Each class is spread evenly over (0, 1), so every prefix has the classes in proportion.
        place = np.empty(len(samples))
        for label, size in zip(classes, sizes, strict=True):
            place[labels == label] = (np.arange(size) + 0.5) / size
        order = order[np.argsort(place, kind="stable")]
    return samples.subset(np.sort(order[count:])), samples.subset(np.sort(order[:count]))


def _split_distinct(samples: Samples, undersampling: tuple[int, np.ndarray] | None, record: SplitRecord) -> Splits:
    """Split by class, with identical rows on one side. Undersampling spares the test split."""
    identities = cast(RowStore, samples.store).identities()[samples.rows.numpy()]
    labels = samples.labels.numpy()
    test_share = record.test / len(samples)
    test_sizes = undersampling[1] if undersampling and record.test else np.bincount(labels) * test_share
    in_test = _hold_out_duplicates(identities, labels, test_sizes, record.seed, each_class=record.test > 0)
    rest = (~in_test).nonzero()[0]
    if undersampling:
        rest = rest[np.random.RandomState(record.seed).permutation(len(rest))]
        rest = np.sort(np.concatenate([rest[labels[rest] == c][: undersampling[0]] for c in np.unique(labels)]))
    val_sizes = np.bincount(labels[rest]) * record.val / (len(samples) - record.test)
    in_val = _hold_out_duplicates(identities[rest], labels[rest], val_sizes, record.seed, each_class=False)
    return Splits(samples.subset(rest[~in_val]), samples.subset(rest[in_val]), samples.subset(in_test.nonzero()[0]))


def _hold_out_duplicates(
    identities: np.ndarray, labels: np.ndarray, wanted: np.ndarray, seed: int, each_class: bool
) -> np.ndarray:
    """Return a mask of the rows to hold out: whole sets of identical rows, until class c has about `wanted[c]`.

    A set counts for the class of its first row. No class gives up its last set; with `each_class`, every class
    that has two gives up one.
    """
    _, first, set_of, sizes = np.unique(identities, return_index=True, return_inverse=True, return_counts=True)
    order = np.random.RandomState(seed).permutation(len(sizes))
    held = np.zeros(len(sizes), bool)
    for label in np.unique(labels):
        sets = order[labels[first[order]] == label]
        room, taken = wanted[label], []
        for each, size in zip(sets.tolist(), sizes[sets].tolist(), strict=True):
            if size < 2 * room and size <= room + wanted[label] / 4 + 1:
                taken.append(each)
                room -= size
        if each_class and not taken and len(sets):
            taken = [sets[sizes[sets].argmin()]]
        held[taken[: len(sets) - 1]] = True
    rows: np.ndarray = held[set_of]
    return rows
