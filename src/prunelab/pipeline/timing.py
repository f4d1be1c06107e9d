"""The fresh timing of a pruned model's export beside the given model's, and what it says about a latency budget."""

from dataclasses import dataclass

from prunelab.artifact.quantization import Precision
from prunelab.console import warn
from prunelab.methods.budget import Budget, Limit
from prunelab.targets.deployed import Deployed
from prunelab.targets.target import TimedTarget
from prunelab.targets.timing import Timing, interleaved

# A speed-up below this is within what two timings of one model can differ by.
LEAST_SPEEDUP = 1.05
# A timing that misses its budget, or that a busy machine spoilt, is replaced by one that is this much longer.
LONGER = 3


@dataclass(frozen=True)
class PairedTiming:
    """Two timings that were taken in turns."""

    given: Timing
    pruned: Timing

    @classmethod
    def run(cls, target: TimedTarget, given: Deployed, pruned: Deployed, limits: list[Limit]) -> "PairedTiming":
        timing = cls(*interleaved([target.timed(given), target.timed(pruned)], target.timing.seconds))
        if limits and not timing.meets(limits):
            timing = cls(*interleaved([target.timed(given), target.timed(pruned)], LONGER * target.timing.seconds))
        return timing

    @property
    def speedup(self) -> float:
        return self.given.median / self.pruned.median

    @property
    def spread(self) -> float:
        return max(self.given.spread, self.pruned.spread)

    @property
    def busy(self) -> bool:
        return self.given.busy or self.pruned.busy

    def ceiling(self, limits: list[Limit]) -> float:
        """Return the tightest limit, as a share of the given model's time."""
        return min(float(each.shares[0]) if each.shares else each.count / self.given.median for each in limits)

    def meets(self, limits: list[Limit]) -> bool | None:
        """Say whether the limits are met. That is None if the timing says yes on a machine too busy to trust."""
        if 1 / self.speedup > self.ceiling(limits):
            return False
        return None if self.busy else True

    def sizes(self, limits: list[Limit]) -> dict[str, tuple[float, float, float]]:
        """Return the time, its ceiling and the time at the start: as shares, and in milliseconds if a limit is."""
        shares = 1 / self.speedup, self.ceiling(limits), 1.0
        if not (counts := [each.count for each in limits if not each.shares]):
            return {"latency": shares}
        return {"latency": shares, "latency_ms": (self.pruned.median, min(counts), self.given.median)}


def warn_if_busy(*timings: Timing) -> None:
    if any(timing.busy for timing in timings):
        spread, share = max(each.spread for each in timings), min(1.0, *(each.cpu_share for each in timings))
        warn(
            f"The machine is busy: the times have a spread of {spread:.0%}, and this process had {share:.0%} of a "
            "core. Time the model again when it is idle, with `evaluate --latency`."
        )


def warn_of_speed(timing: PairedTiming, limits: list[Limit], budget: Budget, precision: Precision) -> None:
    warn_if_busy(timing.given, timing.pruned)
    if limits and timing.meets(limits) is False:
        asked = " ".join(limit.text for limit in limits)
        warn(
            f"The budget {asked} is missed: the export measures {timing.pruned.median:.3g} ms, or "
            f"{1 / timing.speedup:.1%} of the time. Ask for a little less, on an idle machine."
        )
    elif timing.speedup < LEAST_SPEEDUP and not limits:
        remedy = _remedy(budget, precision)
        warn(f"The result is not faster: it runs at {timing.speedup:.2f}x the speed of the model given. {remedy}")


def _remedy(budget: Budget, precision: Precision) -> str:
    if any(limit.kind == "weights" for limit in budget.limits):
        return "Zeros save time only in the C export. For other runtimes, use `--method auto` and `--keep latency=50%`."
    if precision == "int8":
        return "int8 saves little time for this model on this processor. To cut it too, ask for `--keep latency=70%`."
    return "To prune for time, ask `auto` for `--keep latency=50%`, and try `--precision int8`."
