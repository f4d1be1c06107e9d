"""What the searches share: cutting a candidate further, and training, timing and judging the cut.

`max_drop.py` and `frontier.py` only say what to try next, and when to stop.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from prunelab.artifact.quantization import NumberFormat
from prunelab.data.batch import first_tensor
from prunelab.methods import Candidate, Limit, Problem
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.auto.cutting import DepthVariant, best_cut, depth_variants
from prunelab.methods.auto.distilling import distil
from prunelab.methods.meters import Meters
from prunelab.methods.precision import quantised_copy
from prunelab.methods.search.drops import judge_of
from prunelab.structure.cost import measure_cost
from prunelab.structure.edits.kinds import MergeTokens
from prunelab.structure.edits.layers import stop_merging
from prunelab.structure.modules.running import clone
from prunelab.structure.modules.tensors import sharing_copy
from prunelab.support.console import quietly
from prunelab.support.errors import OutOfReachError
from prunelab.targets.registry import timer_for
from prunelab.targets.target import TimedTarget
from prunelab.targets.timing import Timed, interleaved

# Two times within this factor are one time.
SAME_TIME = 1.05
# Where steps follow, so many images are enough to calibrate on.
TRAINED_SAMPLES = 256
# A round aims at a time, and promises none.
SECONDS_TIMED = 0.25
# The share of an int8 model's training that sees the rounding. It comes last, since such steps are slower, and scales
# that are set before a long training no longer fit after it.
WITH_ROUNDING = 0.2


@dataclass(eq=False)
class Trial:
    """A candidate that was judged on validation data."""

    # The model as it would ship.
    candidate: Candidate = field(repr=False)
    # The same before it was quantised, to cut or train further.
    unrounded: Candidate = field(repr=False)
    # A share of the first given model's time, or of another kind of size.
    size: float
    drop: float
    margin: float
    # The number of the given model that it comes from.
    source: int = 0


class Search:
    """Trials that are paid for with the training of `root`, and are measured against its original.

    A trial's `problem` is that of the given model which it comes from, with the teacher to learn from.
    """

    def __init__(self, root: Problem, by_time: bool = True, most_judged: int | None = None) -> None:
        self.root = root
        self.by_time = by_time
        self.judge = judge_of(root, most_judged)

    def drop_of(self, candidate: Candidate) -> tuple[float, float]:
        """Return what a candidate loses on validation data, and the margin of that."""
        return self.root.trainer.journal.once("Validating", lambda: self.judge.drop_of(candidate), shared=True)

    def size_of(self, candidate: Candidate) -> float:
        """Measure the candidate's time at its precision, or its FLOPs, as a share of the original's."""
        if not self.by_time:
            return measure_cost(candidate.model, candidate.data.example).flops / self.root.budget.start.flops

        def timed() -> float:
            own = self.timer.timed(candidate.deployed())
            before, after = interleaved([self._original, own], self.timer.timing.seconds)
            return after.median / before.median

        return self.root.trainer.journal.once("Timing", timed)

    def tried(self, problem: Problem, cut: Candidate, precision: NumberFormat, training: float = 0.0) -> Trial:
        """Bring a float32 cut to that precision, with the share `training` of what is left, and measure it.

        The cut itself stays as it is.
        """
        if not precision.is_quantised:
            cut = self.trained(problem, cut, training)
            return self.measured(cut, cut)
        # An uncut model has nothing to learn in floats.
        is_cut = bool(cut.new_edits) or cut.data is not problem.given.data
        in_floats = training * (1 - WITH_ROUNDING) if is_cut else 0.0
        cut = self.trained(problem, cut, in_floats)
        with_rounding = (training - in_floats) / (1 - in_floats)
        quantised = quantised_copy(problem, cut)
        # After steps in floats, it is no news if these few are too few, or do not help.
        with quietly(is_cut):
            quantised = self.trained(problem, cut, with_rounding, quantised)
        return self.measured(quantised, cut)

    def measured(self, candidate: Candidate, unrounded: Candidate) -> Trial:
        return Trial(candidate, unrounded, self.size_of(candidate), *self.drop_of(candidate))

    def trained(self, problem: Problem, cut: Candidate, share: float, quantised: Candidate | None = None) -> Candidate:
        """Return the cut, or its `quantised` form, after that share of the training that is left. Steps make a copy."""
        last = quantised or cut
        if not (share and self.root.trainer.trains):
            return last
        own = replace(problem, trainer=self.root.trainer).continuing_from(cut, share)
        copy = replace(last, model=clone(last.model), origins={}, assignment=None)
        distil(own, copy)
        trainer = own.trainer
        if not trainer.spent:
            return last
        copy.steps += trainer.spent
        copy.training = copy.training or trainer.settings
        copy.diverged |= trainer.diverged
        return copy

    @cached_property
    def timer(self) -> TimedTarget:
        timer = timer_for(self.root.target)
        return type(timer)(timer.timing.model_copy(update={"seconds": min(SECONDS_TIMED, timer.timing.seconds)}))

    @cached_property
    def _original(self) -> Timed:
        return self.timer.timed(self.root.given.deployed())


class Cutter:
    """The cuts of one float32 candidate, for a precision. Its losses are measured once, however many cuts follow."""

    def __init__(
        self, search: Search, problem: Problem, options: AutoOptions, last: Candidate, precision: NumberFormat
    ) -> None:
        self._search, self._precision = search, precision
        self._last, self._merged_share = _unmerged(last)
        self._problem = replace(problem, trainer=search.root.trainer)
        is_image = first_tensor(last.data.example).ndim == 4
        samples = options.samples or (TRAINED_SAMPLES if is_image and search.root.trainer.trains else None)
        self._options = options.model_copy(update={"samples": samples})
        self._variants: dict[str, list[DepthVariant]] = {}

    def cut(self, share: float) -> Candidate | None:
        """Return a repaired cut of about that share of the candidate's size, if there is one."""
        last, percent = self._last, 100 * share * self._merged_share
        # A small model's time is mostly the runtime's own, and its FLOPs may still fall where its time cannot.
        for kind in ("latency", "flops") if self._search.by_time else ("flops",):
            with suppress(OutOfReachError):
                cut = self._within(Limit.parse(f"{kind}={max(percent, 1e-4):.4f}%"))
                # The record of a later cut would pass for that of the whole.
                details = {} if last.new_edits else cut.details
                return replace(cut, earlier_edits=last.earlier_edits, steps=last.steps, details=details)
        return None

    def _within(self, limit: Limit) -> Candidate:
        problem = self._problem.continuing_from(self._last, limits=(limit,))
        target = self._search.timer if limit.kind == "latency" else problem.target
        problem = replace(problem, precision=self._precision, target=target)
        meters = Meters(problem, rough=True)
        if limit.kind not in self._variants:
            self._variants[limit.kind] = depth_variants(problem, self._options, meters)
        return best_cut(problem, self._variants[limit.kind], self._options, meters)


def _unmerged(last: Candidate) -> tuple[Candidate, float]:
    """Return the candidate with all its tokens, which the repair needs, and the share of that size which it had."""
    if not any(isinstance(edit, MergeTokens) for edit in last.new_edits):
        return last, 1.0
    model = stop_merging(sharing_copy(last.model))
    merged, whole = (measure_cost(each, last.data.example).flops for each in (last.model, model))
    edits = tuple(edit for edit in last.edits if not isinstance(edit, MergeTokens))
    return replace(last, model=model).with_fields(edits=edits), min(merged / whole, 1)
