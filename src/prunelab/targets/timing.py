"""Timing whole models on this machine, in turns, and the timings that are kept on disk."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Protocol

import numpy as np
import torch
from pydantic import BaseModel, Field

from prunelab.support import distributed
from prunelab.support.errors import PrunelabError
from prunelab.support.files import cache_folder, read_json, write_text

WARM_UP_RUNS = 3
# A turn is long enough for a model to have the cache to itself, and short enough for drift to hit all alike.
TURN_SECONDS = 0.02
FEWEST_TURNS = 10
# The machine counts as busy beyond this spread, or if the process had less than this share of one core.
MOST_SPREAD, LEAST_CPU_SHARE = 0.15, 0.8


class LatencyOptions(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """How to time a model. `watts` and `grid_intensity` (grams of CO2 a kWh) are assumed for the energy estimate."""

    batch: int = Field(1, ge=1, le=2**16)
    threads: int = Field(1, ge=1, le=1024)
    seconds: float = Field(1.0, gt=0, le=3600)
    watts: float = Field(15.0, gt=0)
    grid_intensity: float = Field(480.0, ge=0)


class Timed(Protocol):
    """A model that is ready to be timed."""

    def once(self) -> float:
        """Run one batch, and return the seconds that it took."""


@dataclass(frozen=True)
class Stopwatch:
    """A model that is timed by calling `run`."""

    run: Callable[[], object]

    def once(self) -> float:
        started = time.perf_counter()
        self.run()
        return time.perf_counter() - started


@dataclass(frozen=True)
class Predicted:
    """A model whose time on another machine is predicted."""

    seconds: float

    def once(self) -> float:
        return self.seconds


@dataclass(frozen=True)
class Timing:
    """The time of one batch, in milliseconds.

    `spread` is the range of the middle half of the turns, over their median. `cpu_share` is the share of a core that
    the process had meanwhile. A time that is predicted has no `runs`.
    """

    median: float
    p95: float
    runs: int
    spread: float = 0.0
    cpu_share: float = 1.0

    @property
    def busy(self) -> bool:
        return self.spread > MOST_SPREAD or self.cpu_share < LEAST_CPU_SHARE

    def to_fields(self, options: LatencyOptions, runtime: str) -> dict[str, Any]:
        """Return the latency fields of a `Measurement`."""
        settings = options.model_dump(exclude={"seconds"}) | {"runs": self.runs, "runtime": runtime}
        settings |= {"spread": self.spread, "busy": self.busy} | ({} if self.runs else {"predicted": True})
        return {"latency_ms": self.median, "latency_p95_ms": self.p95, "latency_settings": settings}


def interleaved(models: Sequence[Timed], seconds: float) -> list[Timing]:
    """Time the models in turns, for about `seconds` each."""
    if all(isinstance(model, Predicted) for model in models):
        return [Timing(1000 * model.once(), 1000 * model.once(), runs=0) for model in models]
    return distributed.on_rank_zero(lambda: _in_turns(models, seconds))


def _in_turns(models: Sequence[Timed], seconds: float) -> list[Timing]:
    turns: list[list[list[float]]] = [[] for _ in models]  # seconds by model, turn and run
    for model in models:
        for _ in range(WARM_UP_RUNS):
            model.once()
    started, worked = time.perf_counter(), time.process_time()
    for _ in range(max(FEWEST_TURNS, round(seconds / TURN_SECONDS))):
        for model, own in zip(models, turns, strict=True):
            end = time.perf_counter() + min(TURN_SECONDS, seconds / 2)
            own.append([model.once()])
            while time.perf_counter() < end:
                own[-1].append(model.once())
        runs = [[each for turn in own for each in turn] for own in turns]
        if min(map(len, runs)) >= 2 * FEWEST_TURNS and min(map(sum, runs)) >= seconds:
            break
    cpu_share = (time.process_time() - worked) / (time.perf_counter() - started)
    return [_summary(own, cpu_share) for own in turns]


def _summary(turns: list[list[float]], cpu_share: float) -> Timing:
    runs = 1000 * np.concatenate(turns)
    low, middle, high = np.percentile([np.median(turn) for turn in turns], [25, 50, 75])
    spread = float((high - low) / middle)
    return Timing(float(np.median(runs)), float(np.percentile(runs, 95)), len(runs), spread, cpu_share)


# Changes whenever the way of timing a layer does.
METHOD = 2


class _Content(BaseModel):
    machine: dict[str, str | int]
    seconds: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]]


@cache
def processor() -> str:
    """Return the processor's name and its instruction sets."""
    facts = torch.cpu.get_capabilities()
    return " ".join([str(facts["cpu_name"]), *sorted(name for name, has in facts.items() if has is True)])


class TimingCache:
    """Seconds by key. A file that is damaged, or is another machine's, counts as empty and is written anew."""

    def __init__(self, runtime: str, batch: int, threads: int) -> None:
        self._machine: dict[str, str | int] = {"processor": processor(), "runtime": runtime, "method": METHOD}
        self._machine |= {"batch": batch, "threads": threads}
        digest = hashlib.sha256(json.dumps(self._machine).encode()).hexdigest()[:16]
        self.file = cache_folder() / f"timings-{digest}.json"
        self.seconds = self._read()

    def fill(self, keys: Sequence[str], measure: Callable[[], Sequence[float]]) -> None:
        """Measure the seconds for these keys, unless all are there. What a busy machine gave is not kept on disk."""
        if all(key in self.seconds for key in keys):
            return
        started, worked = time.perf_counter(), time.process_time()
        found = {key: max(seconds, 1e-12) for key, seconds in zip(keys, measure(), strict=True)}
        self.seconds |= found
        if time.process_time() - worked >= LEAST_CPU_SHARE * (time.perf_counter() - started):
            # Another run may have added its own since. And a cache that cannot be written only costs time.
            with suppress(PrunelabError):
                write_text(self.file, json.dumps({"machine": self._machine, "seconds": self._read() | found}))

    def _read(self) -> dict[str, float]:
        with suppress(ValueError):
            content = _Content.model_validate(read_json(self.file, self.file.parent, ""))
            if content.machine == self._machine:
                return content.seconds
        return {}
