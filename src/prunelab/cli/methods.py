from typing import Annotated, Any

import typer

from prunelab.cli import printing
from prunelab.cli.flags import Common


def methods(name: Annotated[str | None, typer.Argument(help="One method.")] = None, *, common: Common) -> None:
    """List the methods, or show one with its options."""
    from prunelab.methods import METHODS, find_method

    if name is None:
        printing.show({"methods": [METHODS[key].to_dict() for key in sorted(METHODS)]}, common.json, _overview)
    else:
        printing.show(find_method(name).to_dict(), common.json, _detail)


def _overview(found: dict[str, Any]) -> None:
    rows = [[m["name"], m["applies_to"], ", ".join(m["budgets"]), m["summary"]] for m in found["methods"]]
    printing.table(["Method", "Applies to", "Budgets", "What it does"], rows)
    typer.echo("\n`prunelab methods NAME` shows a method's options.")


def _detail(method: dict[str, Any]) -> None:
    def as_text(value: Any) -> str:
        return ",".join(value) if isinstance(value, list) else str(value).lower()

    typer.echo(f"{method['name']}: {method['summary']}")
    typer.echo(f"Applies to {method['applies_to']}. Budgets: {', '.join(method['budgets'])}.")
    if method["must_train"]:
        typer.echo("It has to train, so it needs --steps or --epochs.")
    if method["options"]:
        typer.echo()
        rows = [[name, as_text(option["default"]), option["description"]] for name, option in method["options"].items()]
        printing.table(["--set", "Default", "Meaning"], rows)
