"""The fresh timing of a pruned model's export beside the given model's, and what it says about a latency budget."""

from collections.abc import Sequence
from dataclasses import dataclass

from prunelab.artifact.quantization import Precision
from prunelab.methods import Budget, Limit
from prunelab.support.console import warn
from prunelab.targets.deployed import Deployed
from prunelab.targets.target import TimedTarget
from prunelab.targets.timing import Timing, interleaved

# A speed-up below this is within what two timings of one model can differ by.
LEAST_SPEEDUP = 1.05
# A timing that misses its budget, or that a busy machine spoilt, is replaced by one that is this much longer.
LONGER = 3


@dataclass(frozen=True)
class PairedTiming:
    """Two timings that were taken in turns, and the latency `limits` that the second is to meet."""

    given: Timing
    pruned: Timing
    limits: Sequence[Limit] = ()

    @classmethod
    def run(cls, target: TimedTarget, given: Deployed, pruned: Deployed, limits: Sequence[Limit]) -> "PairedTiming":
        def timed_for(seconds: float) -> PairedTiming:
            before, after = interleaved([target.timed(given), target.timed(pruned)], seconds)
            return cls(before, after, limits)

        timing = timed_for(target.timing.seconds)
        return timed_for(LONGER * target.timing.seconds) if limits and not timing.met() else timing

    @property
    def speedup(self) -> float:
        return self.given.median / self.pruned.median

    def ceiling(self) -> float:
        """Return the tightest limit, as a share of the given model's time."""
        return min(float(each.shares[0]) if each.shares else each.count / self.given.median for each in self.limits)

    def met(self) -> bool | None:
        """Say whether the limits are met. That is None if the timing says yes on a machine too busy to trust."""
        if 1 / self.speedup > self.ceiling():
            return False
        return None if self.given.busy or self.pruned.busy else True

    def sizes(self) -> dict[str, tuple[float, float, float]]:
        """Return the time, its ceiling and the time at the start: as shares, and in milliseconds if a limit is."""
        shares = 1 / self.speedup, self.ceiling(), 1.0
        if not (counts := [each.count for each in self.limits if not each.shares]):
            return {"latency": shares}
        return {"latency": shares, "latency_ms": (self.pruned.median, min(counts), self.given.median)}


def warn_if_busy(*timings: Timing) -> None:
    if any(timing.busy for timing in timings):
        spread, share = max(each.spread for each in timings), min(1.0, *(each.cpu_share for each in timings))
        warn(
            f"The machine is busy: the times have a spread of {spread:.0%}, and this process had {share:.0%} of a "
            "core. Time the model again when it is idle, with `evaluate --latency`."
        )


def warn_of_speed(timing: PairedTiming, budget: Budget, precision: Precision) -> None:
    warn_if_busy(timing.given, timing.pruned)
    if timing.limits and timing.met() is False:
        asked = " ".join(limit.text for limit in timing.limits)
        warn(
            f"The budget {asked} is missed: the export measures {timing.pruned.median:.3g} ms, or "
            f"{1 / timing.speedup:.1%} of the time. Ask for a little less, on an idle machine."
        )
    elif timing.speedup < LEAST_SPEEDUP and not timing.limits:
        remedy = _remedy(budget, precision)
        warn(f"The result is not faster: it runs at {timing.speedup:.2f}x the speed of the model given. {remedy}")


def _remedy(budget: Budget, precision: Precision) -> str:
    if budget.of_kind("weights"):
        return "Zeros save time only in the C export. For other runtimes, use `--method auto` and `--keep latency=50%`."
    if precision == "int8":
        return "int8 saves little time for this model on this processor. To cut it too, ask for `--keep latency=70%`."
    return "To prune for time, ask `auto` for `--keep latency=50%`, and try `--precision int8`."
