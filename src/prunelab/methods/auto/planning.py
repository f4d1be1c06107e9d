"""From a budget to a plan. FLOPs and parameters are met on the cost model; latency and flash as measured."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from prunelab.methods import Candidate, Problem
from prunelab.methods.auto.allocation import Allocator
from prunelab.methods.auto.analysis import FAST_MULTIPLE, Widths
from prunelab.methods.auto.cuts import Cut, Cuts
from prunelab.methods.auto.overhead import Overhead
from prunelab.methods.auto.trials import Proposal, Trials
from prunelab.methods.meters import Meters
from prunelab.methods.search.bracket import Bracket, Outcome, interpolating, search
from prunelab.quantization.integer_graph import Assignment
from prunelab.structure.cost import Cost, measure_cost
from prunelab.structure.modules.tensors import sharing_copy
from prunelab.support import distributed
from prunelab.support.errors import OutOfReachError
from prunelab.targets.target import PlanSpace, TimedTarget

# A plan that is expected to be this far over its ceiling is not measured.
CLEARLY_OVER = 1.15
# A time is checked against that of the smallest plan if it is within this factor of its estimate.
NEAR_FLOOR = 2
# Where a size is only aimed at, so many widths of a layer are enough to estimate from.
ROUGH_WIDTHS = 4
# Such a plan is made milder, at most so many times, while it is this much faster than was asked.
MOST_LOOSENINGS, CLEARLY_UNDER = 2, 1.1


@dataclass(frozen=True)
class Planned:
    """A plan, with its cut, the proxy of each measured kind of size, and the sizes that were measured."""

    plan: np.ndarray
    cut: Cut
    proxies: dict[str, float]
    measured: dict[str, float] = field(default_factory=dict)


class Planner:
    """The search for the plan that loses least within a budget. Plans are timed at the precisions of `assignment`."""

    def __init__(
        self, cuts: Cuts, problem: Problem, meters: Meters, trials: Trials, assignment: Assignment | None
    ) -> None:
        self._cuts, self._problem, self._meters = cuts, problem, meters
        self._trials, self._assignment = trials, assignment
        self._ceilings: dict[str, float] = dict(problem.budget.ceilings)
        self._widths = self._chosen_widths()
        self._require_reachable()
        self._overhead = Overhead(cuts, self._ceilings) if self._widths.halves else None
        integer = assignment.integer_names(cuts.analysis.graph) if assignment else ()
        space = PlanSpace(cuts.analysis.costs, partial(cuts.reach, self._widths), integer)
        space = replace(space, most_widths=ROUGH_WIDTHS) if meters.rough else space
        self._estimators = {kind: resource.estimator(space) for kind, resource in meters.resources.items()}
        self._sizes: dict[tuple[str, bytes], float] = {}

    def within_budget(self) -> Planned:
        """Solve for a plan, and tighten a ceiling on each measured kind's proxy until that kind is met."""
        planned = self._solved({})
        if self._meters.rough:
            return self._by_estimate(planned)
        # Meeting one kind can move the plan over the ceiling of another that was met.
        waiting = list(self._meters.resources)
        measured: dict[str, float] = {}
        while waiting:
            kind = waiting.pop()
            size = self._starting_size(planned, kind)
            ceiling = self._meters.aim(kind)
            if size > ceiling:
                self._require_above_floor(planned, kind)
                start = Bracket[Planned](Outcome(0, True), Outcome(planned.proxies[kind], False, measured=size))
                propose = partial(interpolating, ceiling=ceiling, near=self._meters.resources[kind].near)
                best = search(partial(self._attempt, kind), propose, start)
                assert best.result is not None
                self._ceilings[kind] = best.size
                planned, size = best.result, best.measured
                waiting, measured = [*measured, *waiting], {}
            measured[kind] = size
        return replace(planned, measured=measured)

    def estimated_loss(self) -> float:
        """Estimate the divergence of the plan that meets a latency budget, from one timing and with no trials."""
        choices = self._cuts.choices(self._widths, self._estimators)
        uncut = choices.uncut()
        size = self._meters.size(self._shaped(Cut([], [], [], None)), "latency")
        most = float(choices.sizes(uncut)["latency"]) * self._meters.aim("latency") / size
        ceilings = self._ceilings | {"latency": most}
        unpriced = Allocator(choices, ceilings)
        if unpriced.fits(uncut):
            return 0.0
        if not unpriced.fits(unpriced.smallest()):
            return math.inf
        self._cuts.measure()
        allocator = Allocator(self._cuts.choices(self._widths, self._estimators), ceilings)
        # The losses are twice the divergence.
        return float(allocator.loss(allocator.solve())) / 2

    def _require_above_floor(self, planned: Planned, kind: str) -> None:
        """Refuse a budget that not even the smallest plan meets, before any loss is measured."""
        resource, aim = self._meters.resources[kind], self._meters.aim(kind)
        choices = self._cuts.choices(self._widths, self._estimators)
        plan = Allocator(choices, {kind: 1}).smallest()
        proxy = float(choices.sizes(plan)[kind])
        is_far_above = resource.noisy and aim > NEAR_FLOOR * resource.start * proxy / planned.proxies[kind]
        if is_far_above or self._cuts.is_measured:
            return
        cut = self._cuts.cut(plan)
        if cut is None:
            return
        size = self._meters.size(self._shaped(cut), kind)
        if size > aim:
            raise self._meters.refusal(kind, size)

    def _by_estimate(self, whole: Planned) -> Planned:
        """Cut each measured kind's proxy to its share. The plan may be slower than that, but not much faster."""
        # The original is planned first. A shallower version of it gets the same ceilings.
        start = self._meters.uncut_proxies = self._meters.uncut_proxies or whole.proxies
        ceilings = {kind: share * start[kind] for kind, share in self._meters.ceilings.items()}
        if "latency" in ceilings and self._cuts.analysis.model is self._problem.original:
            ceilings["latency"] = self._loosened(whole, ceilings["latency"])
        planned = self._solved(ceilings) if ceilings else whole
        # Layer times that were not cached differ when a run resumes, and it must make the same cut.
        plan, proxies = self._problem.trainer.journal.once("Planning", lambda: (planned.plan.tolist(), planned.proxies))
        if plan != planned.plan.tolist():
            cut = self._cuts.cut(np.array(plan))
            if cut is not None:
                return Planned(np.array(plan), cut, proxies)
        if any(planned.proxies[kind] > most * (1 + 1e-9) for kind, most in ceilings.items()):
            raise OutOfReachError("No cut is estimated to meet the budget.")
        return planned

    def _loosened(self, whole: Planned, most: float) -> float:
        """Return a ceiling on the time's proxy at which a plan does not measure far faster than its share.

        Layers that are timed alone find nothing in the cache, so a small input saves more than their times say.
        """
        asked, start = self._meters.ceilings["latency"], whole.proxies["latency"]
        uncut = self._meters.size(self._shaped(whole.cut), "latency")
        for _ in range(MOST_LOOSENINGS):
            cut = self._solved({"latency": most}).cut
            share = self._meters.size(self._shaped(cut), "latency") / uncut
            if asked >= 1 or CLEARLY_UNDER * share >= asked:
                break
            # The time is taken to be a power of its proxy.
            most = start * (most / start) ** (math.log(asked) / math.log(share))
        return most

    def _starting_size(self, planned: Planned, kind: str) -> float:
        """Return the size of the plan that a search starts from. It is measured only if nothing else tells."""
        resource = self._meters.resources[kind]
        aim = self._meters.aim(kind)
        readings = self._meters.readings[kind]
        if resource.noisy and readings:
            proxy, size = min(readings, key=lambda reading: abs(reading[1] - aim))
            expected = planned.proxies[kind] * size / proxy
            if expected > CLEARLY_OVER * aim:
                return expected
        is_given = not planned.cut and self._cuts.analysis.model is self._problem.original
        if is_given and not self._assignment and not self._problem.given.quantization:
            return resource.start
        return self._size(planned, kind)

    def _chosen_widths(self) -> Widths:
        problem, latency = self._problem, self._meters.resources.get("latency")
        round_to = problem.round_to or 1
        if latency and isinstance(latency.target, TimedTarget):
            return Widths(round_to, latency.target.channel_multiple if round_to == 1 else 1, timed=True)
        if problem.round_to is None and not self._meters.resources and not problem.budget.width:
            if problem.budget.allows(self._smallest(Widths(fast=FAST_MULTIPLE))):
                return Widths(fast=FAST_MULTIPLE, halves=True)
            # A budget that needs narrower layers than the rule allows gets them.
            if problem.budget.allows(self._smallest(Widths(fast=FAST_MULTIPLE // 2))):
                return Widths(fast=FAST_MULTIPLE // 2)
        return Widths(round_to)

    def _attempt(self, kind: str, most: float) -> Outcome[Planned]:
        planned = self._solved({kind: most})
        size = self._size(planned, kind)
        fits = size <= self._meters.aim(kind)
        if not fits and planned.proxies[kind] > most * (1 + 1e-9):
            raise self._meters.refusal(kind, size)
        return Outcome(planned.proxies[kind], fits, planned, size)

    def _size(self, planned: Planned, kind: str) -> float:
        key = (kind, planned.plan.tobytes())
        if key not in self._sizes:
            self._sizes[key] = self._meters.size(self._shaped(planned.cut), kind)
            self._meters.readings[kind].append((planned.proxies[kind], self._sizes[key]))
        return self._sizes[key]

    def _shaped(self, cut: Cut) -> Candidate:
        """Return the model after the cut, without repair. It shares tensors with the analysis's."""
        whole = replace(self._problem.given, model=self._cuts.analysis.model, origins={}, assignment=self._assignment)
        shaped = whole.copy(sharing_copy)
        shaped.apply(*cut.edits, *cut.splits, *cut.after_repair)
        if cut.input_shape:
            shaped.resize(cut.input_shape)
        return shaped

    def _is_over(self, cut: Cut) -> bool:
        """Count the FLOPs of a cut with fewer positions, where the cost model can be off, and aim lower if over."""
        most = self._problem.budget.ceilings.get("flops")
        if not (cut.input_shape or cut.after_repair) or most is None:
            return False
        shaped = self._shaped(cut)
        flops = measure_cost(shaped.model, shaped.data.example).flops
        if flops <= most:
            return False
        if self._ceilings["flops"] < most / 2:
            raise OutOfReachError(f"The budget is out of reach. The smallest size is {flops:,} FLOPs.")
        self._ceilings["flops"] *= 0.98
        return True

    def _solved(self, more: dict[str, float]) -> Planned:
        while True:
            self._require_reachable()
            ceilings = self._ceilings | more
            plain = self._cuts.choices(self._widths, self._estimators)
            plan = plain.uncut()
            # The losses take long to measure, and a model that meets its budget needs none.
            if self._problem.budget.width or not Allocator(plain, ceilings).fits(plan):
                self._cuts.measure()
                propose = partial(self._proposed, ceilings)
                plan = propose(self._trials.factors(propose)).plan
            cut = self._cuts.cut(plan)
            if cut is not None and not self._is_over(cut):
                sizes = plain.sizes(plan)
                return Planned(plan, cut, {kind: float(sizes[kind]) for kind in self._estimators})

    def _proposed(self, ceilings: dict[str, float], factors: np.ndarray) -> Proposal:
        """Solve for the plan that is best with these factors on the places' estimates."""
        choices, overhead = self._cuts.choices(self._widths, self._estimators), self._overhead
        weighted = choices.weighted(factors)
        plan = Allocator(overhead.charged(weighted) if overhead else weighted, ceilings).solve()
        losses = Allocator(choices, ceilings).losses_by_place(plan)
        slowness, surcharge = overhead.of(plan) if overhead else (1.0, 0.0)
        return distributed.from_rank_zero(Proposal(plan, factors, losses, slowness, surcharge))

    def _smallest(self, widths: Widths) -> Cost:
        choices = self._cuts.choices(widths, {})
        sizes = choices.sizes(Allocator(choices, self._problem.budget.ceilings or {"flops": 1}).smallest())
        return Cost(round(float(sizes["flops"])), round(float(sizes["params"])))

    def _require_reachable(self) -> None:
        budget = self._problem.budget
        held = " ".join(each.describe(budget.start.flops) for each in self._cuts.analysis.engine.held()[:2])
        reason = f"each group is then at its least width (option min_width), and each stage has one block. {held}"
        budget.require_reachable(self._smallest(self._widths), reason.strip())
