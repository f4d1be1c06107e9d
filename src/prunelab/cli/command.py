"""What every command shares: groups of flags, quiet mode, and exit statuses."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any, get_args

import typer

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


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Spread each parameter that is a dataclass into its fields' flags, and report mistakes plainly."""
    own = inspect.signature(function).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    flags = [parameter for name, parameter in own.items() if name not in groups]
    flags += [flag for group in groups.values() for flag in inspect.signature(group).parameters.values()]
    flags = [_repeatable(flag) if flag.name in ONLY_ONCE else flag for flag in flags]

    def call(values: dict[str, Any]) -> None:
        values |= {name: _single_value(name, values[name]) for name in ONLY_ONCE if name in values}
        with quietly(values["quiet"]):
            for name, group in groups.items():
                values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            function(**values)
        sys.stdout.flush()

    @functools.wraps(function)
    def run(**values: Any) -> None:
        try:
            with command_line():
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
