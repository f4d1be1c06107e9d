"""Measuring the kinds of budget that no formula gives: latency, flash and RAM."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import median

from prunelab.methods.budget import Limit
from prunelab.methods.problem import Candidate, Problem
from prunelab.quantization.integer_graph import dummy_scales
from prunelab.structure.cost import measure_cost
from prunelab.structure.graph.capturing import capture
from prunelab.support import distributed
from prunelab.support.errors import OutOfReachError
from prunelab.targets.deployed import Deployed
from prunelab.targets.registry import provider_of
from prunelab.targets.target import Resource

# A search keeps this far below the ceiling of a noisy size, since the measurement that it accepts is the lucky one.
MARGIN = 0.99
# How many searches there may be for a model that also meets its ceiling when it is measured afresh.
MOST_TRIES = 3
# A model below this share of its ceiling was cut much further than it had to be.
FAR_UNDER = 0.88


class Meters:
    """The measured kinds of size in a problem's budget.

    `readings` has, for each kind, the (proxy, size) of every plan that was measured. If the meters are `rough`, a
    share of a size is only aimed at, and a plan may miss it.
    """

    def __init__(self, problem: Problem, rough: bool = False) -> None:
        self._problem, self.rough = problem, rough
        kinds = sorted({limit.kind for limit in problem.budget.limits}, reverse=True)
        self.resources: dict[str, Resource] = {}
        for kind in kinds:
            target = provider_of(kind, problem.target)
            if target:
                self.resources[kind] = target.resources[kind](target, problem.given.deployed(), problem.precision)
        self.ceilings = {kind: self._ceiling(kind) for kind in self.resources}
        self._margins = {kind: MARGIN if each.noisy else 1.0 for kind, each in self.resources.items()}
        self._confirmed_sizes: dict[str, float] = {}
        self.uncut_proxies: dict[str, float] = {}
        self.readings: dict[str, list[tuple[float, float]]] = {kind: [] for kind in self.resources}

    def aim(self, kind: str) -> float:
        """Return the largest size that a search accepts."""
        return self.ceilings[kind] * self._margins[kind] - self.resources[kind].room

    def size(self, candidate: Candidate, kind: str) -> float:
        """Measure a candidate as it would be at the precisions that it is assigned."""

        def measured() -> float:
            scales = None
            assignment = candidate.assignment
            if assignment:
                graph = capture(candidate.model, candidate.data.example)
                scales = dummy_scales(graph, assignment.integer_names(graph), self._problem.target.name)
            manifest = candidate.manifest.with_fields(quantization=scales)
            return self.resources[kind].measure(Deployed(candidate.model, manifest))

        return self._once(kind, measured)

    def confirm(self, candidate: Candidate) -> bool:
        """Measure the export afresh against the noisy ceilings. If it misses one, the next search aims lower."""
        met = True
        for kind, resource in self.resources.items():
            if resource.noisy:
                size = self._confirmed_sizes[kind] = self._confirmed(kind, candidate.deployed())
                self.ceilings[kind] = self._ceiling(kind)
                if size > self.ceilings[kind]:
                    met = False
                    self._margins[kind] = MARGIN * min(candidate.measured[kind] / size, self._margins[kind])
        return met

    def loosen(self) -> bool:
        """If the last export was far under a ceiling, take back half of what the aim was lowered by, and say so."""
        far_under = [kind for kind, size in self._confirmed_sizes.items() if size < FAR_UNDER * self.ceilings[kind]]
        for kind in far_under:
            self._margins[kind] = math.sqrt(self._margins[kind] * MARGIN)
        return bool(far_under)

    def admits(self, candidate: Candidate) -> bool:
        """Measure a candidate, and say whether it meets the whole budget."""
        if not self._problem.budget.allows(measure_cost(candidate.model, candidate.data.example)):
            return False
        candidate.measured = {kind: self.size(candidate, kind) for kind in self.resources}
        return all(size <= self.aim(kind) for kind, size in candidate.measured.items())

    def with_final_sizes(self, final: Candidate) -> Candidate:
        """Give a finished candidate its sizes and their bounds. Its final time is for the caller to measure."""
        # Bytes depend on the final weights and scales.
        final.measured |= {k: each.measure(final.deployed()) for k, each in self.resources.items() if not each.noisy}
        bounds = {kind: (self.ceilings[kind], resource.start) for kind, resource in self.resources.items()}
        final.budget = replace(self._problem.budget, bounds=bounds)
        return final

    def refusal(self, kind: str, least: float) -> OutOfReachError:
        resource = self.resources[kind]
        smallest = distributed.on_rank_zero(lambda: resource.as_budget((least + resource.room) / self._margins[kind]))
        return self._problem.budget.refusal(kind, f"{smallest}.")

    def _confirmed(self, kind: str, deployed: Deployed) -> float:
        """Measure afresh. A miss gets two more tries, since bad luck would send the next search far too low."""

        def measured() -> float:
            return self._once(kind, lambda: self.resources[kind].confirm(deployed))

        size = measured()
        return size if size <= self._ceiling(kind) else median([size, measured(), measured()])

    def _ceiling(self, kind: str) -> float:
        resource = self.resources[kind]

        def of(limit: Limit) -> float:
            if not limit.shares:
                return self._once(kind, lambda: resource.size_of(limit.count))
            return float(limit.shares[0]) * resource.start if resource.noisy else limit.ceiling(int(resource.start))

        return min(map(of, self._problem.budget.of_kind(kind)))

    def _once(self, kind: str, measure: Callable[[], float]) -> float:
        """Measure on one rank, and store a noisy size: a run that resumes would take another course without it."""
        if self.resources[kind].noisy:
            return self._problem.trainer.journal.once("Timing", measure)
        return distributed.on_rank_zero(measure)
