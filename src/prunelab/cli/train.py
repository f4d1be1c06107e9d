from typing import Annotated, Any

import prunelab
from prunelab.api.keywords import TrainKeywords
from prunelab.cli import flags, printing
from prunelab.cli.destination import Destination


def train(
    model: flags.Model,
    data: flags.DataSource,
    destination: Destination,
    keywords: Annotated[dict[str, Any], TrainKeywords],
    source: flags.ModelFlags,
    splits: flags.DataFlags,
    common: flags.Common,
) -> None:
    """Train or fine-tune a model, for 10 epochs by default, and write it as an artifact."""
    keywords = {"limit": splits.limit} | keywords | common.settings()
    with destination.claimed(model, data, *source.files, *splits.files, *keywords.get("robustness", ())):
        dataset = splits.read(data, common.seed, model)
        opened = destination.with_room_for(source.open(model, dataset, common.seed, new_head=True))
        result = prunelab.train(opened, dataset, checkpoint=destination.checkpoints, **keywords)
        destination.save(result)
    printing.show(result.to_dict(), common.json, printing.measurement)
    printing.exit_if_collapsed(result.collapsed)
