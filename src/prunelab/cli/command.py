"""What every command shares: groups of flags, quiet mode, and exit statuses."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import typer

from prunelab.console import quietly
from prunelab.errors import PrunelabError

MISTAKE = 2
COLLAPSED = 3


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Spread each parameter that is a dataclass into its fields' flags, and report mistakes plainly."""
    own = inspect.signature(function).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    flags = [parameter for name, parameter in own.items() if name not in groups]
    flags += [flag for group in groups.values() for flag in inspect.signature(group).parameters.values()]

    @functools.wraps(function)
    def run(**values: Any) -> None:
        quiet = values["quiet"]
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        try:
            with quietly(quiet):
                function(**values)
        except PrunelabError as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(MISTAKE) from None
        except MemoryError:
            typer.echo("Error: There is not enough memory for this. Use less data, or a larger machine.", err=True)
            raise typer.Exit(MISTAKE) from None

    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    run.__signature__ = signature  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run
