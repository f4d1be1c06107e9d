"""From the labels as written to classes, and how many rows of each class to keep."""

import math
from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from fractions import Fraction

import numpy as np

from prunelab.data.dataset import class_key
from prunelab.data.tables.options import TableOptions

MOST_TEST_ROWS = 100_000


def class_names(counts: Mapping[str | None, int], groups: Mapping[str, tuple[str, ...]]) -> dict[str | None, str]:
    """Map each label that is not blank to its class. Spellings that differ in case or outer spaces are one class."""
    spellings: Counter[str] = Counter()
    for label, count in counts.items():
        spellings[(label or "").strip()] += count
    usual: dict[str, str] = {}
    for spelling in sorted(spellings, key=lambda text: (-spellings[text], text)):
        usual.setdefault(class_key(spelling), spelling)
    usual |= {class_key(name): name for name in groups}

    def class_of(key: str) -> str:
        matching = (name for name, patterns in groups.items() if any(fnmatchcase(key, class_key(p)) for p in patterns))
        return next(matching, usual[key])

    return {label: class_of(class_key(label)) for label in counts if label and label.strip()}


def in_order(names: set[str]) -> tuple[str, ...]:
    numeric = all(name.lstrip("-").isdecimal() for name in names)
    return tuple(sorted(names, key=int) if numeric else sorted(names, key=str.casefold))


def class_cap(options: TableOptions, sizes: np.ndarray) -> int | None:
    if options.undersample is None:
        return None
    if options.undersample.endswith("x"):
        return math.floor(Fraction(options.undersample[:-1]) * int(sizes.min()))
    return int(options.undersample)


def natural_test_sizes(sizes: np.ndarray, share: float) -> np.ndarray:
    """Return each class's rows in a test split at the natural class mix, capped in total to bound memory."""
    counts: np.ndarray = np.maximum(np.round(sizes * min(share, MOST_TEST_ROWS / sizes.sum())), 1).astype(np.int64)
    return counts
