"""BatchNorm statistics, estimated again after a change to the layers before them."""

from torch import nn

from prunelab.data import Feed
from prunelab.data.batch import called
from prunelab.structure.running import channels_last, evaluating
from prunelab.training.hooks import Hook

# Normalising by a small batch's own statistics would add noise to every later layer's estimate.
SMALLEST_BATCH = 32


def batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


def reestimate_batchnorm(model: nn.Module, feed: Feed) -> None:
    """Replace the running statistics by their mean over the feed's batches. No weight changes."""
    norms = [norm for norm in batch_norms(model) if norm.track_running_stats]
    if not norms or len(feed) < 2:
        return
    momenta = [norm.momentum for norm in norms]
    batches = feed.shuffled(size := max(feed.inference_batch(), SMALLEST_BATCH), "none")
    with evaluating(model), channels_last(model, feed.example()):
        try:
            for done in range(feed.steps_per_epoch(size)):
                for norm in norms:
                    # A running mean, which leaves alone any layer that the pass does not reach.
                    norm.training, norm.momentum = True, 1 / (done + 1)
                called(model, next(batches)[0])
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum


class FrozenStatistics(Hook):
    """Keeps BatchNorm on its stored statistics while the model trains."""

    def __init__(self, model: nn.Module) -> None:
        self._norms = batch_norms(model)

    def before_step(self, step: int) -> None:
        for norm in self._norms:
            norm.training = False
