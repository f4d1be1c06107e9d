"""One round: cutting a finished candidate further, with fresh statistics, and distilling it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from prunelab.artifact.quantization import Precision
from prunelab.data.batch import first_tensor
from prunelab.methods import Candidate, Limit, Problem
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.auto.cutting import best_cut, depth_variants
from prunelab.methods.auto.distilling import distil
from prunelab.methods.meters import Meters
from prunelab.structure.cost import measure_cost
from prunelab.structure.edits.kinds import Edit, MergeTokens
from prunelab.structure.edits.layers import stop_merging
from prunelab.structure.modules.tensors import sharing_copy
from prunelab.support.errors import OutOfReachError
from prunelab.targets.registry import timer_for
from prunelab.targets.target import TimedTarget
from prunelab.targets.timing import Timed, interleaved

# Where steps follow, so many images are enough to calibrate on.
TRAINED_SAMPLES = 256
# A round aims at a time, and promises none.
SECONDS_TIMED = 0.25


@dataclass(frozen=True)
class Rounds:
    """Rounds of cutting and distilling, on the steps of `root`. A size is a share of its original's time or FLOPs.

    A candidate's `source` is the problem of the given model that it comes from, with the teacher to learn from.
    """

    root: Problem
    options: AutoOptions
    by_time: bool = True

    def cut_further(
        self, source: Problem, last: Candidate, share: float, steps: int, precision: Precision
    ) -> Candidate | None:
        """Return a float32 candidate of about `share` of the last one's size at that precision, if a cut gets there."""
        last, share = _unmerged(last, share)
        is_image = first_tensor(last.data.example).ndim == 4
        samples = self.options.samples or (TRAINED_SAMPLES if is_image and self.root.trainer.allowed else None)
        options = self.options.model_copy(update={"samples": samples})
        # A small model's time is mostly the runtime's own, and its FLOPs may still fall where its time cannot.
        for kind in ["latency"] * self.by_time + ["flops"]:
            problem = self._problem(source, last, steps, Limit.parse(f"{kind}={100 * share:.2f}%"))
            planned = replace(problem, precision=precision, target=self._timer if kind == "latency" else problem.target)
            with suppress(OutOfReachError):
                meters = Meters(planned, rough=True)
                cut = best_cut(planned, depth_variants(planned, options, meters), options, meters)
                cut = self._distilled(problem.at_size_of(cut), cut, last)
                return None if cut.diverged else cut
        return None

    def trained(self, source: Problem, last: Candidate, steps: int) -> Candidate:
        """Return a copy of the last candidate, after further steps."""
        problem = self._problem(source, last, steps)
        return self._distilled(problem, problem.given.copy(), last)

    def size_of(self, candidate: Candidate) -> float:
        """Measure the candidate's time at its precision, or its FLOPs, as a share of the original's."""
        if not self.by_time:
            return measure_cost(candidate.model, candidate.data.example).flops / self.root.budget.start.flops

        def timed() -> float:
            own = self._timer.timed(candidate.deployed())
            before, after = interleaved([self._original, own], self._timer.timing.seconds)
            return after.median / before.median

        return self.root.trainer.journal.once("Timing", timed)

    @cached_property
    def _timer(self) -> TimedTarget:
        timer = timer_for(self.root.target)
        return type(timer)(timer.timing.model_copy(update={"seconds": min(SECONDS_TIMED, timer.timing.seconds)}))

    @cached_property
    def _original(self) -> Timed:
        return self._timer.timed(self.root.given.deployed())

    def _problem(self, source: Problem, last: Candidate, steps: int, *limits: Limit) -> Problem:
        return replace(source, trainer=self.root.trainer).continuing_from(last, steps, limits)

    def _distilled(self, problem: Problem, cut: Candidate, last: Candidate) -> Candidate:
        """Spend the problem's steps on the cut, and return it with the edits and the steps of all its rounds."""
        trainer = problem.trainer
        distil(problem, cut)
        self.root.trainer.spent += trainer.spent
        edits, steps, recipe = last.edits + cut.edits, last.steps + trainer.spent, cut.recipe or trainer.recipe
        return replace(cut, edits=edits, steps=steps, recipe=recipe, diverged=trainer.diverged)


def _unmerged(last: Candidate, share: float) -> tuple[Candidate, float]:
    """Return the candidate with all its tokens, which the repair needs, and the share that means the same size."""
    if not any(isinstance(edit, MergeTokens) for edit in last.edits):
        return last, share
    model = stop_merging(sharing_copy(last.model))
    merged, whole = (measure_cost(each, last.data.example).flops for each in (last.model, model))
    edits: list[Edit] = [edit for edit in last.edits if not isinstance(edit, MergeTokens)]
    return replace(last, model=model, edits=edits), share * min(merged / whole, 1)
