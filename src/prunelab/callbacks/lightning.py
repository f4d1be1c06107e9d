"""Percentile Pruning in a Lightning `Trainer`."""

from typing import TYPE_CHECKING, Any

from prunelab.callbacks.pruning import PruningCallback
from prunelab.support.errors import from_extra

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = from_extra("lightning.pytorch", "lightning").Callback


class PercentilePruning(PruningCallback, Callback):
    """A Lightning callback that prunes the module while `Trainer.fit` trains it.

    The cut weights' values and the masks are part of each checkpoint, so `fit(ckpt_path=...)` goes on from there.

    Examples:
        >>> from lightning import Trainer
        >>> trainer = Trainer(accelerator="cpu", logger=False, callbacks=[PercentilePruning("10%", timing="epoch")])
    """

    _loaded: dict[str, Any] | None = None
    _last_step = 0

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        # Lightning gives infinity or -1 for a training that has no set end.
        steps = trainer.estimated_stepping_batches
        self._start(pl_module, int(steps) if 0 < steps < float("inf") else None, self._loaded)
        self._loaded, self._last_step = None, trainer.global_step

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # While gradients accumulate, the optimiser has not stepped.
        if trainer.global_step != self._last_step:
            self._last_step = trainer.global_step
            self.pruner.step()
        # Validation, and the checkpoint that may go with it, come before `on_train_epoch_end`.
        if trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches:
            self.pruner.epoch_end()

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self.pruner.finish()

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or (self._pruner.state_dict() if self._pruner else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict
