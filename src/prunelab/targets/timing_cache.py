"""Timings that are kept on disk, in a file for each processor, runtime version, batch size and thread count."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Annotated

import torch
from pydantic import BaseModel, Field

from prunelab.errors import PrunelabError
from prunelab.files import cache_folder, read_json, write_text
from prunelab.targets.timing import LEAST_CPU_SHARE

# Changes whenever the way of timing a layer does.
METHOD = 1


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
