"""From a budget to a plan. FLOPs and parameters are met on the cost model; latency and flash as measured."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch

from prunelab.methods.auto.allocation import Allocator, Plan
from prunelab.methods.auto.cuts import Cuts
from prunelab.methods.auto.meters import Meters
from prunelab.methods.job import Job
from prunelab.search import Bracket, Outcome, interpolating, search
from prunelab.structure.cost import Cost
from prunelab.structure.edits import Edit


@dataclass(frozen=True)
class Planned:
    """A plan, with its edits, the proxy of each measured kind of size, and the sizes that were measured."""

    plan: Plan
    edits: list[Edit]
    proxies: dict[str, float]
    measured: dict[str, float] = field(default_factory=dict)


def channel_multiple(job: Job, meters: Meters) -> int:
    """ONNX Runtime pads a convolution's channels to its vector's length, so other widths only waste time."""
    if job.round_to > 1 or "latency" not in meters.resources or job.example.ndim < 3:
        return job.round_to
    return 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8


class Planner:
    def __init__(self, cuts: Cuts, job: Job, meters: Meters, depth_discount: float) -> None:
        self._cuts, self._job, self._meters, self._discount = cuts, job, meters, depth_discount
        self._multiple, self._ceilings = channel_multiple(job, meters), dict[str, float](job.budget.ceilings)
        self._estimators = {kind: each.estimator(cuts.analysis.costs) for kind, each in meters.resources.items()}

    def within_budget(self) -> Planned:
        """Each measured kind of budget tightens a ceiling on its proxy until it is met."""
        planned, measured, analysis = self._solved({}), {}, self._cuts.analysis
        for kind, resource in reversed(self._meters.resources.items()):
            changed = planned.edits or analysis.model is not self._job.original
            size = self._meters.size(analysis.shaped(planned.edits), kind) if changed else resource.start
            if size > (ceiling := self._meters.ceiling(kind)):
                start = Bracket[Planned](Outcome(0, True), Outcome(planned.proxies[kind], False, measured=size))
                propose = partial(interpolating, ceiling=ceiling, near=resource.near)
                best = search(partial(self._attempt, kind), propose, start)
                assert best.result is not None
                self._ceilings[kind], size, planned = best.size, best.measured, best.result
            measured[kind] = size
        return replace(planned, measured=measured)

    def _attempt(self, kind: str, most: float) -> Outcome[Planned]:
        planned = self._solved({kind: most})
        size = self._meters.size(self._cuts.analysis.shaped(planned.edits), kind)
        if not (fits := size <= self._meters.ceiling(kind)) and planned.proxies[kind] > most + 1:
            raise self._meters.refusal(kind, size)
        return Outcome(planned.proxies[kind], fits, planned, size)

    def _solved(self, more: dict[str, float]) -> Planned:
        while True:
            self._require_reachable()
            self._cuts.measure()
            choices = self._cuts.choices(self._multiple, self._estimators, self._discount)
            plan = Allocator(choices, self._ceilings | more).solve()
            if (edits := self._cuts.edits(plan)) is not None:
                sizes = choices.sizes(plan.counts, plan.gone)
                return Planned(plan, edits, {kind: float(sizes[kind]) for kind in self._estimators})

    def _require_reachable(self) -> None:
        budget, choices = self._job.budget, self._cuts.choices(self._multiple, {})
        plan = Allocator(choices, budget.ceilings or {"flops": 1}).smallest()
        sizes = choices.sizes(plan.counts, plan.gone)
        held = " ".join(each.describe(budget.start.flops) for each in self._cuts.analysis.engine.held()[:2])
        reason = f"each group is then at its least width (option min_width), and each stage has one block. {held}"
        budget.require_reachable(Cost(round(float(sizes["flops"])), round(float(sizes["params"]))), reason.strip())
