"""From `steps` or `epochs` and the training options to a Trainer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from prunelab.api.session import require_at_least
from prunelab.api.subject import Subject
from prunelab.data import Feed
from prunelab.support.errors import PrunelabError, validated
from prunelab.training import Trainer, TrainingOptions


class Schedule:
    """How long and how to train. It is checked when it is made, which is before any data is read."""

    def __init__(
        self, steps: int | None, epochs: int | None, training: Mapping[str, Any] | None, per_phase: bool = False
    ) -> None:
        if steps is not None and epochs is not None:
            raise PrunelabError("Give `--steps` or `--epochs`, not both.")
        require_at_least(0, steps=steps, epochs=epochs)
        self._steps, self._epochs, self._per_phase = steps or 0, epochs or 0, per_phase
        self._options = validated(TrainingOptions, training or {}, "training setting")

    @property
    def trains(self) -> bool:
        return bool(self._steps or self._epochs)

    @property
    def chosen(self) -> frozenset[str]:
        """The names of the training options that the user set."""
        return frozenset(self._options.model_dump(exclude_none=True))

    def trainer(self, subject: Subject, feed: Feed, fresh: bool) -> Trainer:
        shape = subject.given.preprocessing.shape or ()
        if self._options.augment not in (None, "none") and len(shape) != 3:
            raise PrunelabError(f"`--augment {self._options.augment}` needs images. Use `--augment none`.")
        # Mirrored digits and letters are other symbols, and grey images are mostly those.
        photos = subject.data.kind == "images" and shape[0] == 3
        rows, published = bool(subject.data.reading), subject.is_published
        recipe = self._options.recipe(
            subject.model, fresh=fresh, photos=photos, rows=rows, device=feed.device, published=published
        )
        if self._per_phase and self._options.keep_best is None:
            # As in the papers.
            recipe = replace(recipe, keep_best=False)
        epoch = feed.steps_per_epoch(recipe.batch_size)
        steps, decay = self._steps or self._epochs * epoch, (self._options.decay_epochs or 0) * epoch
        recipe = replace(recipe, decay_steps=decay, period=steps if self._per_phase else 0)
        return Trainer(feed, recipe, steps, chosen=self.chosen)
