from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from prunelab.cli import printing
from prunelab.cli.flags import DATA_HELP, Common, DataFlags, Model, ModelFlags, TaskName


def export(
    model: Model,
    *,
    out: Annotated[Path, Option(help="The file to write; for C and transformers, a folder.")],
    format: Annotated[
        str | None,
        Option(
            help="onnx, pt2, c, executorch, openvino, tflite, gguf, transformers or ultralytics. Default: by --out."
        ),
    ] = None,
    int8: Annotated[
        bool, Option("--int8", help="Quantise a float model as prune does, and measure the loss on --data.")
    ] = False,
    data: Annotated[str | None, Option(help=f"For --int8, and for the check. {DATA_HELP}")] = None,
    name: Annotated[str, Option(help="C: the prefix of the functions and macros.")] = "model",
    layout: Annotated[str, Option(help="C: dense or sparse layers. auto takes the faster for each.")] = "auto",
    force: Annotated[bool, Option("--force", help="Replace an existing export.")] = False,
    task: TaskName = None,
    source: ModelFlags,
    splits: DataFlags,
    common: Common,
) -> None:
    """Write a model for a runtime, or as C, and check it against PyTorch."""
    import prunelab
    from prunelab.api.export_checks import check_export, scales_of

    given = [model, data, *source.files, *splits.files]
    check_export(out.expanduser(), format, int8, data is not None, force, scales_of(model), given)
    dataset = None if data is None else splits.read(data, common.seed, model, labels_optional=True, task=task)
    result = prunelab.export(
        source.open(model, dataset, common.seed, task=task),
        out,
        format=format,
        int8=int8,
        data=dataset,
        task=task,
        name=name,
        layout=layout,
        limit=splits.limit,
        force=force,
        seed=common.seed,
        threads=common.threads,
    )
    printing.show(result.to_dict(), common.json, _describe)


def _describe(found: dict[str, Any]) -> None:
    files = ", ".join(found.get("files", [found["path"]]))
    typer.echo(f"Wrote {files}: {found['bytes']:,} bytes" + (", in int8" if found["int8"] else ""))
    if found["checked"]:
        difference, count = found["max_difference"], found["checked_inputs"]
        typer.echo(f"Largest difference from PyTorch: {difference:.2g} in a value, on {count} inputs")
    else:
        typer.echo(f"Unchecked: there is no {'llama.cpp' if found['format'] == 'gguf' else 'C compiler'} here")
    if "flash_bytes" in found:
        place = "as stack" if found["format"] == "c" else "as the arena"
        typer.echo(f"Needs about {found['flash_bytes']:,} bytes of flash, and {found['ram_bytes']:,} of RAM, {place}")
    if "operations" in found:
        typer.echo(f"Operations to register: {', '.join(found['operations'])}")
    slow = found.get("slow_operations")
    if slow:
        typer.echo(f"Off the runtime's fast path: {', '.join(slow)}")
    if "layers" in found:
        counts = ", ".join(f"{found['layers'].count(kind)} {kind}" for kind in dict.fromkeys(found["layers"]))
        typer.echo(f"Layers: {counts}. Inputs read: {found['inputs_read']:,}")
    printing.fidelity(found)
    if "accuracy_lost_pp" in found:
        typer.echo(
            f"Accuracy lost to int8: {found['accuracy_lost_pp']:.2f} points "
            f"({found['accuracy']:.2%} to {found['int8_accuracy']:.2%}, on {found['samples']:,} test samples)"
        )
