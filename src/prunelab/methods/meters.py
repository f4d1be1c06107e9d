"""The kinds of a job's budget that must be measured, each with the resource that measures it."""

import math
from collections.abc import Callable
from statistics import median

from torch import nn

from prunelab import distributed
from prunelab.errors import OutOfReachError
from prunelab.methods.budget import Limit
from prunelab.methods.job import Job
from prunelab.quantization.assignment import Assignment, made_up_scales
from prunelab.structure.cost.counting import measure_cost
from prunelab.structure.graph.capturing import capture
from prunelab.targets.deployed import Deployed
from prunelab.targets.registry import provider_of

# A search keeps this far below the ceiling of a noisy size, since the measurement that it accepts is the lucky one.
MARGIN = 0.99


class Meters:
    """Measures models for a job. With `int8`, flash is that of int8 weights.

    `readings` has, for each noisy kind, the (proxy, size) of every plan that was measured. If they are `rough`, a
    share of a size is only aimed at, by the resource's estimate, and no plan is measured.
    """

    def __init__(self, job: Job, int8: bool, rough: bool = False) -> None:
        self._job, self.rough = job, rough
        kinds = sorted({limit.kind for limit in job.budget.limits}, reverse=True)
        providers = {kind: target for kind in kinds if (target := provider_of(kind, job.target))}
        self.resources = {k: each.resources[k](each, job.deployed_original, int8) for k, each in providers.items()}
        self.ceilings = {kind: self._ceiling(kind) for kind in self.resources}
        self._margins = {kind: MARGIN if each.noisy else 1.0 for kind, each in self.resources.items()}
        self.uncut_proxies: dict[str, float] = {}
        self.readings: dict[str, list[tuple[float, float]]] = {kind: [] for kind in self.resources}

    def aim(self, kind: str) -> float:
        """The largest size that a search accepts."""
        return self.ceilings[kind] * self._margins[kind] - self.resources[kind].room

    def size(self, model: nn.Module, kind: str, assignment: Assignment | None = None, job: Job | None = None) -> float:
        """`job` has the model's inputs, if they are smaller than those of the meters' own."""
        own = job or self._job

        def measured() -> float:
            scales = None
            if assignment:
                graph = capture(model, own.example)
                scales = made_up_scales(graph, assignment.integer_names(graph), own.target.name)
            return self.resources[kind].measure(own.deployed(model, scales))

        return self._once(kind, measured)

    def confirm(self, deployed: Deployed, found: dict[str, float]) -> bool:
        """Whether a fresh measurement of the export meets the noisy ceilings. If not, the next search aims lower.

        `found` has the sizes that the search measured.
        """
        met = True
        for kind, resource in self.resources.items():
            if resource.noisy:
                size = self._confirmed(kind, deployed)
                self.ceilings[kind] = self._ceiling(kind)
                if size > self.ceilings[kind]:
                    met = False
                    self._margins[kind] = MARGIN * min(found[kind] / size, self._margins[kind])
        return met

    def within(self, model: nn.Module) -> dict[str, float] | None:
        """The measured sizes, if the model meets the whole budget."""
        if not self._job.budget.allows(measure_cost(model, self._job.example)):
            return None
        sizes = {kind: self.size(model, kind) for kind in self.resources}
        return sizes if all(size <= self.aim(kind) for kind, size in sizes.items()) else None

    def refusal(self, kind: str, least: float) -> OutOfReachError:
        asked = " ".join(limit.text for limit in self._job.budget.limits if limit.kind == kind)
        resource = self.resources[kind]
        smallest = distributed.on_rank_zero(lambda: resource.as_budget((least + resource.room) / self._margins[kind]))
        return OutOfReachError(f"The budget {asked} is out of reach. The smallest size is {smallest}.")

    def _confirmed(self, kind: str, deployed: Deployed) -> float:
        """One unlucky measurement would send the next search far below the ceiling, so a miss gets two more."""

        def measured() -> float:
            return self._once(kind, lambda: self.resources[kind].confirm(deployed))

        return size if (size := measured()) <= self._ceiling(kind) else median([size, measured(), measured()])

    def _ceiling(self, kind: str) -> float:
        resource = self.resources[kind]

        def of(limit: Limit) -> float:
            if not limit.shares:
                return self._once(kind, lambda: resource.size_of(limit.count))
            return (
                float(limit.shares[0]) * resource.start
                if resource.noisy
                else math.floor(limit.shares[0] * int(resource.start))
            )

        return min(of(limit) for limit in self._job.budget.limits if limit.kind == kind)

    def _once(self, kind: str, measure: Callable[[], float]) -> float:
        """A run that resumes must get the figures that it had, or it would take another course."""
        if self.resources[kind].noisy:
            return self._job.trainer.journal.once("Timing", measure)
        return distributed.on_rank_zero(measure)
