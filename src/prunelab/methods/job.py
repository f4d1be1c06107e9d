"""Support for methods that take a `Job`, as released programs do. New methods take a `Problem`."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from prunelab.data import Feed
from prunelab.methods.candidate import Candidate
from prunelab.methods.problem import Problem
from prunelab.methods.recovery import fine_tune
from prunelab.training import Hook


class Job:
    """A problem and its candidate as one object. It has the attributes of both, and a method edits it in place."""

    problem: Problem
    candidate: Candidate

    def __init__(self, problem: Problem) -> None:
        vars(self).update(problem=problem, candidate=problem.given.copy())

    def __getattr__(self, name: str) -> Any:
        owners = self.problem, self.candidate, self.candidate.data
        return getattr(next((owner for owner in owners if hasattr(owner, name)), self.problem), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.candidate, name, value)

    def calibration(self, samples: int) -> Feed:
        """Return a class-balanced sample of the training data."""
        return self.problem.balanced_sample(samples)

    def fine_tune(self, steps: int | None = None, hooks: Sequence[Hook] = (), keep_zeros: bool = True) -> None:
        fine_tune(self.problem, self.candidate, steps, hooks, keep_zeros)


def on_problem(method: Callable[[Job, Any], None]) -> Callable[[Problem, Any], Candidate]:
    """Turn a method that edits a job into one that takes a problem and returns a candidate."""

    @wraps(method)
    def run(problem: Problem, options: Any) -> Candidate:
        method(job := Job(problem), options)
        return job.candidate

    return run
