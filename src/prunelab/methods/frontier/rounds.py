"""One round: a smaller model from a finished job's, with fresh statistics, then distillation."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from prunelab.data.batch import first_tensor
from prunelab.errors import OutOfReachError
from prunelab.methods.auto.candidate import Candidate
from prunelab.methods.auto.distilling import distil
from prunelab.methods.auto.method import auto
from prunelab.methods.auto.options import AutoOptions
from prunelab.methods.auto.resizing import at_size, divergence, nearest_size, sizes_of
from prunelab.methods.budget import Budget, Limit
from prunelab.methods.job import Job
from prunelab.repair.teacher import Teacher
from prunelab.structure.cost import measure_cost
from prunelab.targets.latency import Latency
from prunelab.targets.registry import timer_for

# An untrained model hides what steps will mend, most of all at a smaller input. So each way to cut first gets this
# share of the round's steps.
TRIAL_SHARE, FEWEST_TRIAL_STEPS = 0.15, 8
# Of two ways, one that takes twice the time has to diverge less by two to this power.
TIME_POWER = 0.5
# Where steps follow, so many images are enough to calibrate on.
TRAINED_SAMPLES = 256
# A round aims at a time, and promises none.
SECONDS_TIMED = 0.25

# From a job that has not run, and a share of its time, to one that has spent its steps.
Way: TypeAlias = Callable[[Job, float], Job | None]


@dataclass(frozen=True)
class Rounds:
    """`root` has the model that times are shares of, and the steps. Unless `by_time`, FLOPs stand for time."""

    root: Job
    options: AutoOptions
    by_time: bool = True

    def after(self, last: Job, teacher: Teacher, share: float, steps: int) -> Job | None:
        """A job whose model takes about `share` of the time of the last one's. None if no cut gets that far.

        Its trainer has counted the steps that its model has had in all rounds.
        """
        start = self._start(last, teacher)
        ways: list[Way] = [self._cut, self._shrunk] if self.options.resize and sizes_of(start) else [self._cut]
        trial = steps if len(ways) == 1 else int(TRIAL_SHARE * steps) * (TRIAL_SHARE * steps >= FEWEST_TRIAL_STEPS)
        found = [job for way in ways if (job := self._tried(way, start, share, trial))]
        if not (sound := [job for job in found if not job.trainer.diverged]):
            return None
        best = sound[0] if len(sound) == 1 else min(sound, key=self._demerit)
        best.trainer.spent += last.trainer.spent
        return self.trained(best, teacher, steps - trial * len(found))

    def trained(self, last: Job, teacher: Teacher, steps: int) -> Job:
        """With further steps for a copy of its model."""
        job = replace(self._start(last, teacher), teacher=teacher, details=last.details)
        job.trainer.allowed, candidate = steps, Candidate.of(last.model)
        distil(job, candidate, steps)
        self.root.trainer.spent += job.trainer.spent
        job.model, job.trainer.recipe = candidate.model, candidate.recipe or last.trainer.recipe
        job.trainer.spent += last.trainer.spent
        return job

    def size_of(self, job: Job) -> float:
        """The time of the job's model at its precision, or its FLOPs, as a share of the original's."""
        if not self.by_time:
            return measure_cost(job.model, job.example).flops / self.root.budget.start.flops
        deployed = job.deployed_result(job.model, job.quantization)
        return self.root.trainer.journal.once("Timing", lambda: self._clock.measure(deployed))

    @cached_property
    def _clock(self) -> Latency:
        timer = timer_for(self.root.target)
        timing = timer.timing.model_copy(update={"seconds": min(SECONDS_TIMED, timer.timing.seconds)})
        return Latency(type(timer)(timing), self.root.deployed_original, int8=False)

    def _start(self, last: Job, teacher: Teacher) -> Job:
        return replace(
            last,
            original=last.model,
            budget=Budget((), measure_cost(last.model, last.example)),
            trainer=replace(last.trainer.another(0), feed=last.train, recipe=self.root.trainer.recipe),
            edits=list(last.edits),
            details={},
            measured={},
            precision="float32",
            quantization=None,
            original_quantization=None,
            is_round=True,
            # The first cut of the teacher itself can also match its feature maps.
            teacher=None if last.model is teacher.model else teacher,
            memo={"teacher": teacher},
        )

    def _tried(self, way: Way, start: Job, share: float, steps: int) -> Job | None:
        job = way(replace(start, trainer=start.trainer.another(steps), edits=list(start.edits)), share)
        if job:
            self.root.trainer.spent += job.trainer.spent
            job.memo = {"teacher": start.memo["teacher"]}
        return job

    def _demerit(self, job: Job) -> float:
        return float(divergence(job, job.model) * self.size_of(job) ** TIME_POWER)

    def _cut(self, start: Job, share: float) -> Job | None:
        """A small model's time is mostly the runtime's own, and its FLOPs may still fall where its time cannot."""
        is_image = first_tensor(start.example).ndim == 4
        samples = self.options.samples or (TRAINED_SAMPLES if is_image and self.root.trainer.allowed else None)
        for kind in ["latency"] * self.by_time + ["flops"]:
            budget = replace(start.budget, limits=(Limit.parse(f"{kind}={100 * share:.2f}%"),))
            job = replace(start, budget=budget, target=self._clock.target if kind == "latency" else start.target)
            with suppress(OutOfReachError):
                auto(job, self.options.model_copy(update={"resize": False, "samples": samples}))
                return replace(job, target=start.target)
        return None

    def _shrunk(self, start: Job, share: float) -> Job:
        job = at_size(start, nearest_size(sizes_of(start), share * math.prod(start.train.preprocessing.shape or ())))
        distil(job, Candidate(job.model, {}), job.trainer.remaining)
        return job
