"""What `--max-drop` tries: bisection, for the smallest model within so many points on validation data."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.auto.method import Auto
from prunelab.methods.budget import Budget, Limit
from prunelab.methods.problem import Candidate, Problem
from prunelab.methods.recovery import solve
from prunelab.methods.registry import Method, MethodOptions
from prunelab.methods.search.bracket import Bracket, Outcome, geometric, search
from prunelab.methods.search.drops import ONE_SIDED_95
from prunelab.methods.search.rounds import Search, Trial
from prunelab.structure.cost import measure_cost
from prunelab.structure.modules.tensors import count_nonzero_weights
from prunelab.support.console import note, quietly, warn
from prunelab.support.errors import OutOfReachError, PrunelabError

TRIALS = 7
# The search ends once the size that passed is within this factor of one that did not.
NEAR_ENOUGH = 1.03
# The least share that a round leaves.
DEEPEST_ROUND = 0.25
# The shares of the steps for each round, and for the nearest miss. Even if only one trial passes, the result so has had
# half of the steps.
ROUND_STEPS, SECOND_CHANCE = 1 / 18, 1 / 6


def prune_within_drop(
    problem: Problem, method: Method, options: MethodOptions, points: float, by_time: bool
) -> Candidate:
    """Bisect on the size, which is the measured time if `by_time` and the method can aim at that."""
    _require_enough_samples(problem, points)
    kinds = ("weights", "latency", "flops") if by_time else ("weights", "flops")
    kind = next(each for each in kinds if each in method.budgets)
    bisection: _Bisection
    if not isinstance(options, AutoOptions):
        bisection = _FromOriginal(problem, points, kind, lambda trial: method.run(trial, options))
    elif problem.trainer.remaining and problem.recovery == "distill":
        bisection = _InRounds(problem, points, kind, options)
    else:
        # Without steps, a repair towards the original itself is better than one towards a repaired model.
        bisection = _FromOriginal(problem, points, kind, Auto(options))
    best = bisection.best()
    if best is None:
        untouched = "cut or quantised" if problem.precision.is_quantised else "cut"
        warn(f"No smaller model stayed within {points:g} points, so nothing was {untouched}. Allow more, or add steps.")
        best = problem.given.copy()
    return replace(best, details=best.details | {"max_drop": bisection.record()}, steps=problem.trainer.spent)


class _Bisection(ABC):
    """A search, over shares of one `kind` of size, for the smallest trial that loses at most so many points."""

    # What is added to a trial's size to make its budget.
    slack = 0.0

    def __init__(self, problem: Problem, points: float, kind: str) -> None:
        self._problem = problem
        self._points = points
        self._kind = kind
        self._search = Search(problem, by_time=kind == "latency")

    @abstractmethod
    def best(self) -> Candidate | None:
        """Run the search, and return the smallest candidate that passed."""

    def record(self) -> dict[str, Any]:
        trials = [
            {
                "keep": self._keep(each.size),
                "drop_pp": each.drop,
                "margin_pp": each.margin,
                "within": self._within(each),
            }
            for each in self._search.trials
        ]
        metric = self._search.judge.metric
        return {"points": self._points, "of": metric, "validation_samples": len(self._problem.val), "trials": trials}

    def _keep(self, size: float) -> str:
        share = min(size + self.slack, 1.0)
        return f"{self._kind}={max(100 * share, 1e-4):.4f}%"

    def _budget(self, size: float) -> Budget:
        return replace(self._problem.budget, limits=(Limit.parse(self._keep(size)),))

    def _within(self, trial: Trial) -> bool:
        return trial.drop + trial.margin <= self._points and not trial.diverged

    def _passes(self, candidate: Candidate, size: float) -> bool:
        """Give the candidate its budget, judge it, and say how it did."""
        candidate.budget = self._budget(size)
        trial = self._search.judged(candidate, size)
        trial.release()
        with_margin = f", with a margin of {trial.margin:.2f}" if trial.margin else ""
        note(f"At {self._keep(size)}, {self._search.judge.metric} drops by {trial.drop:.3g}{with_margin}")
        return self._within(trial)


class _FromOriginal(_Bisection):
    """Trials that each run a method on the original, with an equal share of the steps."""

    def __init__(self, problem: Problem, points: float, kind: str, method: Callable[[Problem], Candidate]) -> None:
        super().__init__(problem, points, kind)
        self._method = method

    def best(self) -> Candidate | None:
        return search(self._attempt, self._propose, Bracket[Candidate](Outcome(1.0, True), Outcome(0.0, False))).result

    def _propose(self, bracket: Bracket[Candidate]) -> float | None:
        return geometric(bracket, NEAR_ENOUGH) if len(self._search.trials) < TRIALS else None

    def _attempt(self, share: float) -> Outcome[Candidate]:
        trainer = self._problem.trainer
        budget = self._budget(share)
        tried = len(self._search.trials)
        own = trainer.another(trainer.remaining // (TRIALS - tried))
        try:
            with quietly():
                candidate = solve(replace(self._problem, budget=budget, trainer=own), self._method)
        except OutOfReachError:
            if share > 1 / NEAR_ENOUGH and not tried:
                raise
            return Outcome(share, False)
        trainer.spent += candidate.steps
        if not self._passes(candidate, share):
            return Outcome(share, False)
        return Outcome(min(share, _share_reached(candidate, budget, self._kind)), True, candidate)


class _InRounds(_Bisection):
    """Trials that each start from the last that passed, so that the result has had the steps of all those.

    The nearest miss then gets a second chance, and the result all the steps that are left.
    """

    # A measured size is rounded up, since a budget is a ceiling.
    slack = 1e-6

    def __init__(self, problem: Problem, points: float, kind: str, options: AutoOptions) -> None:
        super().__init__(problem, points, kind)
        self._options = options
        # The last cut that passed, in float32, with its size and its form as shipped.
        self._last = replace(problem.given, quantization=None)
        self._size = 1.0
        self._best: Candidate | None = None
        self._missed: Candidate | None = None

    def best(self) -> Candidate | None:
        trainer = self._problem.trainer
        if self._problem.precision.is_quantised and self._search.by_time:
            # Quantising alone is the first step.
            self._tried(self._last)
        search(self._attempt, self._propose, Bracket[Candidate](Outcome(self._size, True), Outcome(0.0, False)))
        if self._missed:
            self._tried(self._trained(self._missed, int(SECOND_CHANCE * trainer.allowed)))
        steps = trainer.remaining
        if self._best and not self._tried(self._trained(self._last, steps), must_shrink=False):
            note(f"The last {steps:,} steps took the model past the limit on validation data, so they are undone.")
        return self._best

    def _propose(self, bracket: Bracket[Candidate]) -> float | None:
        share = None if bracket.attempts >= TRIALS else geometric(bracket, NEAR_ENOUGH)
        return share and max(share, DEEPEST_ROUND * self._size)

    def _attempt(self, share: float) -> Outcome[Candidate]:
        problem = self._problem
        steps = int(ROUND_STEPS * problem.trainer.allowed)
        further = share / self._size
        with quietly():
            cut = self._search.cut_further(problem, self._options, self._last, further, steps, problem.precision)
        return Outcome(self._size, True, self._best) if cut and self._tried(cut) else Outcome(share, False)

    def _trained(self, candidate: Candidate, steps: int) -> Candidate:
        with quietly():
            return self._search.trained(self._problem, candidate, steps)

    def _tried(self, cut: Candidate, must_shrink: bool = True) -> bool:
        """Tell whether a cut passes. The next round then starts from it."""
        shipped, size = self._search.sized(self._problem, cut, self._problem.precision)
        if must_shrink and size >= self._size:
            return False
        # The last round's own record is of a model that no longer exists.
        shipped = replace(shipped, details={})
        if not self._passes(shipped, size):
            self._missed = cut
            return False
        self._last, self._size, self._best = cut, size, shipped
        return True


def _require_enough_samples(problem: Problem, points: float) -> None:
    criterion = problem.criterion
    count, kind = (criterion.count, criterion.counted) if criterion else (len(problem.val), "samples")
    least = 100 * ONE_SIDED_95 / max(count, 1)
    if problem.given.data.has_classes and not problem.val_metric and least > points:
        raise PrunelabError(
            f"{count:,} validation {kind} cannot show a drop of at most {points:g} points: their margin "
            f"alone is {least:.2f}. Allow more with `--max-drop`, or give more with `--val`."
        )


def _share_reached(trial: Candidate, budget: Budget, kind: str) -> float:
    if kind == "weights":
        return count_nonzero_weights(trial.model) / budget.weights
    if kind == "latency":
        return trial.measured[kind]
    return measure_cost(trial.model, trial.data.example).flops / budget.start.flops
