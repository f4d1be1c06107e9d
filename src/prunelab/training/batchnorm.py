"""BatchNorm statistics, estimated again after a change to the layers before them."""

from itertools import islice

from torch import Tensor, nn

from prunelab.data import Feed
from prunelab.data.batch import called
from prunelab.structure.modules.running import channels_last, evaluating
from prunelab.support import distributed
from prunelab.training.losses import Hook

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
    size = max(feed.inference_batch(), SMALLEST_BATCH)
    batches = feed.shuffled(size, "none")
    count = feed.steps_per_epoch(size)
    # A SyncBatchNorm waits for all ranks in each pass, so none may skip one.
    with distributed.alone(any(isinstance(norm, nn.SyncBatchNorm) for norm in norms)):
        own = distributed.share_of(range(count))
    with evaluating(model), channels_last(model, feed.example()), distributed.alone():
        try:
            for number, (inputs, _) in enumerate(islice(batches, count)):
                if number in own:
                    for norm in norms:
                        # A running mean, which leaves alone any layer that the pass does not reach.
                        norm.training, norm.momentum = True, 1 / (own.index(number) + 1)
                    called(model, inputs)
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum
    distributed.average(running_statistics(model), len(own))


def running_statistics(model: nn.Module) -> list[Tensor]:
    return [each for norm in batch_norms(model) for each in (norm.running_mean, norm.running_var) if each is not None]


class FrozenStatistics(Hook):
    """A hook that keeps BatchNorm on its stored statistics while the model trains."""

    def __init__(self, model: nn.Module) -> None:
        self._norms = batch_norms(model)

    def before_step(self, step: int) -> None:
        for norm in self._norms:
            norm.training = False
