"""Any other table: each column is numbers or categories."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from prunelab.console import warn
from prunelab.data.tables.chunks import Chunk, distinct
from prunelab.data.tables.columns import ColumnStore
from prunelab.data.tables.options import TableOptions
from prunelab.data.tables.table_file import TableFile
from prunelab.errors import PrunelabError, listing

NO_NUMBER = "('', '-', '?', 'na', 'n/a', '#n/a', 'null', 'none')"
# Digits with commas, spaces, a currency or a percent sign: meant as a number, and not one as it stands.
NUMBER_LIKE = r"[-−+($€£]*\s?\d+([,\s\xa0\x{202f}''’]\d+|\.\d{3},\d+)*(\.\d+)?(e[-+]?\d+)?\s?[%$€£)]?"
WITH_UNIT = r"-?\d+([.,]\d+)?\s?[a-zµ°/]{1,6}"


class GeneralTable:
    """`categorical` is settled when it is made, by a pass over the whole file."""

    def __init__(self, table: TableFile, label: str | None, options: TableOptions) -> None:
        self._table, self._decimal_comma = table, options.decimal_comma and not table.typed
        self._label = "NULL::VARCHAR" if label is None else table.columns[label]
        self._features = sorted(table.columns.keys() - {label, *options.drop})
        if not self._features:
            raise PrunelabError(f"{table.path} has no columns left to use as features.")
        open_ = [name for name in self._features if name not in options.categorical]
        self.categorical = tuple(sorted({*options.categorical, *self._text_columns(open_)}))

    def require(self, names: set[str]) -> None:
        self._table.require(sorted(names), "Check --drop and --categorical.")

    def label_counts(self) -> Counter[str | None]:
        return Counter(dict(self._table.summary([self._label, "count(*)"])))

    def chunks(self) -> Iterator[Chunk]:
        expressions = [self._text(n) if n in self.categorical else self._number(n) for n in self._features]
        missing, infinite = Counter[str](), Counter[str]()
        for first, batch in self._table.chunks([*expressions, self._label]):
            columns = {}
            for name, column in zip(self._features, batch.columns, strict=False):
                if name in self.categorical:
                    texts, codes = distinct(column)
                    columns[name] = np.array(texts, object)[codes]
                    missing[name] += int((columns[name] == "").sum())
                else:
                    with np.errstate(over="ignore"):
                        columns[name] = column.to_numpy(zero_copy_only=False).astype(np.float32)
                    missing[name] += int(np.isnan(columns[name]).sum())
                    infinite[name] += int(np.isinf(columns[name]).sum())
            store, numbers = ColumnStore(str(self._table.path), columns), np.arange(first, first + len(batch))
            yield Chunk(store, self._table.path, numbers, *distinct(batch.columns[-1]))
        for counts, kind, treatment in (
            (+missing, "missing", "a number becomes its column's mean, and an empty category is one of its own"),
            (+infinite, "infinite", "each becomes its column's largest or smallest finite value"),
        ):
            if counts:
                where = listing(self._table.names[name] for name in counts)
                warn(f"{self._table.path} has {counts.total():,} {kind} values, in {where}: {treatment}.")

    def _text(self, name: str) -> str:
        return f"lower(trim(coalesce({self._table.columns[name]}, '')))"

    def _number(self, name: str) -> str:
        text = self._table.columns[name]
        if self._decimal_comma:
            # Only a comma shows that the dots before it mark thousands. A dot alone is refused, as a word.
            comma = f"replace(replace({text}, '.', ''), ',', '.')"
            text = f"CASE WHEN contains({text}, ',') THEN {comma} WHEN NOT contains({text}, '.') THEN {text} END"
        return f"try_cast({text} AS DOUBLE)"

    def _is_word(self, name: str) -> str:
        return f"CASE WHEN {self._number(name)} IS NULL THEN {self._text(name)} NOT IN {NO_NUMBER} ELSE false END"

    def _text_columns(self, names: list[str]) -> list[str]:
        """A column that is mostly numbers is never turned into categories: a stray word in it is an error."""
        counts = [f"count({self._number(n)}), count(CASE WHEN {self._is_word(n)} THEN 1 END)" for n in names]
        (totals,) = self._table.summary([*counts, "count(*)"])
        wordy = {n: (totals[2 * i], totals[2 * i + 1]) for i, n in enumerate(names) if totals[2 * i + 1]}
        likeness = [
            f"count(CASE WHEN {self._is_word(n)} AND regexp_full_match({self._text(n)}, '{NUMBER_LIKE}') THEN 1 END)"
            for n in wordy
        ]
        units = [f"count(CASE WHEN regexp_full_match({self._text(n)}, '{WITH_UNIT}') THEN 1 END)" for n in wordy]
        (found,) = self._table.summary([*likeness, *units]) if wordy else [()]
        doubtful = []
        for (name, (numbers, words)), like, measured in zip(wordy.items(), found, found[len(wordy) :], strict=False):
            if numbers + like >= words - like:
                raise PrunelabError(self._stray_word(name))
            if numbers + like or measured > words / 2:
                doubtful.append(name)
        if doubtful:
            warn(
                f"{self._table.path}: in {listing(self._table.names[name] for name in doubtful)}, numbers stand among "
                f"words, and all are read as categories. If that is right, add --categorical {','.join(doubtful)}."
            )
        return list(wordy)

    def _stray_word(self, name: str) -> str:
        chunks = self._table.chunks([self._is_word(name), self._table.columns[name]])
        row, text = next(
            (first + place, batch[1][place].as_py())
            for first, batch in chunks
            if (place := batch[0].index(True).as_py()) >= 0
        )
        comma = "If that comma is a decimal mark, add --decimal-comma. " if "," in text else ""
        if self._decimal_comma:
            comma = "With --decimal-comma, a dot alone is ambiguous. " if "." in text else ""
        return (
            f"{self._table.path}, row {row}: {self._table.names[name]} is {text!r}, in a column of numbers. {comma}"
            f"Correct it, or use --categorical {name} or --drop {name}."
        )
