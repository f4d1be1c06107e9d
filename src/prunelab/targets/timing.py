"""Time in ONNX Runtime on this machine's CPU."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from prunelab.targets.deployed import Deployed

WARM_UP_RUNS = 3
# A turn is long enough for a model to have the cache to itself, and short enough for drift to hit all alike.
TURN_SECONDS = 0.02
FEWEST_TURNS = 10


class LatencyOptions(BaseModel):
    """`watts` and `grid_intensity`, in grams of CO2 for a kWh, are assumptions for the estimate."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    batch: int = Field(1, ge=1, le=2**16)
    threads: int = Field(1, ge=1, le=1024)
    seconds: float = Field(1.0, gt=0, le=3600)
    watts: float = Field(15.0, gt=0)
    grid_intensity: float = Field(480.0, ge=0)


@dataclass(frozen=True)
class Timing:
    """Of one batch, in milliseconds."""

    median: float
    p95: float
    runs: int

    def to_fields(self, options: LatencyOptions) -> dict[str, Any]:
        settings = options.model_dump(exclude={"seconds"}) | {"runs": self.runs, "runtime": "ONNX Runtime, CPU"}
        return {"latency_ms": self.median, "latency_p95_ms": self.p95, "latency_settings": settings}


class Timed:
    """A model that is ready to be timed."""

    def __init__(self, deployed: Deployed, options: LatencyOptions) -> None:
        from prunelab.targets.onnx_runtime.onnx_file import INPUT, onnx_of, session_of

        self._session = session_of(onnx_of(deployed), options.threads)
        self._inputs = {INPUT: deployed.made_up_inputs(options.batch).numpy()}

    def once(self) -> float:
        started = time.perf_counter()
        self._session.run(None, self._inputs)
        return time.perf_counter() - started


def interleaved(models: Sequence[Timed], seconds: float) -> list[Timing]:
    """The models take turns, for about `seconds` each."""
    times: list[list[float]] = [[] for _ in models]
    for model in models:
        for _ in range(WARM_UP_RUNS):
            model.once()
    for _ in range(max(FEWEST_TURNS, round(seconds / TURN_SECONDS))):
        for model, found in zip(models, times, strict=True):
            end = time.perf_counter() + TURN_SECONDS
            found.append(model.once())
            while time.perf_counter() < end:
                found.append(model.once())
        if min(map(len, times)) >= 2 * FEWEST_TURNS and min(map(sum, times)) >= seconds:
            break
    return [Timing(1000 * float(np.median(each)), 1000 * float(np.percentile(each, 95)), len(each)) for each in times]


def latency_fields(models: Sequence[Deployed], options: LatencyOptions) -> list[dict[str, Any]]:
    """For each model, those of a Measurement."""
    timings = interleaved([Timed(model, options) for model in models], options.seconds)
    return [timing.to_fields(options) for timing in timings]
