"""One round: a smaller model from a finished job's, with fresh statistics, then distillation."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from prunelab.artifact.quantization import Precision
from prunelab.data.batch import first_tensor
from prunelab.errors import OutOfReachError
from prunelab.methods.auto.candidate import Candidate
from prunelab.methods.auto.cutting import best_cut
from prunelab.methods.auto.distilling import distil
from prunelab.methods.auto.options import AutoOptions
from prunelab.methods.auto.resizing import taking
from prunelab.methods.budget import Limit
from prunelab.methods.job import Job
from prunelab.methods.meters import Meters
from prunelab.repair.teacher import Teacher
from prunelab.structure.cost.counting import measure_cost
from prunelab.structure.edits.kinds import Edit, MergeTokens
from prunelab.structure.edits.merging import stop_merging
from prunelab.structure.modules.tensors import sharing_copy
from prunelab.targets.registry import timer_for
from prunelab.targets.target import TimedTarget
from prunelab.targets.timing import Timed, interleaved

# Where steps follow, so many images are enough to calibrate on.
TRAINED_SAMPLES = 256
# A round aims at a time, and promises none.
SECONDS_TIMED = 0.25


@dataclass(frozen=True)
class Rounds:
    """`root` has the model that times are shares of, and the steps. Unless `by_time`, FLOPs stand for time."""

    root: Job
    options: AutoOptions
    by_time: bool = True

    def after(self, last: Job, teacher: Teacher, share: float, steps: int, precision: Precision) -> Job | None:
        """A job whose model takes about `share` of the last one's time at that precision, and is itself in float32.

        None if no cut gets that far. Its trainer has counted the steps that its model has had in all rounds.
        """
        last, share = _unmerged(last, share)
        is_image = first_tensor(last.example).ndim == 4
        samples = self.options.samples or (TRAINED_SAMPLES if is_image and self.root.trainer.allowed else None)
        options = self.options.model_copy(update={"samples": samples})
        # A small model's time is mostly the runtime's own, and its FLOPs may still fall where its time cannot.
        for kind in ["latency"] * self.by_time + ["flops"]:
            job = self._start(last, teacher, steps, Limit.parse(f"{kind}={100 * share:.2f}%"))
            planned = replace(job, precision=precision, target=self._timer if kind == "latency" else job.target)
            with suppress(OutOfReachError):
                candidate = best_cut(planned, options, Meters(planned, precision == "int8", rough=True))
                job = self._distilled(taking(job, candidate.input_shape), candidate, last)
                return None if job.trainer.diverged else job
        return None

    def trained(self, last: Job, teacher: Teacher, steps: int) -> Job:
        """With further steps for a copy of its model."""
        job = replace(self._start(last, teacher, steps), teacher=teacher, details=last.details)
        return self._distilled(job, Candidate.of(last.model), last)

    def size_of(self, job: Job) -> float:
        """The time of the job's model at its precision, or its FLOPs, as a share of the original's."""
        if not self.by_time:
            return measure_cost(job.model, job.example).flops / self.root.budget.start.flops

        def timed() -> float:
            own = self._timer.timed(job.deployed_result(job.model, job.quantization))
            before, after = interleaved([self._original, own], self._timer.timing.seconds)
            return after.median / before.median

        return self.root.trainer.journal.once("Timing", timed)

    @cached_property
    def _timer(self) -> TimedTarget:
        timer = timer_for(self.root.target)
        return type(timer)(timer.timing.model_copy(update={"seconds": min(SECONDS_TIMED, timer.timing.seconds)}))

    @cached_property
    def _original(self) -> Timed:
        return self._timer.timed(self.root.deployed_original)

    def _start(self, last: Job, teacher: Teacher, steps: int, *limits: Limit) -> Job:
        job = last.continued(steps, limits)
        job.trainer.recipe, job.teacher = self.root.trainer.recipe, teacher
        return job

    def _distilled(self, job: Job, candidate: Candidate, last: Job) -> Job:
        distil(job, candidate, job.trainer.remaining)
        candidate.hand_to(job)
        self.root.trainer.spent += job.trainer.spent
        job.trainer.spent, job.memo = job.trainer.spent + last.trainer.spent, {}
        return job


def _unmerged(last: Job, share: float) -> tuple[Job, float]:
    """The job with all its tokens, which the repair needs, and the share of its size that is as much as before."""
    if not any(isinstance(edit, MergeTokens) for edit in last.edits):
        return last, share
    model = stop_merging(sharing_copy(last.model))
    merged, whole = (measure_cost(each, last.example).flops for each in (last.model, model))
    edits: list[Edit] = [edit for edit in last.edits if not isinstance(edit, MergeTokens)]
    return replace(last, model=model, edits=edits), share * min(merged / whole, 1)
