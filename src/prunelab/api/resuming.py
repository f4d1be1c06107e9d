"""A folder of checkpoints, which has a subfolder for each run: the same model, data and settings find theirs again."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from os import PathLike
from pathlib import Path

from prunelab.api.session import runtime
from prunelab.api.subject import Subject
from prunelab.data import Feed
from prunelab.structure.modules.tensors import weights_digest
from prunelab.support import distributed
from prunelab.support.console import note
from prunelab.support.errors import PrunelabError
from prunelab.support.files import locked
from prunelab.training import Journal, Trainer

RUNS = "run-" + "[0-9a-f]" * 16
PARTS_OF_A_RUN = ("weights", "data", "training settings", "steps", "settings", "versions or kind of device")


@dataclass(frozen=True)
class Checkpoints:
    """Where a run saves its state, if anywhere, and the seconds between saves."""

    folder: str | PathLike[str] | None
    every: float | None = None

    def __post_init__(self) -> None:
        if self.every is not None and not self.every >= 0:
            raise PrunelabError(f"`--checkpoint-every` takes seconds, from 0, not {self.every}.")

    @contextmanager
    def kept_for(self, subject: Subject, trainer: Trainer, val: Feed, *settings: object) -> Iterator[None]:
        """Give the trainer its journal for a while. `settings` are all else that decides the weights."""
        if self.folder is None and distributed.world_size() == 1:
            yield
            return
        # A Dataset's transforms may draw random numbers when it is fingerprinted.
        with runtime(0):
            samples = [(feed.samples.fingerprint(), feed.sample_digest()) for feed in (trainer.feed, val)]
        weights, preprocessing = weights_digest(subject.model), subject.given.preprocessing.model_dump()
        software = [version("prunelab"), version("torch"), subject.device.type]
        rest = [trainer.recipe, trainer.allowed, settings, software]
        # A Dataset's transforms may have a generator of their own, so only the labels must agree.
        _require_alike([weights, [preprocessing, [fingerprint for fingerprint, _ in samples]], *rest])
        run = [weights, [preprocessing, samples], *rest]
        name = f"run-{hashlib.sha256(ascii(run).encode()).hexdigest()[:16]}"
        with distributed.only_on_rank_zero(lambda: self._opened(name, trainer, str(subject.device))):
            yield

    @contextmanager
    def _opened(self, name: str, trainer: Trainer, device: str) -> Iterator[None]:
        if self.folder is None:
            yield
            return
        folder = Path(self.folder).expanduser() / name
        if not folder.exists() and any(folder.parent.glob(RUNS)):
            cause = f"The checkpoints in {folder.parent} are of another model, data or settings"
            note(f"{cause}, so this run starts afresh.")
        with locked(folder.with_suffix(".lock"), folder.parent):
            # What a kill in the middle of a write left.
            for scratch in folder.glob(".*.pt"):
                scratch.unlink()
            trainer.journal = Journal(folder, self.every, device)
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
