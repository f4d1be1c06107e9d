from pathlib import Path
from typing import Annotated

from typer import Option

from prunelab.cli import printing
from prunelab.cli.flags import Common
from prunelab.console import note


def demo(
    *,
    out: Annotated[Path | None, Option(help="Keep the pruned model as an artifact here.")] = None,
    force: Annotated[bool, Option("--force", help="Replace an existing artifact.")] = False,
    common: Common,
) -> None:
    """Train a small ResNet on the embedded digits, prune it, and show before and after."""
    from prunelab import pipeline
    from prunelab.artifact import check_destination

    if out is not None:
        check_destination(out.expanduser(), force)
    note("Training ResNet-20 on 8 x 8 digits")
    trained = pipeline.train("resnet20", "digits", epochs=20, **common.settings())
    note("Pruning it by consensus to 55% of its FLOPs")
    result = pipeline.prune(
        trained.artifact, "digits", method="consensus", keep="flops=55%", steps=400, **common.settings()
    )
    if out is not None:
        note(f"Saved {result.save(out, force=force)}")
    printing.show(result.to_dict(), common.json, printing.pruning)
    printing.exit_if_collapsed(result.collapsed)
