"""The search that `--max-drop` and `frontier` share: rounds of cutting and distilling, and the trials that they give.

Those two only say what to try next, and when to stop.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from prunelab.artifact.quantization import NumberFormat
from prunelab.data.batch import first_tensor
from prunelab.methods import Candidate, Limit, Problem
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.auto.cutting import best_cut, depth_variants
from prunelab.methods.auto.distilling import distil
from prunelab.methods.meters import Meters
from prunelab.methods.precision import quantised_copy
from prunelab.methods.search.drops import judge_of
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


@dataclass(eq=False)
class Trial:
    """A candidate that was judged on validation data."""

    # The model as it would ship.
    candidate: Candidate = field(repr=False)
    # The number of the given model that it comes from.
    source: int
    # A share of the first given model's time, or of another kind of size.
    size: float
    drop: float
    margin: float
    diverged: bool = False

    def release(self) -> None:
        """Let go of the model, which may be large. The figures stay."""
        del self.candidate


class Search:
    """Rounds on the steps of `root`, which has the original, and the record of all the trials.

    A round's `source` is the problem of the given model which it comes from, with the teacher to learn from.
    """

    def __init__(self, root: Problem, by_time: bool = True) -> None:
        self.root = root
        self.by_time = by_time
        self.judge = judge_of(root)
        self.trials: list[Trial] = []

    def judged(self, candidate: Candidate, size: float, source: int = 0) -> Trial:
        """Measure the drop of a candidate whose size is known, and record the trial."""
        journal = self.root.trainer.journal
        drop, margin = journal.once("Validating", lambda: self.judge.drop_of(candidate), shared=True)
        self.trials.append(Trial(candidate, source, size, drop, margin, candidate.diverged))
        return self.trials[-1]

    def tried(self, problem: Problem, cut: Candidate, precisions: Sequence[NumberFormat], source: int = 0) -> Trial:
        """Size and judge a cut at each precision, and return the smallest."""
        trials = [self.judged(*self.sized(problem, cut, precision), source) for precision in precisions]
        return min(trials, key=lambda trial: trial.size)

    def sized(self, problem: Problem, cut: Candidate, precision: NumberFormat) -> tuple[Candidate, float]:
        """Return the cut as it would ship at that precision, and its size."""
        candidate = quantised_copy(problem, cut) if precision.is_quantised else cut
        return candidate, self.size_of(candidate)

    def cut_further(
        self, source: Problem, options: AutoOptions, last: Candidate, share: float, steps: int, precision: NumberFormat
    ) -> Candidate | None:
        """Return a float32 candidate of about `share` of the last one's size at that precision, if a cut gets there."""
        last, share = _unmerged(last, share)
        is_image = first_tensor(last.data.example).ndim == 4
        samples = options.samples or (TRAINED_SAMPLES if is_image and self.root.trainer.allowed else None)
        options = options.model_copy(update={"samples": samples})
        # A small model's time is mostly the runtime's own, and its FLOPs may still fall where its time cannot.
        for kind in ("latency", "flops") if self.by_time else ("flops",):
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
        return replace(
            cut,
            edits=last.edits + cut.edits,
            steps=last.steps + trainer.spent,
            training=cut.training or trainer.settings,
            diverged=trainer.diverged,
        )


def _unmerged(last: Candidate, share: float) -> tuple[Candidate, float]:
    """Return the candidate with all its tokens, which the repair needs, and the share that means the same size."""
    if not any(isinstance(edit, MergeTokens) for edit in last.edits):
        return last, share
    model = stop_merging(sharing_copy(last.model))
    merged, whole = (measure_cost(each, last.data.example).flops for each in (last.model, model))
    edits: list[Edit] = [edit for edit in last.edits if not isinstance(edit, MergeTokens)]
    return replace(last, model=model, edits=edits), share * min(merged / whole, 1)
