import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from prunelab.cli import printing
from prunelab.cli.flags import DATA_HELP, Common, DataFlags, Model, ModelFlags, TaskName
from prunelab.cli.inspect import for_structure
from prunelab.support.output_paths import require_apart


def probe(
    model: Model,
    *,
    out: Annotated[Path, Option(help="The folder for the kit.")],
    target: Annotated[str, Option(help="onnxruntime, litert or openvino.")] = "onnxruntime",
    precision: Annotated[str, Option(help="float32 or int8.")] = "float32",
    latency_batch: Annotated[int, Option(help="The batch size to time.")] = 1,
    data: Annotated[str | None, Option(help=f"For a model whose input it decides. {DATA_HELP}")] = None,
    force: Annotated[bool, Option("--force", help="Replace an existing kit.")] = False,
    task: TaskName = None,
    source: ModelFlags,
    splits: DataFlags,
    common: Common,
) -> None:
    """Write a kit that times a model's layers on another device, for --target."""
    import prunelab

    require_apart(out.expanduser(), [model, data, *source.files, *splits.files])
    dataset = None if data is None else splits.read(data, common.seed, model, labels_optional=True)
    result = prunelab.probe(
        for_structure(source).open(model, dataset, common.seed, task=task),
        out,
        target=target,
        precision=precision,
        data=dataset,
        task=task,
        latency_options={"batch": latency_batch},
        force=force,
        seed=common.seed,
        threads=common.threads,
    )
    printing.show(result.to_dict(), common.json, _describe)


def _describe(found: dict[str, Any]) -> None:
    content = f"{found['layers']:,} layers and {found['models']} models"
    typer.echo(f"Wrote {found['path']}: {content}, {found['bytes']:,} bytes")
    typer.echo(f"Copy it to the device, and run there: python {shlex.quote(found['script'])} --threads N")
    typer.echo("Then give the timings.json that it writes to --target.")
