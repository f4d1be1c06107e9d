"""The one exception that stands for a user's mistake, and the wording that its messages share."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from prunelab.wording import worded

if TYPE_CHECKING:
    from pydantic import BaseModel

__all__ = ["PrunelabError"]

Settings = TypeVar("Settings", bound="BaseModel")
_short = reprlib.Repr()
_short.maxstring = 200


class PrunelabError(ValueError):
    """The error raised for input that prunelab cannot use. Its message gives the cause and the remedy.

    Examples:
        >>> import prunelab
        >>> prunelab.load("missing")
        Traceback (most recent call last):
        prunelab.errors.PrunelabError: missing is not an artifact: there is no prunelab.json in it.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(worded(each) if isinstance(each, str) else each for each in args))


class OutOfReachError(PrunelabError):
    """A valid request that this method cannot meet on this model."""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def listing(names: Iterable[object], most: int = 5) -> str:
    items = [str(name) for name in names]
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def unknown(what: str, name: str, valid: Iterable[str]) -> PrunelabError:
    """Return the error for a name that is not among the `valid` ones, with the nearest as a hint."""
    choices = list(valid)
    near = get_close_matches(name, choices, n=1) or get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    known = f" Choose from: {', '.join(choices)}." if 0 < len(choices) <= 30 else ""
    return PrunelabError(f"Unknown {what} {name!r}.{hint}{known}")


def validated(schema: type[Settings], values: Mapping[str, Any], what: str) -> Settings:
    """Build a pydantic model from the values, and raise its first problem as a PrunelabError."""
    from pydantic import ValidationError

    for name in values:
        if name not in schema.model_fields:
            raise unknown(what, name, schema.model_fields)
    try:
        return schema.model_validate(dict(values))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(part for part in problem["loc"] if isinstance(part, str))
        reason = problem["msg"].removeprefix("Value error, ")
        given = f" {place}={_short.repr(problem['input'])}" if place else ""
        raise PrunelabError(f"Bad {what if given else what.removesuffix(':')}{given}: {reason}.") from None


@contextmanager
def explained(problem: str, remedy: str = "") -> Iterator[None]:
    """Turn any exception into a PrunelabError. Readers and users' code fail with exceptions of any type."""
    try:
        yield
    except PrunelabError:
        raise
    except Exception as error:
        raise PrunelabError(f"{problem}: {first_line(error)}. {remedy}".strip()) from error


def from_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        from importlib import metadata

        # prunelab is on no package index, so the command names the extra's own packages.
        listed = (each.partition(";") for each in metadata.requires("prunelab") or ())
        packages = " ".join(f'"{name.strip()}"' for name, _, marker in listed if extra in re.split("['\"]", marker))
        cause = f"This needs {module}, which does not import ({first_line(error)})."
        raise PrunelabError(f"{cause} It comes with prunelab[{extra}]. Run: pip install {packages}") from error
