"""How a table is to be read, labelled, sampled and split."""

import codecs
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, Literal, Self, TypeAlias

from pydantic import Field, field_validator, model_validator

from prunelab.data.stored import StoredSettings

# The kinds of column that are no features unless `use` asks for them.
NonFeature: TypeAlias = Literal["times", "addresses", "ids"]
# The edition of the rules for reading a table. In the first, every column was a feature, a declared type or an empty
# label meant nothing, and no text was `folded`. Models and studies go on reading by the rules that they began with.
Rules: TypeAlias = Literal[1, 2]
LATEST_RULES: Rules = 2

INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]")
# Spaces of other widths, and the full-width and half-width forms. NFKC on all text would also take m² for m2.
OTHER_WIDTHS = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000\uff01-\uffee]+")


def folded(text: str) -> str:
    """Return a text with ordinary spaces and letters in the place of those that only differ in width.

    >>> folded("\\uff24\\uff4f\\uff33\\u00a0Hulk\\u200b")
    'DoS Hulk'
    """
    narrow = OTHER_WIDTHS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), INVISIBLE.sub("", text))
    return narrow.strip()


def column_key(name: str) -> str:
    """Normalise a column name, so that letter case and width, and spaces or underscores, make no difference."""
    return re.sub(r"[\s_]+", "_", folded(name)).casefold()


class TableOptions(StoredSettings):
    """The keyword arguments of `load_data`. Those left unset are taken from an artifact, if there is one."""

    newer_fields = ("text", "ipv4_only", "use", "thousands_comma", "rules", "left_out")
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
    # The keys of stored studies have the repr of the fields above.
    use: tuple[str, ...] = Field((), repr=False)
    thousands_comma: bool = Field(False, repr=False)
    # The first reading settles these two, and later ones follow it.
    rules: Rules = Field(1, repr=False)
    left_out: dict[str, NonFeature] = Field({}, repr=False)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.decimal_comma and self.thousands_comma:
            raise ValueError("give `--decimal-comma` or `--thousands-comma`, not both")
        both = sorted(set(self.use) & set(self.drop))
        if both:
            raise ValueError(f"`--use` and `--drop` both name {both[0]}")
        return self

    @field_validator("drop", "use", "categorical", mode="before")
    @classmethod
    def _columns(cls, value: Any) -> Any:
        return tuple(sorted({column_key(name) for name in comma_separated(value) if name.strip()}))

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
        return tuple(comma_separated(value))

    @field_validator("text", mode="before")
    @classmethod
    def _texts(cls, value: Any) -> Any:
        return tuple(column_key(name) for name in comma_separated(value) if name)

    @field_validator("label")
    @classmethod
    def _column(cls, value: str | None) -> str | None:
        return value and column_key(value)

    @field_validator("group", mode="before")
    @classmethod
    def _groups(cls, value: Any) -> Any:
        """Parse "Flood=*Flood,Slowloris", or "Flood" for every label with that word in it. "Normal=" is no label."""
        if isinstance(value, Mapping):
            return {name: tuple(comma_separated(patterns)) for name, patterns in value.items()}
        groups: dict[str, tuple[str, ...]] = {}
        for text in [value] if isinstance(value, str) else value:
            names, equals, patterns = text.partition("=")
            for name in [names.strip()] if equals else comma_separated(names):
                groups[name] = (*groups.get(name, ()), *(comma_separated(patterns) if equals else [f"*{name}*"]))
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

    @property
    def unused(self) -> tuple[str, ...]:
        """The columns or packet fields that are no features, at the user's wish or by default."""
        return tuple(sorted({*self.drop, *self.left_out}))

    def asks_for(self, column: str, kind: NonFeature) -> bool:
        """Return whether a column is to be a feature although it is of this kind."""
        return bool({column, kind, "all"} & set(self.use)) or column in self.categorical

    def spelling(self) -> "TableOptions":
        """Return the options for reading another file that was saved alike: encoding, header and decimal mark."""
        layout = {"decimal_comma", "thousands_comma", "encoding", "header", "columns"}
        return TableOptions(**self.model_dump(include=layout))

    def over(self, earlier: "TableOptions | None") -> "TableOptions":
        """Return these options, merged with what an `earlier` reading says of the columns and labels."""
        if earlier is None:
            return self if "rules" in self.model_fields_set else self.model_copy(update={"rules": LATEST_RULES})
        groups = earlier.group
        if earlier.rules == 1:
            groups = {name: tuple(filter(None, patterns)) for name, patterns in groups.items()}
        meaning = {
            "label": self.label or earlier.label,
            "ipv4_only": earlier.ipv4_only or self.ipv4_only,
            "drop": earlier.drop + self.drop,
            "categorical": earlier.categorical + self.categorical,
            "group": {name: groups.get(name, ()) + self.group.get(name, ()) for name in groups | self.group},
            "use": set(earlier.use) - set(self.drop),
            "rules": earlier.rules,
            "left_out": earlier.left_out,
        }
        return TableOptions(**self.model_dump() | meaning)


def comma_separated(value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    return [item.strip() for text in texts for item in str(text).split(",")]
