"""Loss and accuracy, epoch by epoch."""

from torch import nn
from torch.nn.functional import cross_entropy

from prunelab.data import Feed
from prunelab.structure.modules.running import infer
from prunelab.structure.modules.tensors import FlatWeights, prunable_weights
from prunelab.tasks.metrics import finite
from prunelab.training import Hook

MOST_SAMPLES = 5000


class History(Hook):
    """A hook that records each epoch's loss and accuracy, and the `weight_change` relative to the weights' norm.

    Training data is measured as validation data is, in eval mode on a fixed sample, so that the two compare.
    """

    remembered = ("epochs", "_before")

    def __init__(self, model: nn.Module, train: Feed, val: Feed) -> None:
        self._model = model
        count = min(MOST_SAMPLES, max(len(val), 1000))
        self._feeds = {"train": train.over(train.samples.limited(count, 0)), "val": val}
        self._weights = FlatWeights(prunable_weights(model))
        self._before = self._weights.read() if self._weights.tensors else None
        self.epochs: list[dict[str, float | None]] = []

    def after_epoch(self, epoch: int) -> None:
        record: dict[str, float | None] = {"epoch": epoch + 1}
        for name, feed in self._feeds.items():
            loss = correct = 0.0
            for inputs, labels in feed.batches() if len(feed) else ():
                logits = infer(self._model, inputs).float()
                known = labels.where(labels < logits.shape[1], -100)
                loss += float(cross_entropy(logits, known, reduction="sum")) / len(feed)
                correct += int((logits.argmax(1) == labels).sum()) / len(feed)
            record |= {f"{name}_loss": finite(loss), f"{name}_accuracy": correct}
        if self._before is not None:
            now = self._weights.read()
            change = float((now - self._before).norm() / self._before.norm())
            record["weight_change"] = finite(change)
            self._before = now
        self.epochs.append(record)
