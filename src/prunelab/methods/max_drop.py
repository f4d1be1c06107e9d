"""`--max-drop`: the smallest model that a method makes within so many points on validation data."""

from dataclasses import replace
from typing import Any

from prunelab.console import note, quietly, warn
from prunelab.errors import OutOfReachError, PrunelabError
from prunelab.methods.auto.options import AutoOptions
from prunelab.methods.auto.resizing import teacher_of
from prunelab.methods.budget import Budget, Limit
from prunelab.methods.drops import ONE_SIDED_95, Drops
from prunelab.methods.frontier.rounds import Rounds
from prunelab.methods.job import Job
from prunelab.methods.precision import in_int8, run_at_precision
from prunelab.methods.registry import Method, Options
from prunelab.search import Bracket, Outcome, geometric, search
from prunelab.structure.cost.counting import measure_cost
from prunelab.structure.modules.running import clone
from prunelab.structure.modules.weights import count_nonzero_weights

TRIALS = 7
# The search ends once the size that passed is within this factor of one that did not.
NEAR_ENOUGH = 1.03
# In rounds: the least share that one leaves, and the shares of the steps for each and for the nearest miss. Even if
# only one trial passes, the result so has had half of the steps.
DEEPEST_ROUND, ROUND_STEPS, SECOND_CHANCE = 0.25, 1 / 18, 1 / 6


def prune_within_drop(job: Job, method: Method, options: Options, most: float, by_time: bool = False) -> None:
    """By bisection on the size, which is the measured time if `by_time` and the method can aim at that."""
    _require_enough(job, most)
    kind = (
        "weights" if "weights" in method.budgets else "latency" if by_time and "latency" in method.budgets else "flops"
    )
    trials: _Afresh
    # Without steps, a repair towards the original itself is better than one towards a repaired model.
    if isinstance(options, AutoOptions) and job.trainer.remaining and job.recovery == "distill":
        trials = _InRounds(job, method, options, most, kind)
    else:
        trials = _Afresh(job, method, options, most, kind)
    if (best := trials.best()) is None:
        warn(
            f"No smaller model stayed within {most:g} points, so the model is unchanged. Allow more, or add `--steps`."
        )
    else:
        job.take_result_of(best)
        job.budget = best.budget
    found = {"points": most, "of": trials.drops.what, "validation_samples": len(job.val), "trials": trials.tried}
    job.details["max_drop"] = found


class _Afresh:
    """Each trial starts from the original, with an equal share of the steps."""

    def __init__(self, job: Job, method: Method, options: Options, most: float, kind: str) -> None:
        self._job, self._method, self._options, self._most, self._kind = job, method, options, most, kind
        self.drops, self.tried = Drops.below(job), list[dict[str, Any]]()

    def best(self) -> Job | None:
        return search(self._attempt, self._propose, Bracket[Job](Outcome(1.0, True), Outcome(0.0, False))).result

    def _propose(self, bracket: Bracket[Job]) -> float | None:
        return geometric(bracket, NEAR_ENOUGH) if len(self.tried) < TRIALS else None

    def _attempt(self, share: float) -> Outcome[Job]:
        job = self._job
        trainer = job.trainer.another(job.trainer.remaining // (TRIALS - len(self.tried)))
        trial = replace(
            job,
            model=clone(job.original),
            budget=self._budget(share),
            trainer=trainer,
            edits=[],
            details={},
            measured={},
        )
        try:
            with quietly():
                run_at_precision(trial, self._method, self._options)
        except OutOfReachError:
            if share > 1 / NEAR_ENOUGH and not self.tried:
                raise
            return Outcome(share, False)
        job.trainer.spent += trainer.spent
        return (
            Outcome(min(share, _share_reached(trial, self._kind)), True, trial)
            if self._passes(trial)
            else Outcome(share, False)
        )

    def _budget(self, share: float) -> Budget:
        return replace(self._job.budget, limits=(Limit.parse(f"{self._kind}={max(100 * share, 1e-4):.4f}%"),))

    def _passes(self, trial: Job) -> bool:
        (drop, margin), (limit,) = self.drops.of(trial), trial.budget.limits
        within = drop + margin <= self._most and not trial.trainer.diverged
        self.tried.append({"keep": limit.text, "drop_pp": drop, "margin_pp": margin, "within": within})
        note(
            f"At {limit.text}, {self.drops.what} drops by {drop:.3g}"
            + f", with a margin of {margin:.2f}" * bool(margin)
        )
        return within


class _InRounds(_Afresh):
    """Each trial starts from the last that passed, so the result has had the steps of all those.

    The nearest miss then gets a second chance, and the result all the steps that are left.
    """

    def __init__(self, job: Job, method: Method, options: AutoOptions, most: float, kind: str) -> None:
        super().__init__(job, method, options, most, kind)
        self._rounds, self._teacher = Rounds(job, options, by_time=kind == "latency"), teacher_of(job)
        self._last = replace(job, model=job.original, trainer=job.trainer.another(0), memo={})
        self._size = 1.0
        self._missed: Job | None = None
        self._best: Job | None = None
        if job.precision == "int8" and kind == "latency":
            # int8 alone is the first step.
            self._judged(self._last)

    def best(self) -> Job | None:
        trainer = self._job.trainer
        search(self._attempt, self._propose, Bracket[Job](Outcome(self._size, True), Outcome(0.0, False)))
        if self._missed:
            self._judged(self._trained(self._missed, int(SECOND_CHANCE * trainer.allowed)))
        steps = trainer.remaining
        if self._best and not self._judged(self._trained(self._last, steps), must_shrink=False).passed:
            note(f"The last {steps:,} steps took the model past the limit on validation data, so they are undone.")
        return self._best

    def _propose(self, bracket: Bracket[Job]) -> float | None:
        share = None if bracket.attempts >= TRIALS else geometric(bracket, NEAR_ENOUGH)
        return share and max(share, DEEPEST_ROUND * self._size)

    def _attempt(self, share: float) -> Outcome[Job]:
        with quietly():
            steps = int(ROUND_STEPS * self._job.trainer.allowed)
            trial = self._rounds.after(self._last, self._teacher, share / self._size, steps, self._job.precision)
        found = self._judged(trial) if trial else None
        return found if found and found.passed else Outcome(share, False)

    def _trained(self, job: Job, steps: int) -> Job:
        with quietly():
            return self._rounds.trained(job, self._teacher, steps)

    def _judged(self, trial: Job, must_shrink: bool = True) -> Outcome[Job]:
        shipped = in_int8(trial) if self._job.precision == "int8" else trial
        size = self._rounds.size_of(shipped)
        if must_shrink and size >= self._size:
            return Outcome(self._size, False)
        # Rounded up, since it is a ceiling. The last round's own record is of a model that no longer exists.
        shipped = replace(shipped, budget=self._budget(min(size + 1e-6, 1.0)), details={})
        if passed := self._passes(shipped):
            self._last, self._size, self._best = trial, size, shipped
        else:
            self._missed = trial
        return Outcome(size, passed, shipped)


def _require_enough(job: Job, most: float) -> None:
    count, kind = len(job.val), "samples"
    if job.alarms and job.is_judged_by_detection:
        count, kind = int((~job.alarms.harmless).sum()), "attacks"
    if job.has_classes and not job.val_metric and (least := 100 * ONE_SIDED_95 / max(count, 1)) > most:
        raise PrunelabError(
            f"{count:,} validation {kind} cannot show a drop of at most {most:g} points: their margin "
            f"alone is {least:.2f}. Allow more with `--max-drop`, or give more with `--val`."
        )


def _share_reached(trial: Job, kind: str) -> float:
    if kind == "weights":
        return count_nonzero_weights(trial.model) / trial.budget.weights
    if kind == "latency":
        return trial.measured[kind][0]
    return measure_cost(trial.model, trial.example).flops / trial.budget.start.flops
