"""A table, and its forms in CSV, Markdown and LaTeX. Text stays text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from prunelab.study.rows import Estimate
from prunelab.support.files import as_text

Value: TypeAlias = str | float | Estimate | None

LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the end of a row, either would be read as its argument.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    "σ": r"$\sigma$",
    "×": r"$\times$",
    "₂": r"$_2$",
}


def printable(text: str) -> str:
    """Put the text on one line, with spaces for the characters that XML cannot hold."""
    return "".join(" " if unicodedata.category(each) in ("Cc", "Cs", "Cn", "Zl", "Zp") else each for each in text)


@dataclass(frozen=True)
class Column:
    """A column's title, and the format of its numbers. A column without a `style` holds text."""

    title: str
    style: str = ""

    def show(self, value: Value) -> str:
        if isinstance(value, Estimate):
            margin = "" if value.margin is None else f" ± {value.margin:{self.style.lstrip('+')}}"
            return f"{value.mean:{self.style.replace('+', '+z')}}{margin}"
        return printable(value) if isinstance(value, str) else "" if value is None else format(value, self.style)


@dataclass(frozen=True)
class Table:
    """A table, whose files are called `name`. A `folded` one starts closed on the page."""

    name: str
    caption: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Value]]
    folded: bool = False

    @classmethod
    def of(
        cls, name: str, caption: str, columns: Sequence[Column], rows: Iterable[Sequence[Value]], folded: bool = False
    ) -> "Table":
        """Make a table without the columns that are empty."""
        cells = list(rows)
        used = [i for i in range(len(columns)) if any(row[i] not in (None, "") for row in cells)]
        return cls(name, caption, [columns[i] for i in used], [[row[i] for i in used] for row in cells], folded)

    def shown(self) -> list[list[str]]:
        """Return the titles and then the rows, as text."""
        body = [[column.show(cell) for column, cell in zip(self.columns, row, strict=True)] for row in self.rows]
        return [[printable(column.title) for column in self.columns], *body]

    def csv(self) -> str:
        """Return CSV with unrounded numbers. An interval's margin has a column of its own."""
        columns: list[list[object]] = []
        for column, cells in zip(self.columns, zip(*self.rows, strict=True), strict=True):
            plain = (each.mean if isinstance(each, Estimate) else each for each in (column.title, *cells))
            columns.append([as_text(each) if isinstance(each, str) else each for each in plain])
            if any(isinstance(each, Estimate) for each in cells):
                columns.append([as_text(f"{column.title} margin"), *(getattr(each, "margin", None) for each in cells)])
        stream = io.StringIO()
        csv.writer(stream).writerows(zip(*columns, strict=True))
        return stream.getvalue()

    def markdown(self) -> str:
        titles, *body = ([re.sub(r"([\\`*_\[\]<>|&~$!])", r"\\\1", cell) for cell in row] for row in self.shown())
        rule = ["---:" if column.style else "---" for column in self.columns]
        return "".join(f"| {' | '.join(row)} |\n" for row in (titles, rule, *body))

    def latex(self) -> str:
        escapes = str.maketrans(LATEX)
        titles, *body = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in self.shown())
        alignment = "".join("r" if column.style else "l" for column in self.columns)
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", titles, r"\hline", *body, r"\hline", r"\end{tabular}"]
        return "\n".join(lines) + "\n"
