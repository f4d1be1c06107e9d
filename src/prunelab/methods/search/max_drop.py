"""The search of `--max-drop`, and of `prune` with no budget: the smallest or fastest model within so many points."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from prunelab.artifact.quantization import NumberFormat
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.budget import Budget, Limit
from prunelab.methods.problem import Candidate, Problem
from prunelab.methods.recovery import solve
from prunelab.methods.registry import Method, MethodOptions
from prunelab.methods.search.accuracy import ONE_SIDED_95
from prunelab.methods.search.alternatives import Figures, int8_alone, little_to_spare, pixel_shares, shrunk
from prunelab.methods.search.bracket import Bracket, Outcome, geometric, search
from prunelab.methods.search.rounds import SAME_TIME, Cutter, Search, Trial
from prunelab.structure.cost import measure_cost
from prunelab.structure.edits.resizing import Shape
from prunelab.structure.modules.tensors import count_nonzero_weights
from prunelab.support.console import note, quietly, warn
from prunelab.support.errors import OutOfReachError, PrunelabError

# The most cuts that are tried, and the factor between a size that passed and one that did not at which they end.
TRIALS, NEAR_ENOUGH = 7, 1.03
QUICK_TRIALS, QUICK_NEAR_ENOUGH = 3, 1.1
# A search trains for so many times as long as one cut does by default.
LONGER = 1.5
# The rounds' share of the training. The rest goes to the candidate that they find.
IN_ROUNDS = 0.35
# The share that the first round leaves, and the least and the most that one does while none has missed.
FIRST_SHARE, LEAST_SHARE, MOST_SHARE = 1 / 3, 0.3, 0.8
# After a round's short training, a candidate may lose so many times the limit, and yet pass after a long one.
REACH = 2.5
# With such a candidate at hand, the quick search's last round aims at this share of the limit, in case that fails.
SAFE_AIM = 0.7
# Such a candidate gets this share of the training that is left, so that some remains if it misses after all.
LONG_SHARE = 0.65
# After the many rounds of a full search it gets less, so that the result has had most of the training in any case.
SECOND_CHANCE = 0.25
# With less of the training left than this, as under a clock, no further cut is made, and no further step taken.
LEFT_FOR_CUTS, LEFT_FOR_STEPS = 0.55, 0.05
# A model whose cuts gain less than this factor has little to spare.
LITTLE = 1.2


@dataclass(frozen=True)
class Goal:
    """What to search for: the fastest model within `points` if `by_time`, and else the smallest."""

    points: float
    by_time: bool
    # Whether nobody named the limit. The search is then quick, goes by a drop's estimate, and only states its margin.
    is_default: bool = False
    # Whether int8 is a choice, beside the problem's own precision.
    tries_int8: bool = False


def prune_within_drop(problem: Problem, method: Method, options: MethodOptions, goal: Goal) -> Candidate:
    """Return the best candidate that the search finds, which may be the model as it was given."""
    _require_enough_samples(problem, goal)
    kinds = ("weights", "latency", "flops") if goal.by_time else ("weights", "flops")
    kind = next(each for each in kinds if each in method.budgets)
    finder: _Finder
    # tofd learns from the model that was cut, which must so be the original.
    if isinstance(options, AutoOptions) and problem.recovery != "tofd":
        finder = _InRounds(problem, goal, kind, options)
    else:
        finder = _FromOriginal(problem, goal, kind, lambda trial: method.run(trial, options))
    best = finder.best()
    if best is None:
        within = f"within {goal.points:g} point{'s' * (goal.points != 1)}"
        message = f"No {'faster' if kind == 'latency' else 'smaller'} model stayed {within}, so nothing was changed."
        warn(f"{message} Allow more with `--max-drop`, or train longer.")
        best = problem.given.copy()
        if goal.tries_int8 or problem.precision.is_quantised:
            best.set_fields(quantization=problem.given.quantization)
    return replace(best, details=best.details | finder.details(), steps=problem.trainer.spent)


class _Finder(ABC):
    """A search, over shares of one `kind` of size, for the smallest trial that meets the goal."""

    # What is added to a trial's size to make its budget.
    slack = 0.0

    def __init__(self, problem: Problem, goal: Goal, kind: str) -> None:
        self._problem, self._goal, self._kind = problem, goal, kind
        self._search = Search(problem, by_time=kind == "latency")
        self._trials: list[dict[str, Any]] = []
        # The drop of the result, and its margin.
        self._found = 0.0, 0.0

    @abstractmethod
    def best(self) -> Candidate | None:
        """Run the search, and return the smallest candidate that passed."""

    def details(self) -> dict[str, Any]:
        """Return the record of a search that has run."""
        record = {"points": self._goal.points, "of": self._search.judge.metric, "by": self._kind}
        record |= {"drop_pp": self._found[0], "margin_pp": self._found[1], "with_margin": not self._goal.is_default}
        return {"max_drop": record | {"validation_samples": len(self._problem.val), "trials": self._trials}}

    def _keep(self, size: float) -> str:
        share = min(size + self.slack, 1.0)
        return f"{self._kind}={max(100 * share, 1e-4):.4f}%"

    def _budget(self, size: float) -> Budget:
        return replace(self._problem.budget, limits=(Limit.parse(self._keep(size)),))

    def _loss(self, trial: Trial) -> float:
        """Return the figure that must be within the limit."""
        loss = trial.drop if self._goal.is_default else trial.drop + trial.margin
        return math.inf if trial.candidate.diverged or math.isnan(loss) else loss

    def _passes(self, trial: Trial) -> bool:
        """Record a trial, and say how it did."""
        within, precision = self._loss(trial) <= self._goal.points, trial.candidate.number_format
        figures = {"drop_pp": trial.drop, "margin_pp": trial.margin, "within": within}
        self._trials.append({"keep": self._keep(trial.size), "precision": precision.value} | figures)
        with_margin = f", with a margin of {trial.margin:.2f}" if trial.margin else ""
        place = f"{self._kind}={100 * trial.size:.3g}%" + f" in {precision}" * precision.is_quantised
        note(f"At {place}, {self._search.judge.metric} drops by {trial.drop:z.3g}{with_margin}")
        return within


class _FromOriginal(_Finder):
    """Bisection by trials that each run a method on the original, with an equal share of the training."""

    def __init__(self, problem: Problem, goal: Goal, kind: str, method: Callable[[Problem], Candidate]) -> None:
        super().__init__(problem, goal, kind)
        self._method = method

    def best(self) -> Candidate | None:
        found = search(self._attempt, self._propose, Bracket[Trial](Outcome(1.0, True), Outcome(0.0, False))).result
        if found is None:
            return None
        self._found = found.drop, found.margin
        return replace(found.candidate, budget=self._budget(found.size))

    def _propose(self, bracket: Bracket[Trial]) -> float | None:
        return geometric(bracket, NEAR_ENOUGH) if len(self._trials) < TRIALS else None

    def _attempt(self, share: float) -> Outcome[Trial]:
        budget, tried = self._budget(share), len(self._trials)
        trainer = self._problem.trainer.part(1 / (TRIALS - tried))
        try:
            with quietly():
                candidate = solve(replace(self._problem, budget=budget, trainer=trainer), self._method)
        except OutOfReachError:
            if share > 1 / NEAR_ENOUGH and not tried:
                raise
            return Outcome(share, False)
        trial = Trial(candidate, candidate, share, *self._search.drop_of(candidate))
        if not self._passes(trial):
            return Outcome(share, False)
        return Outcome(min(share, _share_reached(candidate, budget, self._kind)), True, trial)


class _InRounds(_Finder):
    """`auto`'s search: a few cuts with a short training each, and then a long training for the one that they find.

    Each cut starts from the best candidate so far, which has passed. That is the result if all else misses.
    """

    # A measured size is rounded up, since a budget is a ceiling.
    slack = 1e-6

    def __init__(self, problem: Problem, goal: Goal, kind: str, options: AutoOptions) -> None:
        super().__init__(problem, goal, kind)
        self._options, self._trainer = options, problem.trainer
        self._rounds, self._near = (QUICK_TRIALS, QUICK_NEAR_ENOUGH) if goal.is_default else (TRIALS, NEAR_ENOUGH)
        self._precision = problem.given.number_format if goal.tries_int8 else problem.precision
        self._given = Trial(problem.given, problem.given.with_fields(quantization=None), 1.0, 0.0, 0.0)
        # The fastest uncut model that passed, the fastest of all, and a faster one that may pass with more training.
        self._uncut = self._best = self._given
        self._hope: Trial | None = None
        # The nearest size below the best that was asked for in vain, with its loss if it gave a model.
        self._miss: tuple[float, float | None] | None = None
        self._int8: Trial | None = None
        # The mildest cut that lost far too much.
        self._lost: Trial | None = None
        self._cutter: tuple[Trial, Cutter] | None = None

    def best(self) -> Candidate | None:
        self._trainer.stretch(LONGER)
        self._quantise_alone()
        left = self._trainer.share_left
        # Without training, a round is cheaper, and the quick search makes one more.
        for number in range(self._rounds + (self._goal.is_default and not self._trainer.trains)):
            share = self._next_share()
            if share is None:
                break
            if number and self._trainer.trains and self._trainer.share_left <= LEFT_FOR_CUTS * left:
                warn(f"The time ended the search after {number} of {self._rounds} cuts. `--time` gives more.")
                break
            self._round(share)
        self._cutter = None
        if self._hope:
            self._train(self._hope, LONG_SHARE if self._goal.is_default else SECOND_CHANCE)
        if self._best is self._uncut and self._options.resize:
            self._shrink_alone()
        if self._best is not self._uncut:
            self._train(self._best, 1.0)
        best = self._best
        if best is self._given:
            return None
        self._found = best.drop, best.margin
        return replace(best.candidate, budget=self._budget(best.size))

    def details(self) -> dict[str, Any]:
        if not (self._lost and self._search.by_time and LITTLE * self._best.size > self._uncut.size):
            return super().details()
        with quietly():
            lost = self._search.tried(self._problem, self._lost.unrounded, self._precision)
        if not self._is_ahead(lost, self._uncut):
            # The cuts save no time, whatever they lose.
            return super().details()
        found = little_to_spare(self._search, self._options, Figures.of(lost), self._int8, self._goal.tries_int8)
        return super().details() | {"little_to_spare": found}

    def _quantise_alone(self) -> None:
        """Try int8 with no cut. If that passes and is no slower, the cuts are int8 too."""
        problem, is_asked = self._problem, self._problem.precision.is_quantised
        by_time = self._search.by_time
        if problem.given.quantization or not (self._goal.tries_int8 or (is_asked and by_time)):
            return
        self._int8 = trial = int8_alone(self._search, may_fail=not is_asked)
        if trial is None:
            return
        self._consider(trial)
        # Where no time tells, int8 wins by its bytes.
        if self._best is trial or (not by_time and self._loss(trial) <= self._goal.points):
            self._precision, self._uncut, self._best = NumberFormat.INT8, trial, trial

    def _shrink_alone(self) -> None:
        """Bisect for the smallest input at which the whole model passes. Such trials are far quicker than cuts."""
        shares = pixel_shares(self._problem)

        def misses(shape: Shape) -> bool:
            if self._trainer.trains and self._trainer.share_left < LEFT_FOR_STEPS:
                return True
            with quietly():
                trial = self._measured(shrunk(self._problem, shape), shares[shape] * self._uncut.size)
            if not self._passes(trial):
                return True
            self._best = trial if self._is_ahead(trial, self._best) else self._best
            return False

        bisect_left(list(shares), True, key=misses)

    def _next_share(self) -> float | None:
        """Return the share of the best's size to try next, or None if no cut is worth its time.

        A loss is taken to grow with the square of the logarithm of the size.
        """
        best, points = self._best, self._goal.points
        has_hope = self._hope is not None and self._hope is not self._int8
        loss, aim = max(self._loss(best), 0.0), points
        if self._trainer.trains and not has_hope:
            aim = points * math.sqrt(REACH)
        elif has_hope and self._goal.is_default and best is not self._uncut:
            aim = max(SAFE_AIM * points, loss)
        if self._miss is None:
            if best is self._uncut:
                return FIRST_SHARE
            further = math.sqrt(aim / max(loss, aim / 100)) - 1
            return _clipped((best.size / self._uncut.size) ** further, LEAST_SHARE, MOST_SHARE)
        size, missed = self._miss
        way = 0.5
        if missed is not None and math.isfinite(missed):
            way = (math.sqrt(aim) - math.sqrt(loss)) / (math.sqrt(missed) - math.sqrt(loss))
        share: float = (size / best.size) ** _clipped(way, 0.25, 0.65)
        return share if share * math.sqrt(self._near) < 1 else None

    def _round(self, share: float) -> None:
        """Cut the best to a share of its size, and try that after a short training."""
        best, size = self._best, share * self._best.size
        # A repair towards the original is better than one towards a model that was only repaired itself.
        start = best if best.candidate.steps else self._uncut
        if self._cutter is None or self._cutter[0] is not start:
            self._cutter = start, Cutter(self._search, self._problem, self._options, start.unrounded, self._precision)
        with quietly():
            cut = self._cutter[1].cut(size / start.size)
            if cut is None:
                self._miss = size, None
                return
            # So short a training is better spent in floats alone.
            cut = self._search.trained(self._problem, cut, 1 - (1 - IN_ROUNDS) ** (1 / self._rounds))
            trial = self._measured(cut, size)
        self._consider(trial)
        if self._loss(trial) > self._goal.points:
            self._miss = size, self._loss(trial)
        elif self._best is best:
            # The time that is left is the runtime's own, and no cut saves it.
            self._miss = best.size, None

    def _measured(self, cut: Candidate, asked: float) -> Trial:
        """Judge a cut. One that misses in floats is neither quantised nor timed, and has the size that was asked."""
        search = self._search
        trial = Trial(cut, cut, asked if search.by_time else search.size_of(cut), *search.drop_of(cut))
        if self._loss(trial) > self._goal.points:
            return trial
        if self._precision.is_quantised:
            return search.tried(self._problem, cut, self._precision)
        return replace(trial, size=search.size_of(cut))

    def _train(self, trial: Trial, share: float) -> None:
        """Give a trial that share of the training that is left. It is then the best, if it passes."""
        trainer = self._trainer
        if not trainer.trains or trainer.share_left < LEFT_FOR_STEPS:
            return
        precision = NumberFormat.INT8 if trial is self._int8 else self._precision
        longer = self._search.tried(self._problem, trial.unrounded, precision, share)
        if longer.candidate.steps == trial.candidate.steps:
            return
        if not self._passes(longer):
            if trial is self._best:
                note("The last steps took the model past the limit on validation data, so they are undone.")
        elif trial is self._best or self._is_ahead(longer, self._best):
            self._best = longer
            self._uncut = longer if trial is self._int8 else self._uncut

    def _consider(self, trial: Trial) -> None:
        """Make a trial the best or the hope, if it is faster than that."""
        passes = self._passes(trial)
        if not self._is_ahead(trial, self._best):
            return
        # Training brings the drop down, and not its margin.
        is_within_reach = self._loss(trial) - trial.drop * (1 - 1 / REACH) <= self._goal.points
        if passes:
            self._best = trial
            self._hope = self._hope if self._hope and self._is_ahead(self._hope, trial) else None
        elif not is_within_reach:
            self._lost = self._lost if trial is self._int8 else trial
        elif self._trainer.trains and self._is_better_hope(trial):
            self._hope = trial

    def _is_better_hope(self, trial: Trial) -> bool:
        """The quick search has one long training to bet, so of two cuts that miss it takes the nearer."""
        hope = self._hope
        if hope is None or self._is_ahead(trial, hope):
            return True
        return self._goal.is_default and hope is not self._int8 and self._loss(trial) < self._loss(hope)

    def _is_ahead(self, trial: Trial, other: Trial) -> bool:
        return (SAME_TIME if self._search.by_time else 1.0) * trial.size < other.size


def _clipped(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)


def _require_enough_samples(problem: Problem, goal: Goal) -> None:
    criterion = problem.criterion
    count, kind = (criterion.count, criterion.counted) if criterion else (len(problem.val), "samples")
    if problem.val_metric:
        return
    if not count:
        raise PrunelabError(f"There are no validation {kind} to measure a drop on. Give `--val`, or a `--keep`.")
    least = 100 * ONE_SIDED_95 / count
    if problem.given.data.has_classes and not goal.is_default and least > goal.points:
        raise PrunelabError(
            f"{count:,} validation {kind} cannot show a drop of at most {goal.points:g} points: their margin "
            f"alone is {least:.2f}. Allow more with `--max-drop`, or give more with `--val`."
        )


def _share_reached(trial: Candidate, budget: Budget, kind: str) -> float:
    if kind == "weights":
        return count_nonzero_weights(trial.model) / budget.weights
    if kind == "latency":
        return trial.measured[kind]
    return measure_cost(trial.model, trial.data.example).flops / budget.start.flops
