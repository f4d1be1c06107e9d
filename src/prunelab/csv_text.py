"""Users' text in a CSV file."""

import re


def as_text(cell: str) -> str:
    """Escape a cell that starts like a formula, which a spreadsheet would otherwise run.

    >>> as_text("=1+1"), as_text("-1.5")
    ("'=1+1", '-1.5')
    """
    return f"'{cell}" if re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(r"[+-][\d.]+", cell) else cell
