"""Numbers and text as C literals, and the templates that they fill."""

import string
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
import numpy as np

from prunelab.support.errors import PrunelabError

# An array that is written only for its size has no values beyond this many.
ABRIDGED = 256
# Without `?`, which starts a trigraph.
PLAIN = frozenset((string.ascii_letters + string.digits + " _-.,:=+()[]<>").encode())
LONGEST_STRING = 4095


@dataclass(frozen=True)
class Array:
    name: str
    values: np.ndarray

    @property
    def type(self) -> str:
        return "float" if self.values.dtype == np.float32 else f"{self.values.dtype.name}_t"

    def definition(self, abridged: bool = False) -> str:
        # C has no empty arrays.
        values = self.values.ravel() if self.values.size else np.zeros(1, self.values.dtype)
        size, values = len(values), values[: ABRIDGED if abridged else None]
        texts = [number(value) for value in values] if self.type == "float" else list(map(str, values.tolist()))
        lines = "\n".join(", ".join(texts[start : start + 8]) + "," for start in range(0, len(texts), 8))
        return f"static const {self.type} {self.name}[{size}] = {{\n{textwrap.indent(lines, '    ')}\n}};"


def narrowest(values: np.ndarray) -> np.ndarray:
    """Cast whole numbers to the smallest integer type that holds them."""
    least = int(values.min(initial=0))
    if least < 0:
        return values.astype(np.min_scalar_type(min(least, -1 - int(values.max()))))
    return values.astype(np.min_scalar_type(int(values.max(initial=0))))


def number(value: float) -> str:
    """Return a float literal with the fewest digits that give the same float32.

    >>> number(0.1), number(-3), number(1e-30)
    ('0.1f', '-3.0f', '1e-30f')
    """
    single = np.float32(value)
    if not np.isfinite(single):
        raise PrunelabError("The model holds a NaN or infinite number, which C has no literal for.")
    return f"{single!s}f"


def text(value: str) -> str:
    r"""Return a UTF-8 string literal, with an octal escape for each byte that could mean something to a compiler.

    >>> print(text('a"*/é'))
    "a\042\052\057\303\251"
    """
    content = value.encode(errors="replace")
    if len(content) > LONGEST_STRING:
        raise PrunelabError(f"The name {value[:40]!r}... is longer than the {LONGEST_STRING:,} bytes that C99 allows.")
    return '"' + "".join(chr(byte) if byte in PLAIN else f"\\{byte:03o}" for byte in content) + '"'


def rendered(package: str, template: str, values: Mapping[str, Any]) -> str:
    """Fill in one of a package's templates. `values` has the `name` that the C's symbols start with."""
    return _environment(package).get_template(template).render(values, NAME=values["name"].upper())


@cache
def _environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": text, "number": number}
    return environment
