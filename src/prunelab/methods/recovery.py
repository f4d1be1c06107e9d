"""The steps that follow a cut: the closed-form repair, fine-tuning, and quantising."""

from collections.abc import Callable, Sequence

from prunelab.methods.precision import at_precision
from prunelab.methods.problem import Candidate, Problem
from prunelab.support.console import note
from prunelab.training import Hook
from prunelab.training.tofd import fit_with_tofd

JUDGED_SAMPLES = 256


def fine_tune(
    problem: Problem, cut: Candidate, steps: int | None = None, hooks: Sequence[Hook] = (), keep_zeros: bool = True
) -> Candidate:
    """Train the cut model in place with the problem's recovery, by default for all the steps that are left.

    `hooks` change the model as it trains, so with them the last weights are kept, and not the best.
    """
    repair_cut(problem, cut)
    trainer, judge = problem.trainer, None if hooks else problem.validation
    steps = trainer.remaining if steps is None else steps
    if problem.recovery == "tofd" and steps:
        fit_with_tofd(trainer, cut.model, problem.original, steps, hooks, keep_zeros, judge)
    else:
        loss = problem.loss
        trainer.fit(cut.model, steps, loss, hooks=hooks, keep_zeros=keep_zeros, label="Fine-tuning", validation=judge)
    return cut


def repair_cut(problem: Problem, cut: Candidate) -> None:
    """Refit the cut model to the original in closed form, if that was asked for and is not done yet."""
    if not problem.repairer or not cut.new_edits or "repaired" in cut.details:
        return
    repaired = cut.copy()
    problem.repairer.refit(repaired.model, repaired.origins, problem.trainer.journal)
    # A model that has trained on labels may be better than the original, and is judged as its training was.
    judge = problem.validation if problem.trainer.spent and len(problem.val) else problem.nearness
    before, after = map(judge.limited(JUDGED_SAMPLES, problem.seed), (cut.model, repaired.model))
    cut.details["repaired"] = after.score >= before.score
    if cut.details["repaired"]:
        cut.model.load_state_dict(repaired.model.state_dict())
    else:
        note("On validation inputs the repair did not help, so it was undone.")


def solve(problem: Problem, method: Callable[[Problem], Candidate]) -> Candidate:
    """Run a method, and then repair and quantise its candidate, where that is asked for and not done yet."""
    candidate, trainer = method(problem), problem.trainer
    repair_cut(problem, candidate)
    candidate.steps, candidate.diverged = trainer.spent, trainer.diverged
    return at_precision(problem, candidate)
