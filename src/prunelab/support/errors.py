"""The one exception for a user's mistake, and the wording of messages: flags on the command line, else keywords."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

# Messages name a setting as its flag on the command line, and as its keyword in Python.
#
# A message is written with the flag in backticks: `--steps`, `--keep flops=50%` or `prune --precision int8`. Where
# Python's word for it is not a keyword, that follows a bar: `--out|path`.

ON_COMMAND_LINE = ContextVar("on_command_line", default=False)
MARKED = re.compile(r"`(?:(train|prune|evaluate|export) )?(--[a-z][^`]*?)(?:\|(path|folder|input_shape=))?`")
SWITCHES = ("force", "int8", "latency", "trust_code", "decimal_comma", "thousands_comma")
OF_A_MODEL = ("weights", "pretrained", "base", "mean", "std", "normalise", "input_shape")
LAYOUT = ("decimal_comma", "thousands_comma", "encoding", "header", "columns")
CONTENT = ("label", "text", "drop", "use", "categorical", "group", "split", "undersample")
# The keywords that belong to another function than the one that was called, or in a dict of settings.
FUNCTION_OF = dict.fromkeys(OF_A_MODEL, "load_model") | dict.fromkeys([*LAYOUT, *CONTENT], "load_data")
DICT_OF = dict.fromkeys(["lr", "augment", "keep_best"], "training") | dict.fromkeys(
    ["epsilon", "severity"], "robustness_options"
)


@contextmanager
def command_line(is_in_use: bool = True) -> Iterator[None]:
    """Within this, messages name flags."""
    token = ON_COMMAND_LINE.set(is_in_use)
    try:
        yield
    finally:
        ON_COMMAND_LINE.reset(token)


def worded(message: str) -> str:
    """Spell the settings that a message marks for the interface that is in use.

    >>> worded("Give `--max-drop`, or run `prune --precision int8`.")
    'Give max_drop=, or run prune(precision="int8").'
    """
    return MARKED.sub(_as_flags if ON_COMMAND_LINE.get() else _as_keywords, message)


def _as_flags(marked: re.Match[str]) -> str:
    return marked[0] if marked[1] else marked[2]


def _as_keywords(marked: re.Match[str]) -> str:
    command, flags, own_word = marked.groups()
    if command:
        return f"{command}({', '.join(map(_keyword, flags.replace(' --', '`--').split('`')))})"
    return own_word or _keyword(flags)


def _keyword(flag: str) -> str:
    name, _, given = flag.removeprefix("--").partition(" ")
    name, value = (
        name.replace("-", "_"),
        f"({given})" if name == "input-shape" and given else f'"{given}"' * bool(given),
    )
    if name.startswith("no_") or name in SWITCHES:
        name, value = name.removeprefix("no_"), str(name in SWITCHES)
    if name in DICT_OF:
        return f'{DICT_OF[name]}={{"{name}": {value or "..."}}}'
    return f"{FUNCTION_OF[name]}({name}={value or '...'})" if name in FUNCTION_OF else f"{name}={value}"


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
        prunelab.support.errors.PrunelabError: missing is not an artifact: there is no prunelab.json in it.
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
