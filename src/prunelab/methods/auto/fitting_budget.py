"""From a budget to a plan. FLOPs and parameters are met on the cost model; latency and flash as measured."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import nn

from prunelab.errors import OutOfReachError
from prunelab.evaluation.latency import Timed, interleaved
from prunelab.exporters.c.sources import CModel
from prunelab.exporters.deployed import Deployed
from prunelab.methods.auto.allocation import Allocator, Plan
from prunelab.methods.auto.pricing import Pricing
from prunelab.methods.job import Job
from prunelab.structure.cost import Cost, measure_cost
from prunelab.structure.edits import Edit

# For each measured kind of budget: what stands in for it in the cost model, and how near the ceiling is near enough.
STAND_INS = {"latency": ("latency", 0.95), "flash": ("params", 0.985)}
MOST_MEASUREMENTS = 6


class Gauge:
    """Measures a model in the kinds of the job's budget that no formula gives."""

    def __init__(self, job: Job, int8: bool) -> None:
        self._job, self._int8 = job, int8
        self.kinds = [kind for kind in STAND_INS if any(limit.kind == kind for limit in job.budget.limits)]

    def size(self, model: nn.Module, kind: str) -> float:
        """Bytes of flash, or time as a share of the original's."""
        if kind == "flash":
            return CModel.of(self._deployed(model), self._int8).flash
        options = self._job.latency

        def share() -> float:
            before, after = interleaved([self._original, Timed(self._deployed(model), options)], options.seconds)
            return float(after.median / before.median)

        return self._job.trainer.journal.once("Timing", share)

    def ceiling(self, kind: str) -> float:
        limits = [limit for limit in self._job.budget.limits if limit.kind == kind]
        if kind == "latency":
            return min(float(limit.shares[0]) for limit in limits)
        return min(limit.ceiling(int(self.start(kind))) for limit in limits)

    def start(self, kind: str) -> float:
        return 1.0 if kind == "latency" else self._original_flash

    def within(self, model: nn.Module) -> dict[str, float] | None:
        """The measured sizes, if the model meets the whole budget."""
        if not self._job.budget.allows(measure_cost(model, self._job.example)):
            return None
        sizes = {kind: self.size(model, kind) for kind in self.kinds}
        return sizes if all(size <= self.ceiling(kind) for kind, size in sizes.items()) else None

    def refusal(self, kind: str, least: float) -> OutOfReachError:
        asked = " ".join(limit.text for limit in self._job.budget.limits if limit.kind == kind)
        size = (
            f"{least:,.0f} bytes (flash={least:.0f})"
            if kind == "flash"
            else f"latency={math.ceil(100 * least)}%, as measured"
        )
        return OutOfReachError(f"The budget {asked} is out of reach. The smallest size is {size}.")

    def _deployed(self, model: nn.Module) -> Deployed:
        return Deployed(model, self._job.train.preprocessing, self._job.classes)

    @cached_property
    def _original(self) -> Timed:
        return Timed(self._deployed(self._job.original), self._job.latency)

    @cached_property
    def _original_flash(self) -> float:
        return self.size(self._job.original, "flash")


def grain(job: Job, gauge: Gauge) -> int:
    """ONNX Runtime pads a convolution's channels to its vector's length, so other widths only waste time."""
    if job.round_to > 1 or "latency" not in gauge.kinds or job.example.ndim < 3:
        return job.round_to
    return 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


def smallest_cost(pricing: Pricing, job: Job, round_to: int) -> Cost:
    plan = Allocator(pricing.choices(round_to), job.budget.ceilings or {"flops": 1}).smallest()
    sizes = pricing.sizes(plan.counts, plan.gone)
    return Cost(round(float(sizes["flops"])), round(float(sizes["params"])))


def edits_within(pricing: Pricing, job: Job, gauge: Gauge, healing: float) -> tuple[Plan, list[Edit], dict[str, float]]:
    """Also gives the measured sizes. Each measured kind tightens a ceiling on its stand-in until it is met."""
    round_to, ceilings = grain(job, gauge), dict[str, float](job.budget.ceilings)

    def solved(more: dict[str, float]) -> tuple[Plan, list[Edit]]:
        while True:
            held = " ".join(each.describe(job.budget.start.flops) for each in pricing.engine.held()[:2])
            reason = f"each group is then at its least width (option min_width), and each stage has one block. {held}"
            job.budget.require_reachable(smallest_cost(pricing, job, round_to), reason.strip())
            pricing.measure()
            plan = Allocator(pricing.choices(round_to, healing), ceilings | more).solve()
            if (edits := pricing.edits(plan)) is not None:
                return plan, edits

    plan, edits = solved({})
    measured: dict[str, float] = {}
    for kind in gauge.kinds[::-1]:
        stand_in, near = STAND_INS[kind]

        def attempt(
            most: float, kind: str = kind, stand_in: str = stand_in
        ) -> tuple[float, float, tuple[Plan, list[Edit]]]:
            found = solved({stand_in: most})
            reached = float(pricing.sizes(found[0].counts, found[0].gone)[stand_in])
            return reached, gauge.size(pricing.shaped(found[1]), kind), found

        widest = float(pricing.sizes(plan.counts, plan.gone)[stand_in])
        size = (
            gauge.size(pricing.shaped(edits), kind) if edits or pricing.model is not job.original else gauge.start(kind)
        )
        if size > gauge.ceiling(kind):
            ceilings[stand_in], size, (plan, edits) = _largest_within(attempt, (widest, size), near, gauge, kind)
        measured[kind] = size
    return plan, edits, measured


def _largest_within(
    attempt: Callable[[float], tuple[float, float, tuple[Plan, list[Edit]]]],
    over: tuple[float, float],
    near: float,
    gauge: Gauge,
    kind: str,
) -> tuple[float, float, tuple[Plan, list[Edit]]]:
    """Regula falsi, between a (stand-in, measured size) that is over the ceiling and one that is under."""
    ceiling, under, best = gauge.ceiling(kind), (0.0, 0.0), None
    for count in range(4 * MOST_MEASUREMENTS):
        # Until one fits, each try aims lower, and the last at the smallest model.
        aim = ceiling * (1 + near) / 2 * (1 if best else max(0, 1 - 0.02 * count**2))
        most = under[0] + (over[0] - under[0]) * (aim - under[1]) / (over[1] - under[1])
        found = reached, size, _ = attempt(most)
        if size <= ceiling:
            if best and reached <= best[0]:
                break
            best, under = found, (reached, size)
        elif reached > most + 1:
            raise gauge.refusal(kind, size)
        else:
            over = reached, size
        if best and (best[1] >= near * ceiling or count + 1 >= MOST_MEASUREMENTS):
            break
    assert best is not None
    return best
