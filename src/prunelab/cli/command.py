"""What every command shares: flags from groups and from keywords, their help, quiet mode, and exit statuses."""

import copy
import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperCommand
from typer.models import OptionInfo

from prunelab.api.keywords import HEADINGS, MAIN, RUNNING, Declaration, Flag, declarations
from prunelab.support.clock import starting_now
from prunelab.support.console import quietly
from prunelab.support.errors import PrunelabError, command_line, listing
from prunelab.support.output_paths import one_name

MISTAKE = 2
COLLAPSED = 3
BUDGET_MISSED = 4
# Usually the last of a repeated flag counts. For these flags that would silently drop a file, so repeated tables and
# captures are joined, and other repeats are refused.
JOINED = ("data", "val", "test")
ONLY_ONCE = (*JOINED, "weights", "against", "against_weights")
PLACEHOLDERS = {int: "N", float: "NUMBER", Path: "PATH", bool: None}


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Spread a function's parameters into flags, and report mistakes plainly.

    A dataclass stands for its fields. A dict that is annotated with a class of `api/keywords.py` stands for the flags
    that those keywords declare, and holds the keywords that the user gave.
    """
    flags: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    keywords: Any = None
    for name, parameter in inspect.signature(function).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            heading = getattr(groups[name], "heading", MAIN)
            flags += [_presented(flag, heading) for flag in inspect.signature(groups[name]).parameters.values()]
        elif name == "keywords":
            keywords = get_args(parameter.annotation)[1]
            flags += [_presented(flag, MAIN) for flag in _flags_of(declarations(keywords))]
        else:
            flags.append(_presented(parameter, MAIN))
    flags = [_repeatable(flag) if flag.name in ONLY_ONCE else flag for flag in flags]

    def call(values: dict[str, Any]) -> None:
        values |= {name: _single_value(name, values[name]) for name in ONLY_ONCE if name in values}
        with quietly(values["quiet"]):
            if keywords:
                values["keywords"] = _keywords_given(declarations(keywords), values)
            for name, group in groups.items():
                values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            function(**values)
        sys.stdout.flush()

    @functools.wraps(function)
    def run(**values: Any) -> None:
        try:
            with command_line(), starting_now():
                return call(values)
        except PrunelabError as error:
            message = str(error)
        except MemoryError:
            message = "There is not enough memory for this. Use less data, or a larger machine."
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                raise
            message = f"{error.filename or 'The output cannot be written'}: {error.strerror or error}."
            _drop_unwritten_output()
        typer.echo(f"Error: {message}", err=True)
        raise typer.Exit(MISTAKE)

    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    run.__signature__ = signature  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


class GroupedHelp(TyperCommand):
    """A command whose help lists its flags under headings."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", *HEADINGS)}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if record and parameter.param_type_name == "argument":
                sections["Arguments"].append((parameter.metavar or str(parameter.name).upper(), record[1]))
            elif record:
                sections[getattr(parameter, "rich_help_panel", None) or RUNNING].append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)


def _presented(flag: inspect.Parameter, heading: str) -> inspect.Parameter:
    """Give a flag this heading, and a plain word for its value, unless it has its own."""
    kind, option = get_args(flag.annotation)
    option = copy.copy(option)
    option.rich_help_panel = option.rich_help_panel or heading
    if isinstance(option, OptionInfo) and option.metavar is None:
        option.metavar = PLACEHOLDERS.get(next(iter(get_args(kind)), kind), "TEXT")
    return flag.replace(annotation=Annotated[kind, option])


def _parameter_name(name: str, flag: Flag) -> str:
    """Return a name that no other flag of a command has, as `--threads` and `--latency-threads` might."""
    return flag.name.removeprefix("--").partition("/")[0].replace("-", "_") if flag.name else name


def _flags_of(declared: Mapping[str, Declaration]) -> Iterator[inspect.Parameter]:
    for name, each in declared.items():
        yield from _flags_of(each.keys)
        if each.flag:
            spelt = each.flag.name or f"--{name.replace('_', '-')}"
            option = typer.Option(spelt, help=each.help, metavar=each.flag.placeholder, show_default=False)
            option.rich_help_panel = each.flag.heading
            kind: Any = list[str] if each.flag.type in (list, dict) else each.flag.type
            yield inspect.Parameter(
                _parameter_name(name, each.flag),
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[kind | None, option],
            )


def _taken(declared: Mapping[str, Declaration], values: dict[str, Any]) -> dict[str, Any]:
    """Take these keywords' flags out of `values`, and return those that were given, as the function takes them."""
    given: dict[str, Any] = {}
    for name, each in declared.items():
        value: Any = values.pop(_parameter_name(name, each.flag)) if each.flag else _taken(each.keys, values)
        if value not in (None, [], {}):
            given[name] = _assignments(value) if each.flag and each.flag.type is dict else value
    return given


def _keywords_given(declared: Mapping[str, Declaration], values: dict[str, Any]) -> dict[str, Any]:
    given = _taken(declared, values)
    if "robustness_options" in given and "robustness" not in given:
        flag = min(given["robustness_options"]).replace("_", "-")
        raise PrunelabError(f"--{flag} has no effect without --robustness.")
    if "latency_options" in declared and values["threads"]:
        given["latency_options"] = {"threads": values["threads"]} | given.get("latency_options", {})
    return given


def _assignments(texts: list[str]) -> dict[str, str]:
    """Parse the OPTION=VALUE texts of `--set`."""
    for text in texts:
        if "=" not in text:
            raise PrunelabError(f"--set {text} has no value. Write --set {text}=VALUE.")
    pairs = (text.split("=", 1) for text in texts)
    return {name.strip().lower().replace("-", "_"): value.strip() for name, value in pairs}


def _repeatable(flag: inspect.Parameter) -> inspect.Parameter:
    kind, option = get_args(flag.annotation)
    item: Any = next(iter(get_args(kind)), kind)
    return flag.replace(annotation=Annotated[list[item] | None, option])


def _single_value(name: str, values: list[Any] | None) -> Any:
    if values and name in JOINED:
        return one_name(values)
    if values and len(set(values)) > 1:
        flag = f"--{name.replace('_', '-')}"
        raise PrunelabError(f"{flag} is given {len(values)} times, and takes one value: {listing(values)}. Give one.")
    return values[0] if values else None


def _drop_unwritten_output() -> None:
    """Discard the output that cannot be written. Python would try it again as it exits, and fail again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
