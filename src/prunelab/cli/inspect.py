from dataclasses import replace
from typing import Annotated, Any

import typer

from prunelab.cli import printing
from prunelab.cli.flags import DATA_HELP, Common, DataFlags, Model, ModelFlags, TaskName
from prunelab.support.errors import listing


def inspect(
    model: Model,
    *,
    data: Annotated[str | None, typer.Option(help=DATA_HELP)] = None,
    protect: Annotated[list[str] | None, typer.Option(help="See the effect of this --protect.")] = None,
    task: TaskName = None,
    source: ModelFlags,
    splits: DataFlags,
    common: Common,
) -> None:
    """Show each layer's cost, what can be removed, and what cannot and why."""
    import prunelab
    from prunelab.api.reading import generates

    dataset = None if data is None else splits.read(data, common.seed, model, labels_optional=True, task=task)
    # The checks of a generating model's cuts need its real weights.
    source = source if generates(model, task) else for_structure(source)
    opened = source.open(model, dataset, common.seed, task=task)
    found = prunelab.inspect(opened, dataset, protect=protect or (), task=task, **common.settings())
    printing.show(found, common.json, _describe)


def for_structure(source: ModelFlags) -> ModelFlags:
    """Return flags for a command that needs only the model's structure: no download, and no scaling for a file."""
    lacks_scaling = source.weights is not None and source.mean is None
    return replace(source, pretrained=False, normalise=source.normalise and not lacks_scaling)


def _describe(found: dict[str, Any]) -> None:
    def share(flops: int | None) -> str:
        return "" if flops is None else f"{flops / max(found['flops'], 1):.2%}"

    shape = " x ".join(map(str, found["input_shape"]))
    typer.echo(f"Input {shape}: {found['flops']:,} FLOPs, {found['params']:,} parameters")
    takes, gives = {name: each["shape"] for name, each in found["inputs"].items()}, found["outputs"]
    sides = (", ".join(f"{name} {tuple(sizes)}" for name, sizes in side.items()) for side in (takes, gives))
    typer.echo(f"Task {found['task']}, from {' to '.join(sides)}\n")
    read = found["inputs_read"]
    if read:
        typer.echo(f"It reads {len(read):,} of its inputs: {', '.join(read)}\n")
    rows = [
        [row["name"], row["type"], f"{row['flops']:,}", share(row["flops"]), f"{row['params']:,}"]
        for row in found["layers"]
    ]
    printing.table(["Layer", "Type", "FLOPs", "Share", "Parameters"], rows, right=(2, 3, 4))
    typer.echo()
    if found["export_error"]:
        typer.echo(f"{found['export_error']}\n")
    if not found["blocks"]:
        typer.echo("No block can be removed: the model has no residual blocks.")
    else:
        rows = []
        for row in found["blocks"]:
            removable = f"no: {row['reason']}" if row["reason"] else "yes"
            rows.append([row["name"], str(row["stage"] or ""), share(row["flops"]), removable])
        printing.table(["Block", "Stage", "FLOPs", "Removable"], rows, right=(1, 2))
    if found["groups"]:
        typer.echo()
        rows = [
            [listing(row["layers"], 3), str(row["units"]), str(row["channels_per_unit"]), share(row["flops"])]
            for row in found["groups"]
        ]
        printing.table(["Channel group", "Units", "Channels each", "FLOPs touched"], rows, right=(1, 2, 3))
    if found["held"]:
        typer.echo()
        rows = [
            [listing(row["layers"], 3), row["operation"], row["module"], share(row["flops"]), row["reason"]]
            for row in found["held"]
        ]
        printing.table(["Channels that stay", "Held by", "In", "FLOPs held", "Because"], rows, right=(3,))
