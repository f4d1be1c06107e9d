"""The kinds of a job's budget that must be measured, each with the resource that measures it."""

from torch import nn

from prunelab.errors import OutOfReachError
from prunelab.methods.job import Job
from prunelab.structure.cost import measure_cost
from prunelab.targets.deployed import Deployed
from prunelab.targets.registry import TARGETS


class Meters:
    def __init__(self, job: Job, int8: bool) -> None:
        self._job = job
        self.resources = {
            kind: resource(target(job.latency), lambda: self._deployed(job.original), int8)
            for target in TARGETS.values()
            for kind, resource in target.resources.items()
            if any(limit.kind == kind for limit in job.budget.limits)
        }

    def size(self, model: nn.Module, kind: str) -> float:
        def measured() -> float:
            return self.resources[kind].measure(self._deployed(model))

        return self._job.trainer.journal.once("Timing", measured) if self.resources[kind].noisy else measured()

    def ceiling(self, kind: str) -> float:
        limits = [limit for limit in self._job.budget.limits if limit.kind == kind]
        if kind == "latency":
            return min(float(limit.shares[0]) for limit in limits)
        return min(limit.ceiling(int(self.resources[kind].start)) for limit in limits)

    def within(self, model: nn.Module) -> dict[str, float] | None:
        """The measured sizes, if the model meets the whole budget."""
        if not self._job.budget.allows(measure_cost(model, self._job.example)):
            return None
        sizes = {kind: self.size(model, kind) for kind in self.resources}
        return sizes if all(size <= self.ceiling(kind) for kind, size in sizes.items()) else None

    def refusal(self, kind: str, least: float) -> OutOfReachError:
        asked = " ".join(limit.text for limit in self._job.budget.limits if limit.kind == kind)
        smallest = self.resources[kind].as_budget(least)
        return OutOfReachError(f"The budget {asked} is out of reach. The smallest size is {smallest}.")

    def _deployed(self, model: nn.Module) -> Deployed:
        return Deployed(model, self._job.train.preprocessing, self._job.classes)
