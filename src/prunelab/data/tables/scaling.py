"""Preprocessing for packets and for tables, with logarithmic scaling for columns with heavy tails."""

import math
import unicodedata
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field, FiniteFloat, model_validator
from torch import Tensor

from prunelab.data.stored import StoredSettings
from prunelab.data.tables.options import column_key, folded
from prunelab.support.errors import unknown

# Logarithmic scaling for columns with heavy tails.
#
# A value stays as it is up to its column's knee, a power of two. Beyond that, each doubling adds one knee, along a
# straight line. That is how a float's own bits grow, so C needs one comparison and no logarithm for it.
#
# >>> compressed(torch.tensor([0.5, 4, 8, 12, 16, -1024]), torch.tensor(4.0)).tolist()
# [0.5, 4.0, 8.0, 10.0, 12.0, -36.0]

# The exponents that a knee may have, and one that no value reaches.
LOWEST_KNEE, HIGHEST_KNEE, NO_KNEE = -40, 100, 127
# A tail is heavy if it reaches so many times the median size of the values that are not zero.
HEAVY = 16
# This share of those values lies below the knee, at most.
BELOW_KNEE = 0.05


def knee_of(values: np.ndarray) -> int | None:
    """Return the exponent of the knee for a column's finite values, or None if its tail is not heavy."""
    sizes = np.abs(values[values != 0])
    if not len(sizes) or sizes.max() < HEAVY * np.median(sizes):
        return None
    return min(max(math.floor(math.log2(np.quantile(sizes, BELOW_KNEE))), LOWEST_KNEE), HIGHEST_KNEE)


def compressed(values: Tensor, knees: Tensor) -> Tensor:
    sizes = torch.maximum(values.abs(), knees)
    # A logarithm that is rounded across a whole number does no harm: the two lines meet there.
    octaves = (sizes.log2().floor()).clamp(max=NO_KNEE)
    beyond = knees * (octaves - knees.log2().round() + sizes / 2**octaves)
    return torch.where(values.abs() > knees, torch.where(values < 0, -beyond, beyond), values)


def expanded(values: Tensor, knees: Tensor) -> Tensor:
    """Invert `compressed`."""
    steps = (values.abs() / knees).clamp(min=1)
    octaves = steps.floor() - 1
    return torch.where(steps > 1, values.sign() * knees * (steps - octaves) * 2**octaves, values)


# Preprocessing for packets and for tables. Both are fitted on the training split.

# The deviation of a feature that was constant in training. It makes any value scale to 0, in every export too.
IGNORED = 1e30
HEADER_FEATURES = 15
PAYLOAD_BYTES = 1500
PACKET_FEATURES = HEADER_FEATURES + PAYLOAD_BYTES
# What `--drop` and `--use` can name, and the features that each name stands for.
PACKET_FIELDS = {
    "sport": range(1),
    "dsport": range(1, 2),
    "sttl": range(2, 3),
    "total_len": range(3, 4),
    "srcip": range(4, 8),
    "dstip": range(8, 12),
    "protocol_m": range(12, 15),
    "payload": range(HEADER_FEATURES, PACKET_FEATURES),
    "ports": range(2),
    "addresses": range(4, 12),
    "stime": range(0),
}


def kept_features(drop: tuple[str, ...]) -> np.ndarray:
    kept = np.ones(PACKET_FEATURES, bool)
    for name in drop:
        if name not in PACKET_FIELDS:
            raise unknown("packet field in `--drop`:", name, PACKET_FIELDS)
        kept[list(PACKET_FIELDS[name])] = False
    return kept.nonzero()[0]


class _Standardised(StoredSettings):
    mean: tuple[FiniteFloat, ...] = Field(min_length=1)
    std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.mean),)

    @cached_property
    def _moments(self) -> Tensor:
        return torch.tensor([self.mean, self.std])

    def _scaled(self, features: Tensor) -> Tensor:
        mean, std = self._moments.to(features.device).unbind()
        return (features - mean) / std

    def describe(self) -> str:
        return f"a mean and std for each of {len(self.mean):,} features"

    def __eq__(self, other: object) -> bool:
        # pydantic's own comparison would reach the cached tensors.
        return isinstance(other, _Standardised) and self.model_dump() == other.model_dump()


class PacketPreprocessing(_Standardised):
    """The scaling of a packet's 1,515 raw features: those in `drop` are left out, and the rest are standardised."""

    newer_fields = ("ipv4_only",)
    kind: Literal["packets"] = "packets"
    drop: tuple[str, ...] = ()
    ipv4_only: bool = Field(True, repr=False)  # frames of IPv6, PPPoE and MPLS are skipped

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not len(self.mean) == len(self.std) == len(kept_features(self.drop)):
            raise ValueError("there must be a mean and a std for each feature")
        return self

    def feature_names(self) -> list[str]:
        """Return the names of the features that are kept."""
        addresses = [f"{end}[{byte}]" for end in ("srcip", "dstip") for byte in range(4)]
        protocols = [f"protocol_m={name}" for name in ("tcp", "udp", "other")]
        header = ["sport", "dsport", "sttl", "total_len", *addresses, *protocols]
        names = header + [f"payload[{byte}]" for byte in range(PAYLOAD_BYTES)]
        return [names[feature] for feature in kept_features(self.drop)]

    @cached_property
    def _kept(self) -> Tensor:
        return torch.from_numpy(kept_features(self.drop))

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._scaled(inputs[:, self._kept] if self.drop else inputs)


def category_key(category: str) -> str:
    return unicodedata.normalize("NFC", folded(category))


class Column(StoredSettings):
    """A table's column: a number, whose infinities become `low` and `high`, or one-hot `categories`."""

    newer_fields = ("cased", "knee", "spellings")
    name: str
    categories: tuple[str, ...] | None = None
    low: FiniteFloat = 0.0
    high: FiniteFloat = 1.0
    cased: bool = Field(False, repr=False)  # if not, the categories are in lower case
    knee: int | None = Field(None, ge=LOWEST_KNEE, le=HIGHEST_KNEE, repr=False)  # logarithmic beyond 2^knee
    # The column's name and then its categories, as the training data spells them, if that is not as above.
    spellings: tuple[str, ...] = Field((), repr=False)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.spellings and len(self.spellings) != 1 + len(self.categories or ()):
            raise ValueError("there must be a spelling for the name and for each category")
        if self.name != column_key(self.name):
            # A key that was stored by the first rules may have full-width letters.
            vars(self).update(name=column_key(self.name), spellings=(self.name, *(self.categories or ())))
        return self

    def feature_names(self) -> list[str]:
        name, *categories = self.spellings or (self.name, *(self.categories or ()))
        return [name] if self.categories is None else [f"{name}={category}" for category in categories]

    @cached_property
    def places(self) -> dict[str, int]:
        return {category: place for place, category in enumerate(self.categories or ())}

    def place(self, category: str) -> int:
        """Return a category's index, or -1 for an unknown one. Its accents and widths may be written another way."""
        if category in self.places:
            return self.places[category]
        composed = unicodedata.normalize("NFC", category)
        return self.places.get(composed, self.places.get(category_key(category), -1))

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


class TablePreprocessing(_Standardised):
    """The scaling of a table's features: heavy tails are compressed, all are standardised, and NaN becomes the mean."""

    kind: Literal["table"] = "table"
    columns: tuple[Column, ...]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not len(self.mean) == len(self.std) == sum(column.width for column in self.columns):
            raise ValueError("there must be a mean and a std for each feature")
        # An artifact may have a deviation of 1 for a constant, which then swamps the others once it changes.
        constant = [column.low == column.high for column in self.columns for _ in range(column.width)]
        vars(self)["std"] = tuple(IGNORED if each else std for each, std in zip(constant, self.std, strict=True))
        return self

    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.feature_names()]

    @cached_property
    def bounds(self) -> Tensor:
        return torch.tensor([(column.low, column.high) for column in self.columns for _ in range(column.width)]).T

    @cached_property
    def knees(self) -> Tensor | None:
        """The knee of each feature, or None if no column has one."""
        exponents = [NO_KNEE if each.knee is None else each.knee for each in self.columns for _ in range(each.width)]
        return torch.tensor([2.0**each for each in exponents]) if min(exponents) < NO_KNEE else None

    def __call__(self, inputs: Tensor) -> Tensor:
        low, high = self.bounds.to(inputs.device)
        finite = inputs.where(~inputs.isinf(), inputs.clamp(low, high))
        if self.knees is not None:
            # Most features of a wide table are categories.
            knees = self.knees.to(inputs.device)
            heavy = (knees < 2.0**NO_KNEE).nonzero()[:, 0]
            finite = finite.to(knees.dtype).index_copy(1, heavy, compressed(finite[:, heavy].float(), knees[heavy]))
        return self._scaled(finite).nan_to_num(0.0)
