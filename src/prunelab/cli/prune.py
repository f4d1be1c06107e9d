from typing import Annotated, Any

from typer import Option

from prunelab.cli import flags, printing
from prunelab.cli.destination import Destination


def prune(
    model: flags.Model,
    data: flags.DataSource,
    *,
    method: Annotated[str | None, Option(help="See `prunelab methods`. Default: auto.")] = None,
    keep: Annotated[list[str] | None, Option(help="What remains, as in flops=50%. Given twice, both hold.")] = None,
    max_drop: Annotated[float | None, Option(help="In place of --keep: the points that may go.")] = None,
    task: flags.TaskName = None,
    recovery: Annotated[str | None, Option(help="labels, distill or tofd. Default: labels; for auto, distill.")] = None,
    repair: Annotated[bool, Option("--repair", help="Refit the cut model in closed form, as auto does.")] = False,
    options: Annotated[list[str] | None, Option("--set", help="A method's OPTION=VALUE.")] = None,
    protect: Annotated[list[str] | None, Option(help="Leave the layers that match this pattern alone.")] = None,
    round_to: Annotated[
        int | None, Option(help="Make each cut width a multiple of this. By default auto picks fast widths.")
    ] = None,
    target: flags.TargetName = None,
    precision: Annotated[str, Option(help="float32 or int8. int8 needs no --keep.")] = "float32",
    destination: Destination,
    source: flags.ModelFlags,
    splits: flags.DataFlags,
    training: flags.TrainingFlags,
    detector: flags.DetectorFlags,
    benchmarks: flags.RobustnessFlags,
    timing: flags.LatencyFlags,
    common: flags.Common,
) -> None:
    """Prune a model to a budget, and write it as an artifact."""
    import prunelab
    from prunelab.api.request import check_request

    request: dict[str, Any] = {"method": method, "keep": keep or (), "max_drop": max_drop, "recovery": recovery}
    request |= {"options": flags.assignments(options or []), "target": target, "precision": precision, "repair": repair}
    # A mistake in these is refused before the data is read.
    check_request(**request)
    with destination.claimed(model, data, *source.files, *splits.files, *benchmarks.robustness or ()):
        dataset = splits.read(data, common.seed, model, labels_optional=True)
        result = prunelab.prune(
            destination.with_room_for(source.open(model, dataset, common.seed, task=task)),
            dataset,
            task=task,
            protect=protect or (),
            round_to=round_to,
            limit=splits.limit,
            **request,
            **training.settings(),
            **detector.settings(),
            **benchmarks.settings(),
            **timing.settings(common.threads, unasked="auto"),
            **destination.settings(),
            **common.settings(),
        )
        destination.save(result)
    printing.show(result.to_dict(), common.json, printing.pruning)
    printing.exit_if_collapsed(result.collapsed)
    printing.exit_if_missed(result.budget)
