"""One run: its seed, threads and device, its models with their data, its trainer and its checkpoints."""

import hashlib
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import torch

from prunelab.api.checks import Use
from prunelab.api.options import Options
from prunelab.api.reading import ModelLike, gather
from prunelab.api.seeding import seeded
from prunelab.api.subject import Subject
from prunelab.artifact import Model
from prunelab.data import Data, DataLike, Feed, TableOptions
from prunelab.structure.modules.tensors import weights_digest
from prunelab.support import distributed
from prunelab.support.clock import as_span, run_start
from prunelab.support.console import note
from prunelab.support.errors import PrunelabError
from prunelab.support.files import locked
from prunelab.support.version import __version__
from prunelab.tasks import Task
from prunelab.training import Journal, Trainer, TrainingSettings
from prunelab.training.allowance import Allowance, Clock, Nominal

RUNS = "run-" + "[0-9a-f]" * 16
PARTS_OF_A_RUN = ("weights", "data", "training settings", "steps", "settings", "versions or kind of device")
NOTABLY_LATE = 1.1


@dataclass(frozen=True)
class Session:
    """The set-up that the public functions share."""

    options: Options
    device: torch.device
    started: float = field(default_factory=run_start)

    @classmethod
    @contextmanager
    def open(cls, options: Options) -> Iterator["Session"]:
        """Join any other ranks, and set the seed and threads until the session ends."""
        with (
            distributed.joined(options.distributed),
            seeded(options.seed, options.threads, options.device, options.quiet) as device,
        ):
            session = cls(options, device)
            yield session
            taken = time.monotonic() - session.started
            if options.seconds and taken > NOTABLY_LATE * options.seconds:
                note(
                    f"The run took {as_span(taken)}, which is more than `--time` gave: its work was slower than timed."
                )

    def read(self, models: Sequence[ModelLike], data: DataLike, needs_labels: bool = False) -> Data:
        """Read the data, with any separate parts, as these models must have it."""
        options, reading = self.options, TableOptions(seed=self.options.seed)
        parts = data, options.val, options.test
        return gather(models, *parts, reading, not needs_labels, options.preprocessing, options.task)

    def subject(
        self, model: ModelLike, data: Data, use: Use = "change", new_head: bool = False, task: Task | None = None
    ) -> Subject:
        """Open a model and bind it to the data. `task` counts if the user named none."""
        options = self.options
        asked = options.task or task
        return Subject.of(model, data, options.preprocessing, self.device, options.seed, new_head, use, asked)

    def trainer(self, subject: Subject, feed: Feed, from_scratch: bool) -> Trainer:
        """Return a trainer with the user's settings and steps, and defaults that suit the model and the data."""
        chosen = self.options.training_options
        shape = subject.preprocessing.shape or ()
        settings = chosen.filled_in(
            subject.model,
            fresh=from_scratch,
            # Mirrored digits and letters are other symbols, and grey images are mostly those.
            photos=subject.data.kind == "images" and shape[0] == 3,
            rows=bool(subject.data.reading),
            device=feed.device,
            published=subject.is_published,
        )
        return self.trainer_with(settings, feed)

    def trainer_with(self, settings: TrainingSettings, feed: Feed) -> Trainer:
        """Return a trainer with these settings, and the user's steps or time."""
        options, chosen = self.options, self.options.training_options
        if chosen.augment not in (None, "none") and len(feed.preprocessing.shape or ()) != 3:
            raise PrunelabError(f"`--augment {chosen.augment}` needs images. Use `--augment none`.")
        if options.per_phase and chosen.keep_best is None:
            # As in the papers.
            settings = replace(settings, keep_best=False)
        steps_per_epoch = feed.steps_per_epoch(settings.batch_size)
        steps = options.steps or (options.epochs or 0) * steps_per_epoch
        decay_steps = (chosen.decay_epochs or 0) * steps_per_epoch
        settings = replace(settings, decay_steps=decay_steps, period=steps if options.per_phase else 0)
        return Trainer(feed, settings, steps, chosen=options.training_chosen, allowance=self._allowance())

    def _allowance(self) -> Allowance | None:
        options = self.options
        if options.seconds:
            return Clock(self.started, self.started + options.seconds)
        return Nominal(options.default_seconds) if options.default_seconds else None

    @contextmanager
    def resumable(self, subject: Model, trainer: Trainer, val: Feed, *settings: object) -> Iterator[None]:
        """Give the trainer a journal that the same run finds again. `settings` are all else that decides it."""
        if self.options.checkpoint is None and distributed.world_size() == 1:
            yield
            return
        # A Dataset's transforms may draw random numbers when it is fingerprinted.
        with seeded(0):
            samples = [(feed.samples.fingerprint(), feed.sample_digest()) for feed in (trainer.feed, val)]
        weights = weights_digest(subject.model)
        preprocessing = subject.preprocessing.model_dump()
        software = [__version__, version("torch"), self.device.type]
        length = trainer.allowed, self.options.seconds, self.options.default_seconds
        rest = [trainer.settings, length, settings, software]
        # A Dataset's transforms may have a generator of their own, so only the labels must agree.
        _require_alike([weights, [preprocessing, [fingerprint for fingerprint, _ in samples]], *rest])
        run = [weights, [preprocessing, samples], *rest]
        name = f"run-{hashlib.sha256(ascii(run).encode()).hexdigest()[:16]}"
        with distributed.only_on_rank_zero(lambda: self._journal(name, trainer, str(self.device))):
            yield

    @contextmanager
    def _journal(self, name: str, trainer: Trainer, device: str) -> Iterator[None]:
        if self.options.checkpoint is None:
            yield
            return
        folder = Path(self.options.checkpoint).expanduser() / name
        if not folder.exists() and any(folder.parent.glob(RUNS)):
            cause = f"The checkpoints in {folder.parent} are of another model, data or settings"
            note(f"{cause}, so this run starts afresh.")
        with locked(folder.with_suffix(".lock"), folder.parent):
            # What a kill in the middle of a write left.
            for scratch in folder.glob(".*.pt"):
                scratch.unlink()
            trainer.journal = Journal(folder, self.options.checkpoint_every, device)
            yield


def _require_alike(run: list[object]) -> None:
    first, *others = distributed.all_gather(list(map(ascii, run)))
    for rank, own in enumerate(others, 1):
        for what, expected, found in zip(PARTS_OF_A_RUN, first, own, strict=True):
            if found != expected:
                raise PrunelabError(
                    f"Ranks 0 and {rank} differ in their {what}. Give every rank the same model, all of the data, and "
                    "the same settings: prunelab shares out the batches itself."
                )


def discard_checkpoints(folder: Path, only_if_empty: bool = False) -> None:
    """Delete the runs' checkpoints, and then the folder if it has no other files."""
    if not only_if_empty:
        for run in folder.glob(RUNS):
            shutil.rmtree(run, ignore_errors=True)
        for lock in folder.glob(f"{RUNS}.lock"):
            lock.unlink()
    with suppress(OSError):
        folder.rmdir()
