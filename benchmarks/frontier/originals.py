"""The tuned models that the frontiers and the rivals start from."""

from pathlib import Path

import prunelab
from benchmarks.harness import TIMM, data_folder

SIDES = {"resnet18": 192, "mobilenetv2": 128, "mobilenetv3": 160}
EPOCHS, BATCH = 3, 32


def flowers() -> prunelab.Data:
    return prunelab.load_data(data_folder() / "flowers")


def tuned(folder: Path, name: str) -> prunelab.Artifact:
    """From timm's weights, by `train`. It is kept in the folder."""
    if not (path := folder / "tuned" / name).exists():
        model = prunelab.load_model(f"timm:{TIMM[name]}", flowers(), input_shape=[SIDES[name]], new_head=True)
        prunelab.train(model, flowers(), epochs=EPOCHS, training={"batch_size": BATCH}).save(path)
    return prunelab.load(path)
