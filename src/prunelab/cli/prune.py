from typing import Annotated, Any

import prunelab
from prunelab.api.keywords import PruneKeywords
from prunelab.cli import flags, printing
from prunelab.cli.destination import Destination
from prunelab.support.errors import PrunelabError


def prune(
    model: flags.Model,
    data: flags.DataSource,
    destination: Destination,
    keywords: Annotated[dict[str, Any], PruneKeywords],
    source: flags.ModelFlags,
    splits: flags.DataFlags,
    common: flags.Common,
) -> None:
    """Make a model as fast as one point allows, or prune it to a budget, and write it as an artifact."""
    from prunelab.api.options import Options

    keywords = {"latency": "auto", "limit": splits.limit} | keywords | common.settings()
    # A mistake in these is refused before the data is read.
    options = Options(**keywords)
    options.check_pruning()
    if options.sets_no_size and not options.latency:
        raise PrunelabError("With no budget, models are timed. Leave out `--no-latency`, or give `--max-drop 1`.")
    with destination.claimed(model, data, *source.files, *splits.files, *keywords.get("robustness", ())):
        dataset = splits.read(data, common.seed, model, labels_optional=True, task=keywords.get("task"))
        opened = destination.with_room_for(source.open(model, dataset, common.seed, task=keywords.get("task")))
        result = prunelab.prune(opened, dataset, checkpoint=destination.checkpoints, **keywords)
        destination.save(result)
    printing.show(result.to_dict(), common.json, printing.pruning)
    printing.exit_if_collapsed(result.collapsed)
    printing.exit_if_missed(result.budget)
