"""Any other table: each column is numbers or categories."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from prunelab.data.tables.chunks import Chunk, dictionary_of
from prunelab.data.tables.columns import ColumnStore
from prunelab.data.tables.options import TableOptions, folded
from prunelab.data.tables.scaling import Column
from prunelab.data.tables.table_file import NO_NUMBER, TableFile, TableInMemory
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, listing

# Digits with commas, spaces, a currency or a percent sign: meant as a number, and not one as it stands.
NUMBER_LIKE = r"[-−+($€£]*\s?\d+([,\s\xa0\x{202f}''’]\d+|\.\d{3},\d+)*(\.\d+)?(e[-+]?\d+)?\s?[%$€£)]?"
WITH_UNIT = r"-?\d+([.,]\d+)?\s?[a-zµ°/]{1,6}"
# Numbers with a comma, by what it marks. 55,165 is both. Thousands may be grouped as in India.
THOUSANDS = r"[-+]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?"
DECIMAL = r"[-+]?[\d.]*,\d+([eE][-+]?\d+)?"

# A number that means the same to Python and to DuckDB, and that float32 holds.
PLAIN_NUMBER = re.compile(r"-?[0-9]{1,20}(\.[0-9]+)?([eE](-[0-9]{1,2}|\+?0?[0-9]))?")


class GeneralTable:
    """A source of rows whose columns are numbers or categories, as a first pass over the whole file decides.

    With `only`, no other column is read. Columns go to DuckDB as one list, since it is slow to plan thousands.
    """

    def __init__(
        self, table: TableFile, label: str | None, options: TableOptions, only: Collection[str] | None = None
    ) -> None:
        self._table, self._options = table, options
        self._label = "NULL::VARCHAR" if label is None else table.columns[label]
        usable = table.columns.keys() - {label, *options.unused}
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
        folds = self._options.rules > 1
        names = {key: self._table.names[key] for key in self.features}
        # The columns' order decides the digest, by which an artifact finds its split.
        order = self.features if folds else sorted(names, key=lambda key: _unfolded_key(names[key]))
        missing, infinite = Counter[str](), Counter[str]()
        for first, batch in self._table.chunks([*expressions, self._label]):
            lowered = _texts(batch[0].flatten(), textual, len(batch), folds)
            spelt = _texts(batch[1].flatten(), textual, len(batch), folds=False)
            with np.errstate(over="ignore"):
                values = batch[2].flatten().to_numpy(zero_copy_only=False).astype(np.float32).reshape(len(batch), -1)
            columns = lowered | dict(zip(numeric, values.T.copy(), strict=True))
            missing.update({name: int((each == "").sum()) for name, each in lowered.items()})
            missing.update(dict(zip(numeric, np.isnan(values).sum(0).tolist(), strict=True)))
            infinite.update(dict(zip(numeric, np.isinf(values).sum(0).tolist(), strict=True)))
            store = ColumnStore(str(self._table.path), {key: columns[key] for key in order}, spelt, names)
            yield Chunk(store, self._table.path, np.arange(first, first + len(batch)), *dictionary_of(batch[3]))
        for counts, kind, treatment in (
            (+missing, "missing", "a number becomes its column's mean, and an empty category is one of its own"),
            (+infinite, "infinite", "each becomes its column's largest or smallest finite value"),
        ):
            if counts:
                where = listing(self._table.names[name] for name in sorted(counts))
                warn(f"{self._table.path} has {counts.total():,} {kind} values, in {where}: {treatment}.")

    def faults(self, numeric: list[str]) -> dict[int, str]:
        """Return what is wrong with each row, by its number, that has a word in one of the `numeric` columns."""
        first_word = f"list_position(list_transform({self._listed(numeric)}, lambda x: {self._is_word('x')}), true)"
        found = {}
        for first, batch in self._table.chunks([first_word, self._listed(numeric)]):
            for row, place in enumerate(batch[0].to_pylist()):
                if place:
                    name = self._table.names[numeric[place - 1]]
                    text = batch[1][row][place - 1].as_py()
                    fault = f"{name} is {text[:40]!r}, not a number. {self._readings_of(text.strip())}"
                    found[first + row] = fault.rstrip(". ")
        return found

    def _listed(self, names: list[str]) -> str:
        return listed_columns(self._table, names)

    def _number(self, text: str) -> str:
        return number_in(text, self._table, self._options)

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
        return (
            f"{self._table.path}, row {row}: {self._table.names[name]} is {text!r}, in a column of numbers. "
            f"{self._readings_of(text.strip())}Correct it, or use `--categorical {name}` or `--drop {name}`."
        )

    def _readings_of(self, text: str) -> str:
        """Say what a number with a comma could mean, and which flag reads it so."""
        if self._options.decimal_comma and _has_local_numbers(self._table) and "," not in text:
            return "With `--decimal-comma`, a dot alone is ambiguous. " if "." in text else ""
        readings = {}
        if re.fullmatch(THOUSANDS, text):
            readings["thousands-comma"] = text.replace(",", "")
        if re.fullmatch(DECIMAL, text) and _has_local_numbers(self._table):
            readings["decimal-comma"] = text.replace(".", "").replace(",", ".")
        return "".join(f"If it means {number}, use `--{flag}`. " for flag, number in readings.items())


def plain_store(table: TableInMemory, columns: Sequence[Column], may_be_empty: Collection[str]) -> ColumnStore | None:
    """Return what `GeneralTable` would, or None unless every cell is a plain number or a category in ASCII.

    A query takes ten milliseconds however few its rows, and this takes none.
    """
    values, spelt = {}, {}
    for column in columns:
        name = column.name
        cells = table.cells(name) if name in table.columns else None
        if cells is None or not (all(cells) or name in may_be_empty):
            return None
        if column.categories is None:
            if not all(map(PLAIN_NUMBER.fullmatch, filter(None, cells))):
                return None
            values[name] = np.array([float(cell or "nan") for cell in cells], np.float32)
        elif all(cell.isascii() and cell.isprintable() for cell in cells):
            values[name], spelt[name] = np.array([cell.lower() for cell in cells], object), np.array(cells, object)
        else:
            return None
    return ColumnStore(str(table.path), values, spelt, table.names)


def listed_columns(table: TableFile, keys: Sequence[str]) -> str:
    """Return SQL for a list of a row's cells in these columns. One that the table lacks is NULL."""
    return f"[{', '.join(table.columns.get(key, 'NULL') for key in keys)}]::VARCHAR[]"


def number_in(text: str, table: TableFile, options: TableOptions) -> str:
    """Return SQL for the number that a cell holds, which is NULL if it holds none."""
    if options.thousands_comma:
        is_grouped = f"regexp_full_match(trim({text}), '{THOUSANDS}')"
        text = f"CASE WHEN {is_grouped} THEN replace({text}, ',', '') ELSE {text} END"
    elif options.decimal_comma and _has_local_numbers(table):
        # Only a comma shows that the dots before it mark thousands. Any other dot is refused, as a word.
        is_decimal = f"contains({text}, ',') AND {text} NOT LIKE '%,%.%'"
        dotted = f"replace(replace({text}, '.', ''), ',', '.')"
        text = f"CASE WHEN {is_decimal} THEN {dotted} WHEN NOT contains({text}, '.') THEN {text} END"
    return f"try_cast({text} AS DOUBLE)"


def _has_local_numbers(table: TableFile) -> bool:
    """Return whether the decimal mark is the writer's choice, as in CSV. The other formats prescribe the dot."""
    return not table.typed and not table.kind


def _unfolded_key(name: str) -> str:
    return re.sub(r"[\s_]+", "_", name).casefold()


def _text(text: str) -> str:
    return f"lower(trim(coalesce({text}, '')))"


def _texts(cells: Any, names: list[str], rows: int, folds: bool) -> dict[str, np.ndarray]:
    """Return the texts by column, from an Arrow array of all the cells, row after row."""
    texts, codes = dictionary_of(cells)
    if folds:
        texts = [folded(text) for text in texts]
    return dict(zip(names, np.array(texts, object)[codes].reshape(rows, -1).T, strict=True))
