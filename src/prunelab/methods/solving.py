"""Running a method, with the steps that follow every one."""

from collections.abc import Callable

from prunelab.methods.candidate import Candidate
from prunelab.methods.precision import at_precision
from prunelab.methods.problem import Problem
from prunelab.methods.recovery import repair_cut


def solve(problem: Problem, method: Callable[[Problem], Candidate]) -> Candidate:
    """Run a method, and then repair and quantise its candidate, where that is asked for and not done yet."""
    candidate, trainer = method(problem), problem.trainer
    repair_cut(problem, candidate)
    candidate.steps, candidate.diverged = trainer.spent, trainer.diverged
    return at_precision(problem, candidate)
