from prunelab.cli import printing
from prunelab.cli.destination import Destination
from prunelab.cli.flags import Common, DataFlags, DataSource, DetectorFlags, Model, ModelFlags, TrainingFlags


def train(
    model: Model,
    data: DataSource,
    destination: Destination,
    source: ModelFlags,
    splits: DataFlags,
    training: TrainingFlags,
    detector: DetectorFlags,
    common: Common,
) -> None:
    """Train or fine-tune a model, for 10 epochs by default, and write it as an artifact."""
    import prunelab

    with destination.claimed(model, data, *source.files, *splits.files):
        dataset = splits.read(data, common.seed, model)
        opened = destination.with_room_for(source.open(model, dataset, common.seed, new_head=True))
        settings = training.settings() | detector.settings() | destination.settings() | common.settings()
        destination.save(result := prunelab.train(opened, dataset, limit=splits.limit, **settings))
    printing.show(result.to_dict(), common.json, printing.measurement)
    printing.exit_if_collapsed(result.collapsed)
