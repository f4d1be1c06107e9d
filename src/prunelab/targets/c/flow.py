"""A table's row as a C struct with a field for each column, from which the C makes the model's inputs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prunelab.data.tables.scaling import Column, TablePreprocessing
from prunelab.targets.c.literals import Array

# The keywords of C23 and C++20, and the macros in lower case that the C library and compilers define.
RESERVED = frozenset(
    re.findall(
        r"\w+",
        """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
        co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue
        decltype default delete do double dynamic_cast else enum errno explicit export extern false far float for
        friend goto i386 if imaginary inline int interface linux long mutable namespace near new noexcept noreturn not
        not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return
        short signed sizeof small static static_assert static_cast stderr stdin stdout struct switch template this
        thread_local throw true try typedef typeid typename typeof typeof_unqual union unix unsigned using virtual void
        volatile wchar_t while xor xor_eq""",
    )
)
WIDEST_POINTER = 8


@dataclass(frozen=True)
class Field:
    name: str
    column: Column
    is_read: bool

    @property
    def is_text(self) -> bool:
        return self.column.categories is not None

    @property
    def title(self) -> str:
        """The column's name as the training data spells it."""
        return next(iter(self.column.spellings), self.column.name)

    def category(self, place: int) -> bytes:
        """Return a category as the C compares it: as it is usually spelt, and as a rule with A to Z in lower case."""
        spelt = (self.column.spellings[1:] or self.column.categories or ())[place].encode(errors="replace")
        return spelt if self.column.cased else spelt.lower()


@dataclass(frozen=True)
class Flow:
    """The struct's `fields`, and for each input that the model reads, its field and its index within that.

    The fields that are read come first: numbers, then texts in any letter case, then the others. So a field's offset
    tells the C its kind.
    """

    fields: list[Field]
    inputs: list[tuple[Field, int]]

    @classmethod
    def of(cls, preprocessing: TablePreprocessing, places: Sequence[int]) -> "Flow":
        """`places` are the indices of the features that the model reads."""
        columns = preprocessing.columns
        features = [(number, place) for number, column in enumerate(columns) for place in range(column.width)]
        read = {features[place][0] for place in places}
        names = identifiers([column.name for column in columns])
        fields = [Field(names[number], column, number in read) for number, column in enumerate(columns)]
        inputs = [(fields[number], place) for number, place in (features[each] for each in places)]
        return cls(sorted(fields, key=lambda each: (not each.is_read, each.is_text, each.column.cased)), inputs)

    @property
    def texts(self) -> list[Field]:
        return [each for each in self.fields if each.is_read and each.is_text]

    @property
    def cased(self) -> list[Field]:
        return [each for each in self.texts if each.column.cased]

    @property
    def offset_type(self) -> np.dtype:
        size = sum(WIDEST_POINTER if each.is_text else 4 for each in self.fields if each.is_read)
        return np.min_scalar_type(size)

    @property
    def categories(self) -> Array:
        """The categories of the inputs, in their order, each with a zero after it."""
        content = b"".join(field.category(place) + b"\0" for field, place in self.inputs if field.is_text)
        return Array("flow_categories", np.frombuffer(content, np.uint8))

    @property
    def constant_bytes(self) -> int:
        return self.categories.values.nbytes + self.offset_type.itemsize * len(self.inputs)


def identifiers(keys: Sequence[str]) -> list[str]:
    """Return a different name in C for each column's key.

    >>> identifiers(["id.orig_p", "flow_bytes/s", "class", "2nd", "größe", "速度", "a.b", "a_b"])
    ['id_orig_p', 'flow_bytes_s', 'class_', 'column_2nd', 'gr_e', 'column', 'a_b_2', 'a_b']
    """
    # A key that is a name already keeps it.
    names = {key: key for key in keys if _identifier(key) == key}
    taken = set(names)
    for key in (each for each in keys if each not in names):
        name = stem = _identifier(key)
        count = 1
        while name in taken:
            count += 1
            name = f"{stem.rstrip('_')}_{count}"
        names[key] = name
        taken.add(name)
    return [names[key] for key in keys]


def _identifier(key: str) -> str:
    name = "_".join(re.findall("[a-z0-9]+", key))
    if not name[:1].isalpha():
        return f"column_{name}".rstrip("_")
    return f"{name}_" if name in RESERVED else name
