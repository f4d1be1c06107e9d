"""The search for the smallest model that a method makes within so many points on validation data."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from prunelab.console import note, quietly, warn
from prunelab.errors import OutOfReachError, PrunelabError
from prunelab.methods.auto.method import Auto
from prunelab.methods.auto.options import AutoOptions
from prunelab.methods.budget import Budget, Limit
from prunelab.methods.candidate import Candidate
from prunelab.methods.drops import ONE_SIDED_95, Drops
from prunelab.methods.frontier.rounds import Rounds
from prunelab.methods.precision import int8_copy
from prunelab.methods.problem import Problem
from prunelab.methods.registry import Method, Options
from prunelab.methods.solving import solve
from prunelab.search import Bracket, Outcome, geometric, search
from prunelab.structure.cost.counting import measure_cost
from prunelab.structure.modules.weights import count_nonzero_weights

TRIALS = 7
# The search ends once the size that passed is within this factor of one that did not.
NEAR_ENOUGH = 1.03
# In rounds: the least share that one leaves, and the shares of the steps for each and for the nearest miss. Even if
# only one trial passes, the result so has had half of the steps.
DEEPEST_ROUND, ROUND_STEPS, SECOND_CHANCE = 0.25, 1 / 18, 1 / 6


def prune_within_drop(problem: Problem, method: Method, options: Options, most: float, by_time: bool) -> Candidate:
    """Bisect on the size, which is the measured time if `by_time` and the method can aim at that."""
    _require_enough_samples(problem, most)
    kind = next(each for each in ["weights", *["latency"] * by_time, "flops"] if each in method.budgets)
    trials: _Trials
    if not isinstance(options, AutoOptions):
        trials = _FromOriginal(problem, most, kind, lambda trial: method.run(trial, options))
    elif problem.trainer.remaining and problem.recovery == "distill":
        trials = _InRounds(problem, most, kind, options)
    else:
        # Without steps, a repair towards the original itself is better than one towards a repaired model.
        trials = _FromOriginal(problem, most, kind, Auto(options))
    if (best := trials.best()) is None:
        untouched = "cut or quantised" if problem.precision == "int8" else "cut"
        warn(f"No smaller model stayed within {most:g} points, so nothing was {untouched}. Allow more, or add steps.")
        best = problem.given.copy()
    found = {"points": most, "of": trials.drops.metric, "validation_samples": len(problem.val), "trials": trials.tried}
    return replace(best, details=best.details | {"max_drop": found}, steps=problem.trainer.spent)


class _Trials(ABC):
    """A search for the smallest share of one kind of size that loses at most so many points."""

    def __init__(self, problem: Problem, most: float, kind: str) -> None:
        self._problem, self._most, self._kind = problem, most, kind
        self.drops, self.tried = Drops.for_problem(problem), list[dict[str, Any]]()

    @abstractmethod
    def best(self) -> Candidate | None:
        """Return the smallest candidate that passed, if any did."""

    def _budget(self, share: float) -> Budget:
        return replace(self._problem.budget, limits=(Limit.parse(f"{self._kind}={max(100 * share, 1e-4):.4f}%"),))

    def _passes(self, trial: Candidate, budget: Budget) -> bool:
        trial.budget, (drop, margin), (limit,) = budget, self.drops.measure(trial), budget.limits
        within = drop + margin <= self._most and not trial.diverged
        self.tried.append({"keep": limit.text, "drop_pp": drop, "margin_pp": margin, "within": within})
        with_margin = f", with a margin of {margin:.2f}" if margin else ""
        note(f"At {limit.text}, {self.drops.metric} drops by {drop:.3g}{with_margin}")
        return within


class _FromOriginal(_Trials):
    """Trials that each start from the original, with an equal share of the steps."""

    def __init__(self, problem: Problem, most: float, kind: str, method: Callable[[Problem], Candidate]) -> None:
        super().__init__(problem, most, kind)
        self._method = method

    def best(self) -> Candidate | None:
        return search(self._attempt, self._propose, Bracket[Candidate](Outcome(1.0, True), Outcome(0.0, False))).result

    def _propose(self, bracket: Bracket[Candidate]) -> float | None:
        return geometric(bracket, NEAR_ENOUGH) if len(self.tried) < TRIALS else None

    def _attempt(self, share: float) -> Outcome[Candidate]:
        trainer, budget = self._problem.trainer, self._budget(share)
        own = trainer.another(trainer.remaining // (TRIALS - len(self.tried)))
        try:
            with quietly():
                trial = solve(replace(self._problem, budget=budget, trainer=own), self._method)
        except OutOfReachError:
            if share > 1 / NEAR_ENOUGH and not self.tried:
                raise
            return Outcome(share, False)
        trainer.spent += trial.steps
        if not self._passes(trial, budget):
            return Outcome(share, False)
        return Outcome(min(share, _share_reached(trial, budget, self._kind)), True, trial)


class _InRounds(_Trials):
    """Trials that each start from the last that passed, so that the result has had the steps of all those.

    The nearest miss then gets a second chance, and the result all the steps that are left.
    """

    def __init__(self, problem: Problem, most: float, kind: str, options: AutoOptions) -> None:
        super().__init__(problem, most, kind)
        self._rounds = Rounds(problem, options, by_time=kind == "latency")
        self._last, self._size = replace(problem.given, quantization=None), 1.0
        self._missed: Candidate | None = None
        self._best: Candidate | None = None
        if problem.precision == "int8" and kind == "latency":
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
        if passed := self._passes(shipped, self._budget(min(size + 1e-6, 1.0))):
            self._last, self._size, self._best = trial, size, shipped
        else:
            self._missed = trial
        return Outcome(size, passed, shipped)


def _require_enough_samples(problem: Problem, most: float) -> None:
    count, kind = len(problem.val), "samples"
    if problem.alarms and problem.is_judged_by_detection:
        count, kind = int((~problem.alarms.is_benign).sum()), "attacks"
    if (
        problem.given.data.has_classes
        and not problem.val_metric
        and (least := 100 * ONE_SIDED_95 / max(count, 1)) > most
    ):
        raise PrunelabError(
            f"{count:,} validation {kind} cannot show a drop of at most {most:g} points: their margin "
            f"alone is {least:.2f}. Allow more with `--max-drop`, or give more with `--val`."
        )


def _share_reached(trial: Candidate, budget: Budget, kind: str) -> float:
    if kind == "weights":
        return count_nonzero_weights(trial.model) / budget.weights
    if kind == "latency":
        return trial.measured[kind]
    return measure_cost(trial.model, trial.data.example).flops / budget.start.flops
