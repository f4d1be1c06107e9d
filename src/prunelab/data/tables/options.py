"""How a table is to be read, labelled, sampled and split."""

import codecs
import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, field_validator

from prunelab.data.stored import BackwardCompatible


def column_key(name: str) -> str:
    """Normalise a column name, so that letter case, and spaces or underscores, make no difference."""
    return re.sub(r"[\s_]+", "_", name.strip()).casefold()


# Those that an artifact of format 1 can name.
FIRST_ENCODINGS = ("utf-8", "utf-16", "latin-1")


class TableOptions(BackwardCompatible):
    """The keyword arguments of `load_data`. Those left unset are taken from an artifact, if there is one."""

    newer_fields = ("text", "ipv4_only")
    label: str | None = None
    text: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    decimal_comma: bool = False
    encoding: str = "utf-8"
    header: bool = True
    columns: tuple[str, ...] = ()
    group: dict[str, tuple[str, ...]] = Field({})
    undersample: str | None = None
    split: Literal["distinct", "rows"] = "distinct"
    seed: int = Field(0, ge=0, lt=2**32)
    ipv4_only: bool = Field(False, repr=False)

    @field_validator("drop", "categorical", mode="before")
    @classmethod
    def _columns(cls, value: Any) -> Any:
        return tuple(sorted({column_key(name) for name in _items(value) if name.strip()}))

    @field_validator("encoding")
    @classmethod
    def _codec(cls, value: str) -> str:
        try:
            "".encode(value)
        except (LookupError, UnicodeError):
            raise ValueError("Python has no such text encoding. Try cp1252, latin-1, utf-16 or utf-16-be") from None
        name = codecs.lookup(value).name
        return {"iso8859-1": "latin-1", "utf-8-sig": "utf-8"}.get(name, name)

    @field_validator("columns", mode="before")
    @classmethod
    def _in_order(cls, value: Any) -> Any:
        return tuple(_items(value))

    @field_validator("text", mode="before")
    @classmethod
    def _texts(cls, value: Any) -> Any:
        return tuple(column_key(name) for name in _items(value) if name)

    @field_validator("label")
    @classmethod
    def _column(cls, value: str | None) -> str | None:
        return value and column_key(value)

    @field_validator("group", mode="before")
    @classmethod
    def _groups(cls, value: Any) -> Any:
        """Parse "Flood=*Flood,Slowloris", or "Flood" for every label with that word in it."""
        if isinstance(value, Mapping):
            return {name: tuple(_items(patterns)) for name, patterns in value.items()}
        groups: dict[str, tuple[str, ...]] = {}
        for text in [value] if isinstance(value, str) else value:
            names, equals, patterns = text.partition("=")
            for name in [names.strip()] if equals else _items(names):
                groups[name] = (*groups.get(name, ()), *(_items(patterns) if equals else [f"*{name}*"]))
        return groups

    @field_validator("undersample", mode="before")
    @classmethod
    def _cap_or_multiple(cls, value: Any) -> Any:
        text = None if value is None else re.sub("[_, ]", "", str(value).lower())
        if text is not None and not re.fullmatch(r"[1-9]\d*((\.\d+)?x)?", text):
            raise ValueError("give the most rows for a class, as in 5800, or a multiple of the smallest, as in 10x")
        return text

    @property
    def has_header(self) -> bool:
        return self.header and not self.columns

    def spelling(self) -> "TableOptions":
        """Return the options for reading another file that was saved alike: encoding, header and decimal mark."""
        return TableOptions(**self.model_dump(include={"decimal_comma", "encoding", "header", "columns"}))

    def over(self, earlier: "TableOptions") -> "TableOptions":
        """Return these options, merged with what an `earlier` reading says of the columns and labels."""
        meaning = {
            "label": self.label or earlier.label,
            "ipv4_only": earlier.ipv4_only or self.ipv4_only,
            "drop": earlier.drop + self.drop,
            "categorical": earlier.categorical + self.categorical,
            "group": {n: earlier.group.get(n, ()) + self.group.get(n, ()) for n in earlier.group | self.group},
        }
        return TableOptions(**self.model_dump() | meaning)


def _items(value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    return [item.strip() for text in texts for item in str(text).split(",")]
