"""The command line. Each command parses, calls the API and prints; torch is imported only then."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from prunelab import __version__
from prunelab.cli import demo, evaluate, export, frontier, inspect, methods, predict, probe, prune, report, study, train
from prunelab.cli.command import GroupedHelp, command

app = typer.Typer(
    help="Make a trained PyTorch model smaller and faster, and measure what that cost.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for function in (
    demo.demo,
    methods.methods,
    inspect.inspect,
    train.train,
    prune.prune,
    frontier.frontier,
    evaluate.evaluate,
    predict.predict,
    export.export,
    probe.probe,
    report.report,
):
    app.command(cls=GroupedHelp)(command(function))

studies = typer.Typer(help="Compare methods at equal size and equal training.", no_args_is_help=True)
studies.command("list", cls=GroupedHelp)(command(study.list_recipes))
studies.command("show", cls=GroupedHelp)(command(study.show))
studies.command("run", cls=GroupedHelp)(command(study.run))
app.add_typer(studies, name="study")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"prunelab {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    # Importing and tracing make millions of objects. Collecting as often as Python does, and again at the exit, takes a
    # quarter of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # On Windows, redirected output would be in a code page that lacks Δ and most users' labels.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    app(prog_name="prunelab")
