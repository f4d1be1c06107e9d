"""Messages name a setting as its flag on the command line, and as its keyword in Python.

A message is written with the flag in backticks: `--steps`, `--keep flops=50%` or `prune --precision int8`. Where
Python's word for it is not a keyword, that follows a bar: `--out|path`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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
