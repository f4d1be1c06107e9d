from typing import Annotated, Any

import typer
from typer import Argument, Option

from prunelab.cli import flags, printing
from prunelab.cli.destination import Destination
from prunelab.support.errors import PrunelabError
from prunelab.support.titles import describe_changes, score_of


def frontier(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL...", help="As for prune. Of several for one task, the first is the original."),
    ],
    data: flags.DataSource,
    *,
    points: Annotated[int, Option(help="At most so many.")] = 6,
    target: flags.TargetName = None,
    precision: Annotated[str | None, Option(help="float32 or int8. By default both are tried.")] = None,
    task: flags.TaskName = None,
    options: Annotated[list[str] | None, Option("--set", help="An option of auto's, as in resize=false.")] = None,
    protect: Annotated[list[str] | None, Option(help="Leave the layers that match this pattern alone.")] = None,
    latency_batch: Annotated[int, Option(help="The batch size that is timed.")] = 1,
    latency_threads: Annotated[int | None, Option(help="Default: --threads if given, else 1.")] = None,
    destination: Destination,
    source: flags.ModelFlags,
    splits: flags.DataFlags,
    training: flags.TrainingFlags,
    common: flags.Common,
) -> None:
    """Find the fastest model for each accuracy, and write each as an artifact, with a report."""
    import prunelab
    from prunelab.api.request import frontier_request
    from prunelab.report import write_report

    request = frontier_request(len(models), flags.assignments(options or []), target, precision)
    if source.weights and len(models) > 1:
        raise PrunelabError("--weights is for one model. Make an artifact of each first, with `train --epochs 0`.")
    with destination.claimed(*models, data, *source.files, *splits.files):
        dataset = splits.read(data, common.seed, *models, labels_optional=True)
        result = prunelab.frontier(
            [destination.with_room_for(source.open(model, dataset, common.seed, task=task)) for model in models],
            dataset,
            points=points,
            target=target,
            precision=precision,
            task=task,
            options=request.options.model_dump(),
            protect=protect or (),
            limit=splits.limit,
            latency_options={"batch": latency_batch, "threads": latency_threads or common.threads or 1},
            **training.settings(),
            **destination.settings(),
            **common.settings(),
        )
        destination.save(result)
        report = write_report(destination.out, force=destination.force)
    printing.show(
        result.to_dict() | {"report": str(report.path), "answers": report.answers}, common.json, show_frontier
    )


def show_frontier(result: dict[str, Any]) -> None:
    original = result["baselines"][0]

    def cells(point: dict[str, Any]) -> list[str]:
        score = "NaN" if (value := score_of(point, result["chosen_by"])[1]) is None else f"{value:.4g}"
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
