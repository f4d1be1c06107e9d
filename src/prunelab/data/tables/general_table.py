"""Any other table: each column is numbers or categories."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from prunelab.console import warn
from prunelab.data.tables.chunks import Chunk, dictionary_of
from prunelab.data.tables.columns import ColumnStore
from prunelab.data.tables.options import TableOptions
from prunelab.data.tables.table_file import NO_NUMBER, TableFile
from prunelab.errors import PrunelabError, listing

# Digits with commas, spaces, a currency or a percent sign: meant as a number, and not one as it stands.
NUMBER_LIKE = r"[-−+($€£]*\s?\d+([,\s\xa0\x{202f}''’]\d+|\.\d{3},\d+)*(\.\d+)?(e[-+]?\d+)?\s?[%$€£)]?"
WITH_UNIT = r"-?\d+([.,]\d+)?\s?[a-zµ°/]{1,6}"


class GeneralTable:
    """A source of rows whose columns are numbers or categories, as a first pass over the whole file decides.

    With `only`, no other column is read. Columns go to DuckDB as one list, since it is slow to plan thousands.
    """

    def __init__(
        self, table: TableFile, label: str | None, options: TableOptions, only: Collection[str] | None = None
    ) -> None:
        self._table, self._decimal_comma = table, options.decimal_comma and not table.typed and not table.kind
        self._label = "NULL::VARCHAR" if label is None else table.columns[label]
        usable = table.columns.keys() - {label, *options.drop}
        self.features = sorted(name for name in usable if only is None or name in only)
        if not self.features:
            remedy = f" The model reads {listing(sorted(only))}." if only else ""
            raise PrunelabError(f"{table.path} has no columns left to use as features.{remedy}")
        undecided = [name for name in self.features if name not in options.categorical]
        self.categorical = tuple(sorted({*options.categorical, *self._text_columns(undecided)}))

    def label_counts(self) -> Counter[str | None]:
        return self._table.value_counts(self._label)

    def chunks(self) -> Iterator[Chunk]:
        textual, numeric = ([n for n in self.features if (n in self.categorical) == kind] for kind in (True, False))
        lists = [(textual, _text("x")), (textual, "trim(coalesce(x, ''))"), (numeric, self._number("x"))]
        expressions = [f"list_transform({self._listed(names)}, lambda x: {each})" for names, each in lists]
        missing, infinite = Counter[str](), Counter[str]()
        for first, batch in self._table.chunks([*expressions, self._label]):
            lowered, spelt = (_texts(batch[place].flatten(), textual, len(batch)) for place in (0, 1))
            with np.errstate(over="ignore"):
                values = batch[2].flatten().to_numpy(zero_copy_only=False).astype(np.float32).reshape(len(batch), -1)
            columns = lowered | dict(zip(numeric, values.T.copy(), strict=True))
            missing.update({name: int((each == "").sum()) for name, each in lowered.items()})
            missing.update(dict(zip(numeric, np.isnan(values).sum(0).tolist(), strict=True)))
            infinite.update(dict(zip(numeric, np.isinf(values).sum(0).tolist(), strict=True)))
            store = ColumnStore(str(self._table.path), dict(sorted(columns.items())), spelt)
            yield Chunk(store, self._table.path, np.arange(first, first + len(batch)), *dictionary_of(batch[3]))
        for counts, kind, treatment in (
            (+missing, "missing", "a number becomes its column's mean, and an empty category is one of its own"),
            (+infinite, "infinite", "each becomes its column's largest or smallest finite value"),
        ):
            if counts:
                where = listing(self._table.names[name] for name in sorted(counts))
                warn(f"{self._table.path} has {counts.total():,} {kind} values, in {where}: {treatment}.")

    def _listed(self, names: list[str]) -> str:
        return f"[{', '.join(self._table.columns[name] for name in names)}]::VARCHAR[]"

    def _number(self, text: str) -> str:
        if self._decimal_comma:
            # Only a comma shows that the dots before it mark thousands. A dot alone is refused, as a word.
            comma = f"replace(replace({text}, '.', ''), ',', '.')"
            text = f"CASE WHEN contains({text}, ',') THEN {comma} WHEN NOT contains({text}, '.') THEN {text} END"
        return f"try_cast({text} AS DOUBLE)"

    def _is_word(self, text: str) -> str:
        return f"CASE WHEN {self._number(text)} IS NULL THEN {_text(text)} NOT IN {NO_NUMBER} ELSE false END"

    def _text_columns(self, names: list[str]) -> list[str]:
        """Return the columns of categories. One that is mostly numbers never is: a stray word in it is an error."""
        patterns = (f"regexp_full_match({_text('x')}, '{pattern}')" for pattern in (NUMBER_LIKE, WITH_UNIT))
        is_word = self._is_word("x")
        word_counts = [f"count(CASE WHEN {is_word} THEN nullif({each}, false) END)" for each in ("true", *patterns)]
        totals = self._table.by_cell(self._listed(names), len(names), [f"count({self._number('x')})", *word_counts])
        with_words = {names[place]: found for place, *found in sorted(totals) if found[1]}
        doubtful = []
        for name, (numbers, words, number_like, with_unit) in with_words.items():
            if numbers + number_like >= words - number_like:
                raise PrunelabError(self._stray_word(name))
            if numbers + number_like or with_unit > words / 2:
                doubtful.append(name)
        if doubtful:
            warn(
                f"{self._table.path}: in {listing(self._table.names[name] for name in doubtful)}, numbers stand among "
                f"words, and all are read as categories. If that is right, add `--categorical {','.join(doubtful)}`."
            )
        return list(with_words)

    def _stray_word(self, name: str) -> str:
        chunks = self._table.chunks([self._is_word(self._table.columns[name]), self._table.columns[name]])
        row, text = next(
            (first + place, batch[1][place].as_py())
            for first, batch in chunks
            if (place := batch[0].index(True).as_py()) >= 0
        )
        comma = "If that comma is a decimal mark, add `--decimal-comma`. " if "," in text else ""
        if self._decimal_comma:
            comma = "With `--decimal-comma`, a dot alone is ambiguous. " if "." in text else ""
        return (
            f"{self._table.path}, row {row}: {self._table.names[name]} is {text!r}, in a column of numbers. {comma}"
            f"Correct it, or use `--categorical {name}` or `--drop {name}`."
        )


def _text(text: str) -> str:
    return f"lower(trim(coalesce({text}, '')))"


def _texts(cells: Any, names: list[str], rows: int) -> dict[str, np.ndarray]:
    """Return the texts by column, from an Arrow array of all the cells, row after row."""
    texts, codes = dictionary_of(cells)
    return dict(zip(names, np.array(texts, object)[codes].reshape(rows, -1).T, strict=True))
