"""The command line. Each command parses, calls the pipeline and prints; torch is imported only then."""

import typer

from prunelab.cli import demo, evaluate, inspect, methods, predict, prune, train
from prunelab.cli.command import command

app = typer.Typer(
    help="Make a trained PyTorch classifier smaller and faster, and measure what that cost.",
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
    evaluate.evaluate,
    predict.predict,
):
    app.command()(command(function))


def main() -> None:
    app(prog_name="prunelab")
