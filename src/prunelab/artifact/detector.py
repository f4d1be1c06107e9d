"""What makes a classifier a detector: its benign classes, its threshold, and the traffic that it knows."""

from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, model_validator

from prunelab.data import Feed
from prunelab.data.feed import raw_features

Rate = Annotated[float, Field(gt=0, lt=1)]
BENIGN = ("benign", "normal")
# A value falls in one of 2^BIN_BITS bins, by Knuth's multiplicative hash.
BIN_BITS, HASH = 6, 2654435761
SIGN, INFINITY = 0x80000000, 0x7F800000


def benign_among(classes: Sequence[str], names: Sequence[str] = ()) -> list[int]:
    """Return the indices of the classes with these names, or by default with the usual names for benign traffic."""
    if names:
        return [number for number, name in enumerate(classes) if name in names]
    return [number for number, name in enumerate(classes) if name.casefold() in BENIGN]


def float_bits(values: np.ndarray) -> np.ndarray:
    """Return the bits of float32 values as integers, with one pattern for both zeros and one for every NaN."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    size = bits & np.uint32(SIGN - 1)
    return np.where(size > INFINITY, np.uint32(SIGN - 1), np.where(size > 0, bits, np.uint32(0)))


def bins_of(values: np.ndarray, shifts: tuple[int, ...]) -> np.ndarray:
    """Return each value's bin: the hash of its bits without the lowest `shifts`."""
    keys = float_bits(values) >> np.array(shifts, np.uint32)
    return np.asarray(keys * np.uint32(HASH) >> np.uint32(32 - BIN_BITS), np.uint64)


def exponents_of(values: np.ndarray) -> np.ndarray:
    """Return the biased float32 exponent of each value, and 0 for what is not finite."""
    return np.where(np.isfinite(values), float_bits(values) >> np.uint32(23) & np.uint32(255), 0)


class Familiar(BaseModel, frozen=True, extra="forbid"):
    """A novelty detector: the values that some inputs had in training, for each class that the model predicted.

    A value is new if `bins_of` puts it in a bin that was not seen, or if its exponent is above its input's `reach`.
    """

    rate: Rate
    # The indices of the watched inputs among an export's. `seen` is (classes, places) bit masks of bins, in hex.
    places: tuple[Annotated[int, Field(ge=0, lt=2**31)], ...] = Field(min_length=1, max_length=255)
    shifts: tuple[Annotated[int, Field(ge=0, le=31)], ...]
    reach: tuple[Annotated[int, Field(ge=0, le=255)], ...]
    seen: tuple[tuple[Annotated[str, Field(pattern=r"^[0-9a-f]{1,16}$")], ...], ...] = Field(min_length=1)
    most_new: int = Field(ge=0, le=255)  # a row with more new values is unfamiliar

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(len(each) != len(self.places) for each in (self.shifts, self.reach, *self.seen)):
            raise ValueError("there must be a shift, a reach and a mask of each class, for each place")
        return self

    @property
    def masks(self) -> np.ndarray:
        return np.array([[int(mask, 16) for mask in row] for row in self.seen], "<u8")

    def new_values(self, values: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Count the new values in each row of `values`, which is (rows, places), given its `predicted` class."""
        known = self.masks[predicted] >> bins_of(values, self.shifts) & np.uint64(1)
        counts: np.ndarray = ((known == 0) | (exponents_of(values) > self.reach)).sum(1)
        return counts

    def new_values_in(self, feed: Feed, predicted: np.ndarray) -> np.ndarray:
        return self.new_values(raw_features(feed, self.places), predicted)


class Detector(BaseModel, frozen=True, extra="forbid"):
    """An intrusion detector's settings. With `false_alarms`, an attack must lead every `benign` class by `threshold`.

    The threshold is in logits, and is part of the model's last bias, so the argmax is the verdict in every export too.
    """

    benign: tuple[str, ...] = ()
    false_alarms: Rate | None = None
    threshold: FiniteFloat = 0.0
    familiar: Familiar | None = None
    # Where the rates were set: the fingerprint of separate validation data, or "" for rows held out of the training
    # data. None if that was not recorded.
    site: str | None = None

    @property
    def has_rate(self) -> bool:
        return bool(self.false_alarms or self.familiar)
