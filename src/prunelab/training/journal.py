"""Checkpoints. A run that starts again replays its own code, and reads each stage that it had done instead of doing it.

That works for any method, since a run is a fixed sequence of stages once its seed and settings are given.
"""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
from torch import nn

from prunelab.libraries.checkpoints import read_torch_file
from prunelab.support import distributed
from prunelab.support.console import note, warn
from prunelab.support.distributed import generator_states, set_generator_states
from prunelab.support.errors import PrunelabError, explained
from prunelab.support.files import replacing

State: TypeAlias = dict[str, Any]
Value = TypeVar("Value")

EVERY_SECONDS = 10.0
# By default, a large model is saved so much less often that this share of the time goes on saving.
SHARE_OF_TIME = 0.02


class Journal:
    """A run's checkpoints: a file for each stage in `folder`, or without a folder none. Stages do not nest.

    A state holds tensors and plain data only, and is read onto `device`. `earlier_seconds` is the time that the stages
    which were read had taken. Of several ranks, only rank 0 has a folder, and hands on what it reads.
    """

    def __init__(self, folder: Path | None = None, every: float | None = None, device: str = "cpu") -> None:
        self.folder, self._device, self._every = folder, device, every
        self.earlier_seconds = 0.0
        self._numbers = itertools.count()
        self._warned = False
        self._due = time.monotonic() + (EVERY_SECONDS if every is None else every)

    def stage(self, name: str, model: nn.Module | None = None) -> "Stage":
        shapes = [tuple(tensor.shape) for tensor in model.state_dict().values()] if model and self.folder else []
        return Stage(self, next(self._numbers), f"{name} {shapes}")

    def once(self, name: str, compute: Callable[[], Value], shared: bool = False) -> Value:
        """Compute a value, or read it back on resuming: for what is slow, or would not come out the same again.

        Of several ranks, all get rank 0's value. It alone computes, unless the work is `shared` out.
        """
        stage = self.stage(name)
        state = stage.resume()
        if state is None:
            state = {"value": distributed.from_rank_zero(compute()) if shared else distributed.on_rank_zero(compute)}
            stage.save(state.copy)
        value: Value = state["value"]
        return value

    @property
    def is_due(self) -> bool:
        return self.folder is not None and time.monotonic() >= self._due

    def read(self, number: int, name: str) -> State | None:
        if self.folder is None or not self._file(number).exists():
            return None
        file = self._file(number)
        try:
            with explained(f"Cannot read the checkpoint {file}"):
                entry: State = read_torch_file(file, self._device)
                if entry["name"] != name:
                    raise ValueError("the run has taken another course this time")
        except PrunelabError as error:
            warn(f"{error} The work from there on is done again.")
            for later in self.folder.glob("*.pt"):
                if later.name >= file.name:
                    later.unlink()
            return None
        if not self.earlier_seconds:
            note(f"Resuming from the checkpoint in {self.folder.parent}")
        self.earlier_seconds += entry["seconds"]
        return entry

    def write(self, number: int, entry: State) -> None:
        started = time.monotonic()
        try:
            with replacing(self._file(number), locks=False) as scratch:
                torch.save(entry, scratch)
        except PrunelabError as error:
            # The result is smaller than a checkpoint, and may yet fit.
            if not self._warned:
                warn(f"{error} The disk may be full. The run goes on, but may not be able to resume or to save.")
            self._warned = True
        usual = max(EVERY_SECONDS, (time.monotonic() - started) / SHARE_OF_TIME)
        self._due = time.monotonic() + (usual if self._every is None else self._every)

    def _file(self, number: int) -> Path:
        assert self.folder is not None
        return self.folder / f"{number:06}.pt"


class Stage:
    """One resumable part of a run. The random generators are saved and put back with its state."""

    def __init__(self, journal: Journal, number: int, name: str) -> None:
        self._journal, self._number, self._name = journal, number, name
        self._started = time.perf_counter()

    def resume(self) -> State | None:
        entry = distributed.on_rank_zero(lambda: self._journal.read(self._number, self._name))
        if entry is None:
            return None
        set_generator_states(entry["generators"])
        self._started = time.perf_counter() - entry["seconds"]
        state: State = entry["state"]
        return state

    def save(self, state: Callable[[], State]) -> None:
        if self._journal.folder is not None:
            seconds = time.perf_counter() - self._started
            entry = {"name": self._name, "seconds": seconds, "generators": generator_states(), "state": state()}
            self._journal.write(self._number, entry)

    def save_if_due(self, state: Callable[[], State]) -> None:
        if self._journal.is_due:
            self.save(state)
