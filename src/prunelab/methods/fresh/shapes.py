"""The shape of a fresh network, and the search for the largest one within a budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from prunelab.data.batch import first_tensor
from prunelab.methods import Candidate, Problem
from prunelab.methods.meters import Meters
from prunelab.search import Bracket, Outcome, halving, search
from prunelab.structure.edits.kinds import ReplaceModel, Selection
from prunelab.structure.modules.running import infer


@dataclass(frozen=True)
class MlpShape:
    """An MLP that reads `inputs` values. The last of `widths` is the number of classes."""

    inputs: int
    widths: tuple[int, ...]
    measured: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, problem: Problem, units: int, inputs: Callable[[int], int] | None, layers: int) -> "MlpShape":
        """Return hidden layers of one width. At that width it reads `inputs` of the values, or else all."""
        width, size = units * (problem.round_to or 1), input_size(problem)
        classes = infer(problem.original, problem.example).shape[1]
        return cls(min(size, inputs(width)) if inputs else size, (*[width] * layers, classes))

    def untrained(self, problem: Problem, kept: np.ndarray | None = None) -> Candidate:
        """Return a network of this shape with random weights, which reads the `kept` inputs."""
        if kept is None:
            # Spread out, so that the C export's list of their places is as long as it can get.
            kept = np.isin(np.arange(size := input_size(problem)), np.linspace(size - 1, 0, self.inputs).round())
        network = Candidate(problem.original, problem.given.data, details={"fresh": True}, measured=dict(self.measured))
        network.apply(ReplaceModel(inputs=Selection.of(kept, []), widths=self.widths))
        return network


def input_size(problem: Problem) -> int:
    return first_tensor(problem.example)[0].numel()


def largest_shape(
    problem: Problem, meters: Meters, inputs: Callable[[int], int] | None, layers: int
) -> MlpShape | None:
    """Find the widest shape within the budget, by bisection."""

    def attempt(units: float) -> Outcome[MlpShape]:
        network = (shape := MlpShape.of(problem, int(units), inputs, layers)).untrained(problem)
        return Outcome(units, meters.admits(network), replace(shape, measured=network.measured))

    too_wide = math.isqrt(problem.budget.start.params) // (problem.round_to or 1) + 1
    return search(attempt, halving, Bracket[MlpShape](Outcome(0, True), Outcome(too_wide, False))).result
