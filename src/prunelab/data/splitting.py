"""Seeded splits. An artifact stores a `SplitRecord`, so what a record gives must never change."""

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from prunelab.data.dataset import Data, Splits
from prunelab.data.samples import Samples
from prunelab.errors import PrunelabError

TEST_SHARE = 0.2
VAL_SHARE = 0.1
MOST_VAL_SAMPLES = 5000


class SplitRecord(BaseModel):
    """How many samples were held out of the main part of the data with this fingerprint."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    fingerprint: str
    seed: int = Field(ge=0, lt=2**32)
    test: int = Field(ge=0)
    val: int = Field(ge=0)

    @classmethod
    def plan(cls, data: Data, fingerprint: str, seed: int) -> "SplitRecord":
        test = 0 if data.test else max(1, round(TEST_SHARE * len(data.main)))
        val = 0 if data.val else min(max(1, round(VAL_SHARE * (len(data.main) - test))), MOST_VAL_SAMPLES)
        if len(data.main) - test - val < 2:
            raise PrunelabError(
                f"{data.source} has {len(data.main)} samples, too few to split for training and testing."
            )
        return cls(fingerprint=fingerprint, seed=seed, test=test, val=val)

    def apply(self, samples: Samples) -> Splits:
        rest, test = hold_out(samples, self.test, self.seed)
        train, val = hold_out(rest, self.val, self.seed)
        return Splits(train, val, test)


def split(data: Data, record: SplitRecord) -> Splits:
    """The data's own validation and test parts where it has them, else those that the record holds out."""
    held = record.apply(data.main)
    train, val, test = held.train, data.val or held.val, data.test or held.test
    if not test:
        raise PrunelabError(
            f"The model was trained on all of {data.source}, so none of it can serve as a test split. "
            "Name separate data with --test."
        )
    if not val:
        train, val = hold_out(train, max(1, round(VAL_SHARE * len(train))), record.seed)
    return Splits(train, val, test)


def hold_out(samples: Samples, count: int, seed: int) -> tuple[Samples, Samples]:
    """(the rest, `count` samples): stratified, or plainly random where classes are too small for that."""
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
