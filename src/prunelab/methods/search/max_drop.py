"""The search for the smallest model that a method makes within so many points on validation data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from prunelab.methods.auto.analysis import AutoOptions
from prunelab.methods.auto.method import Auto
from prunelab.methods.budget import Budget, Limit
from prunelab.methods.precision import int8_copy
from prunelab.methods.problem import Candidate, Problem
from prunelab.methods.recovery import solve
from prunelab.methods.registry import Method, Options
from prunelab.methods.search.bracket import Bracket, Outcome, geometric, search
from prunelab.methods.search.drops import ONE_SIDED_95, Drops
from prunelab.methods.search.rounds import Rounds
from prunelab.structure.cost import measure_cost
from prunelab.structure.modules.tensors import count_nonzero_weights
from prunelab.support.console import note, quietly, warn
from prunelab.support.errors import OutOfReachError, PrunelabError

TRIALS = 7
# The search ends once the size that passed is within this factor of one that did not.
NEAR_ENOUGH = 1.03
# In rounds: the least share that one leaves, and the shares of the steps for each and for the nearest miss. Even if
# only one trial passes, the result so has had half of the steps.
DEEPEST_ROUND, ROUND_STEPS, SECOND_CHANCE = 0.25, 1 / 18, 1 / 6


def prune_within_drop(problem: Problem, method: Method, options: Options, points: float, by_time: bool) -> Candidate:
    """Bisect on the size, which is the measured time if `by_time` and the method can aim at that."""
    _require_enough_samples(problem, points)
    kind = next(each for each in ["weights", *["latency"] * by_time, "flops"] if each in method.budgets)
    judge = _Judge(problem, points, kind)
    if not isinstance(options, AutoOptions):
        best = _from_original(problem, judge, lambda trial: method.run(trial, options))
    elif problem.trainer.remaining and problem.recovery == "distill":
        best = _InRounds(problem, judge, options).best()
    else:
        # Without steps, a repair towards the original itself is better than one towards a repaired model.
        best = _from_original(problem, judge, Auto(options))
    if best is None:
        untouched = "cut or quantised" if problem.precision == "int8" else "cut"
        warn(f"No smaller model stayed within {points:g} points, so nothing was {untouched}. Allow more, or add steps.")
        best = problem.given.copy()
    found = {"points": points, "of": judge.drops.metric, "validation_samples": len(problem.val), "trials": judge.tried}
    return replace(best, details=best.details | {"max_drop": found}, steps=problem.trainer.spent)


class _Judge:
    """The test of whether a trial, at a share of one `kind` of size, loses at most so many points."""

    def __init__(self, problem: Problem, points: float, kind: str) -> None:
        self._whole, self._points, self.kind = problem.budget, points, kind
        self.drops, self.tried = Drops.for_problem(problem), list[dict[str, Any]]()

    def budget(self, share: float) -> Budget:
        return replace(self._whole, limits=(Limit.parse(f"{self.kind}={max(100 * share, 1e-4):.4f}%"),))

    def passes(self, trial: Candidate, budget: Budget) -> bool:
        """Give the trial its budget, measure its drop, and record it in `tried`."""
        trial.budget, keep = budget, budget.limits[0].text
        drop, margin = self.drops.measure(trial)
        within = drop + margin <= self._points and not trial.diverged
        self.tried.append({"keep": keep, "drop_pp": drop, "margin_pp": margin, "within": within})
        with_margin = f", with a margin of {margin:.2f}" if margin else ""
        note(f"At {keep}, {self.drops.metric} drops by {drop:.3g}{with_margin}")
        return within


def _from_original(problem: Problem, judge: _Judge, method: Callable[[Problem], Candidate]) -> Candidate | None:
    """Return the smallest trial that passes. Each starts from the original, with an equal share of the steps."""

    def propose(bracket: Bracket[Candidate]) -> float | None:
        return geometric(bracket, NEAR_ENOUGH) if len(judge.tried) < TRIALS else None

    def attempt(share: float) -> Outcome[Candidate]:
        trainer, budget = problem.trainer, judge.budget(share)
        own = trainer.another(trainer.remaining // (TRIALS - len(judge.tried)))
        try:
            with quietly():
                trial = solve(replace(problem, budget=budget, trainer=own), method)
        except OutOfReachError:
            if share > 1 / NEAR_ENOUGH and not judge.tried:
                raise
            return Outcome(share, False)
        trainer.spent += trial.steps
        if not judge.passes(trial, budget):
            return Outcome(share, False)
        return Outcome(min(share, _share_reached(trial, budget, judge.kind)), True, trial)

    return search(attempt, propose, Bracket[Candidate](Outcome(1.0, True), Outcome(0.0, False))).result


class _InRounds:
    """Trials that each start from the last that passed, so that the result has had the steps of all those.

    The nearest miss then gets a second chance, and the result all the steps that are left.
    """

    def __init__(self, problem: Problem, judge: _Judge, options: AutoOptions) -> None:
        self._problem, self._judge = problem, judge
        self._rounds = Rounds(problem, options, by_time=judge.kind == "latency")
        self._last, self._size = replace(problem.given, quantization=None), 1.0
        self._missed: Candidate | None = None
        self._best: Candidate | None = None
        if problem.precision == "int8" and self._rounds.by_time:
            # int8 alone is the first step.
            self._judged(self._last)

    def best(self) -> Candidate | None:
        trainer = self._problem.trainer
        search(self._attempt, self._propose, Bracket[Candidate](Outcome(self._size, True), Outcome(0.0, False)))
        if self._missed:
            self._judged(self._trained(self._missed, int(SECOND_CHANCE * trainer.allowed)))
        steps = trainer.remaining
        if self._best and not self._judged(self._trained(self._last, steps), must_shrink=False).passed:
            note(f"The last {steps:,} steps took the model past the limit on validation data, so they are undone.")
        return self._best

    def _propose(self, bracket: Bracket[Candidate]) -> float | None:
        share = None if bracket.attempts >= TRIALS else geometric(bracket, NEAR_ENOUGH)
        return share and max(share, DEEPEST_ROUND * self._size)

    def _attempt(self, share: float) -> Outcome[Candidate]:
        problem, steps = self._problem, int(ROUND_STEPS * self._problem.trainer.allowed)
        with quietly():
            trial = self._rounds.cut_further(problem, self._last, share / self._size, steps, problem.precision)
        found = self._judged(trial) if trial else None
        return found if found and found.passed else Outcome(share, False)

    def _trained(self, candidate: Candidate, steps: int) -> Candidate:
        with quietly():
            return self._rounds.trained(self._problem, candidate, steps)

    def _judged(self, trial: Candidate, must_shrink: bool = True) -> Outcome[Candidate]:
        shipped = int8_copy(self._problem, trial) if self._problem.precision == "int8" else trial
        size = self._rounds.size_of(shipped)
        if must_shrink and size >= self._size:
            return Outcome(self._size, False)
        # The last round's own record is of a model that no longer exists.
        shipped = replace(shipped, details={})
        # The size is rounded up, since a budget is a ceiling.
        if passed := self._judge.passes(shipped, self._judge.budget(min(size + 1e-6, 1.0))):
            self._last, self._size, self._best = trial, size, shipped
        else:
            self._missed = trial
        return Outcome(size, passed, shipped)


def _require_enough_samples(problem: Problem, points: float) -> None:
    alarms = problem.alarms
    count, kind = (int((~alarms.is_benign).sum()), "attacks") if alarms else (len(problem.val), "samples")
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
