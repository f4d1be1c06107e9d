"""Percentile Pruning in a `transformers.Trainer`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from prunelab.callbacks.pruning import PruningCallback
from prunelab.libraries.checkpoints import read_torch_file
from prunelab.support.errors import PrunelabError, from_extra
from prunelab.support.files import replacing

if TYPE_CHECKING:
    from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
else:
    TrainerCallback = from_extra("transformers", "hf").TrainerCallback

STATE_FILE = "percentile_pruner.pt"


class PercentilePruning(PruningCallback, TrainerCallback):
    """A `transformers` callback that prunes the model while `Trainer.train` trains it.

    Each checkpoint's folder gets the cut weights' values and the masks, so `resume_from_checkpoint` goes on from there.

    Examples:
        >>> callback = PercentilePruning("10%", timing="epoch")  # for Trainer(model, args, callbacks=[callback])
    """

    _is_within_epoch = _is_finished = False

    def on_train_begin(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: Any
    ) -> None:
        self._start(kwargs["model"], state.max_steps, _saved_state(args, state) if state.global_step else None)
        self._is_within_epoch = self._is_finished = False

    def on_step_end(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: Any
    ) -> None:
        self.pruner.step()
        # A checkpoint at an epoch's last step comes before `on_epoch_end`, and must hold that epoch's cut.
        self._is_within_epoch = not float(state.epoch or 0).is_integer()
        if not self._is_within_epoch:
            self.pruner.epoch_end()
        if state.global_step >= state.max_steps:
            self._finish()

    def on_epoch_end(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: Any
    ) -> None:
        if control.should_training_stop:
            # Not in `on_train_end`, by when the best checkpoint may have taken the place of the weights.
            self._finish()
        elif self._is_within_epoch:
            # The data has no length, so the count of epochs could not show their end.
            self._is_within_epoch = False
            self.pruner.epoch_end()

    def on_save(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: Any
    ) -> None:
        if args.should_save:
            with replacing(_checkpoint(args, state) / STATE_FILE, locks=False) as scratch:
                torch.save(self.pruner.state_dict(), scratch)

    def _finish(self) -> None:
        if not self._is_finished:
            self._is_finished = True
            self.pruner.finish()


def _checkpoint(args: "TrainingArguments", state: "TrainerState") -> Path:
    return Path(args.output_dir or "", f"checkpoint-{state.global_step}")


def _saved_state(args: "TrainingArguments", state: "TrainerState") -> dict[str, Any]:
    """Read the pruner's state. The trainer does not tell its callbacks which folder it resumes from."""
    named = args.resume_from_checkpoint
    file = (Path(named) if isinstance(named, str) else _checkpoint(args, state)) / STATE_FILE
    if not file.is_file():
        raise PrunelabError(
            f"Training resumes at step {state.global_step}, and there is no {file} with the values of the cut weights. "
            "If the checkpoint is elsewhere, name it in TrainingArguments(resume_from_checkpoint=...) too."
        )
    saved: dict[str, Any] = read_torch_file(file, "cpu")
    return saved
