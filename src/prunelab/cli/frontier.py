from typing import Annotated, Any

import typer
from typer import Argument

import prunelab
from prunelab.api.keywords import FrontierKeywords
from prunelab.cli import flags, printing
from prunelab.cli.destination import Destination
from prunelab.support.errors import PrunelabError


def frontier(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL...", help="As for prune. Of several for one task, the first is the original."),
    ],
    data: flags.DataSource,
    destination: Destination,
    keywords: Annotated[dict[str, Any], FrontierKeywords],
    source: flags.ModelFlags,
    splits: flags.DataFlags,
    common: flags.Common,
) -> None:
    """Find the fastest model for each accuracy, and write each as an artifact, with a report."""
    from prunelab.api.options import Options
    from prunelab.report import write_report

    keywords = {"limit": splits.limit} | keywords | common.settings()
    # A mistake in these is refused before the data is read.
    Options(**keywords, keep="flops=100%").check_pruning()
    if source.weights and len(models) > 1:
        raise PrunelabError("--weights is for one model. Make an artifact of each first, with `train --epochs 0`.")
    with destination.claimed(*models, data, *source.files, *splits.files):
        task = keywords.get("task")
        dataset = splits.read(data, common.seed, *models, labels_optional=True, task=task)
        opened = [destination.with_room_for(source.open(model, dataset, common.seed, task=task)) for model in models]
        result = prunelab.frontier(opened, dataset, checkpoint=destination.checkpoints, **keywords)
        destination.save(result)
        report = write_report(destination.out, force=destination.force)
    printing.show(
        result.to_dict() | {"report": str(report.path), "answers": report.answers}, common.json, show_frontier
    )


def show_frontier(result: dict[str, Any]) -> None:
    from prunelab.report.frontier import describe_changes, score_of

    original = result["baselines"][0]

    def cells(point: dict[str, Any]) -> list[str]:
        value = score_of(point, result["chosen_by"])[1]
        score = "NaN" if value is None else f"{value:.4g}"
        return [
            point["name"],
            f"{point['latency_ms']:.3g}",
            f"{point['speedup']:.2f}x",
            score,
            describe_changes(point, original),
        ]

    headers = ["Model", "Time (ms)", "Speed-up", score_of(original, result["chosen_by"])[0], "What is left"]
    printing.table(headers, map(cells, result["baselines"] + result["points"]), right=(1, 2, 3))
    printing.how_timed(original)
    for answer in result["answers"]:
        typer.echo(f"\n{answer}")
    typer.echo(f"\nThe report is {result['report']}")
