from prunelab.cli import printing
from prunelab.cli.flags import Common, DataFlags, DataSource, Destination, Model, ModelFlags, TrainingFlags
from prunelab.console import note


def train(
    model: Model,
    data: DataSource,
    destination: Destination,
    source: ModelFlags,
    splits: DataFlags,
    training: TrainingFlags,
    common: Common,
) -> None:
    """Train or fine-tune a model, for 10 epochs by default, and write it as an artifact."""
    from prunelab import pipeline

    destination.check()
    dataset = splits.read(data, common.seed, model)
    opened = source.open(model, dataset, common.seed, new_head=True)
    result = pipeline.train(opened, dataset, limit=splits.limit, **training.settings(), **common.settings())
    note(f"Saved {result.save(destination.out, force=destination.force)}")
    printing.show(result.to_dict(), common.json, printing.measurement)
    printing.exit_if_collapsed(result.collapsed)
