"""From the labels as written to classes, and how many rows of each class to keep."""

import math
import unicodedata
from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from fractions import Fraction

import numpy as np

from prunelab.data.dataset import class_key
from prunelab.data.tables.options import LATEST_RULES, Rules, TableOptions

MOST_TEST_ROWS = 100_000


def class_names(
    counts: Mapping[str | None, int], groups: Mapping[str, tuple[str, ...]], rules: Rules = LATEST_RULES
) -> dict[str | None, str]:
    """Map each label to its class. Spellings with one `class_key` are one class.

    A blank label has no class, unless a group has the empty pattern.
    """
    key_of = _unfolded_key if rules == 1 else class_key
    spellings: Counter[str] = Counter()
    for label, count in counts.items():
        spellings[(label or "").strip()] += count
    usual: dict[str, str] = {}
    for spelling in sorted(spellings, key=lambda text: (-spellings[text], text)):
        usual.setdefault(key_of(spelling), spelling)
    usual |= {key_of(name): name for name in groups}

    def class_of(key: str) -> str | None:
        if not key:
            return next((name for name, patterns in groups.items() if "" in patterns), None)
        matching = (name for name, patterns in groups.items() if any(fnmatchcase(key, key_of(p)) for p in patterns))
        return next(matching, usual[key])

    classes = {label: class_of(key_of(label or "")) for label in counts}
    return {label: name for label, name in classes.items() if name is not None}


def _unfolded_key(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()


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
