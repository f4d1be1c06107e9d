from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from prunelab.cli import printing
from prunelab.cli.flags import Common


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="A study's or a frontier's folder, or an artifact.")],
    *,
    out: Annotated[Path | None, Option(help="The folder to write in. Default: DIR.")] = None,
    interval: Annotated[str | None, Option(help="t (Student's) or normal (1.96σ/√n). Default: the study's.")] = None,
    force: Annotated[bool, Option("--force", help="Replace files that prunelab did not write.")] = False,
    common: Common,
) -> None:
    """Write report.html, with its tables as CSV, Markdown and LaTeX and its figures as SVG."""
    from prunelab.report import write_report

    printing.show(write_report(folder, out, interval=interval, force=force).to_dict(), common.json, show_answers)


def show_answers(found: dict[str, Any]) -> None:
    for paragraph in [*found["cautions"], *found["answers"]]:
        typer.echo(f"{paragraph}\n")
    typer.echo(f"The report is {found['report']}")
