"""The shape of a fresh network, and the settings that its training starts from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from prunelab.data.batch import first_tensor
from prunelab.methods import Candidate, Problem
from prunelab.methods.meters import Meters
from prunelab.methods.search.bracket import Bracket, Outcome, halving, search
from prunelab.structure.edits.kinds import ReplaceModel, Selection
from prunelab.structure.modules.running import infer
from prunelab.training import TrainingSettings

COMPARISONS_PER_UNIT = 5
RATE = 1e-2
# A class with fewer samples counts as if it had this many.
RAREST = 10


@dataclass(frozen=True)
class MlpShape:
    """An MLP that reads `inputs` values. The last of `widths` is the number of classes."""

    inputs: int
    widths: tuple[int, ...]
    # All inputs, with the most useful first, if that is known before training.
    ranking: tuple[int, ...] = ()
    # If there are any, its first layer gets their results and nothing else. Each is an input and a threshold.
    comparisons: tuple[tuple[int, float], ...] = ()
    measured: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        problem: Problem,
        units: int,
        inputs: Callable[[int], int] | None,
        layers: int,
        ranking: tuple[int, ...] = (),
    ) -> "MlpShape":
        """Return hidden layers of one width. At that width it reads `inputs` of the values, or else all."""
        width, size = units * (problem.round_to or 1), input_size(problem)
        classes = infer(problem.original, problem.example).shape[1]
        return cls(min(size, inputs(width)) if inputs else size, (*[width] * layers, classes), ranking)

    def comparing(self, comparisons: Sequence[tuple[int, float]]) -> "MlpShape":
        """Return the same layers, behind as many of the first comparisons as suit their width."""
        chosen = tuple(sorted(comparisons[: COMPARISONS_PER_UNIT * self.widths[0]]))
        read = tuple(dict.fromkeys(place for place, _ in chosen))
        return replace(self, inputs=len(read), ranking=read, comparisons=chosen)

    def read(self, problem: Problem) -> np.ndarray:
        """Return a mask of the inputs to read. Unranked ones are spread out, which gives the C its longest list."""
        size = input_size(problem)
        return np.isin(np.arange(size), self.ranking[: self.inputs] or np.linspace(size - 1, 0, self.inputs).round())

    def untrained(self, problem: Problem, kept: np.ndarray | None = None) -> Candidate:
        """Return a network of this shape with random weights, which reads the `kept` inputs."""
        kept = self.read(problem) if kept is None else kept
        given = problem.given.with_fields(quantization=None)
        network = replace(given, origins={}, details={"fresh": True}, measured=dict(self.measured))
        comparisons = tuple((int(kept[:place].sum()), threshold) for place, threshold in self.comparisons)
        network.apply(ReplaceModel(inputs=Selection.of(kept, []), widths=self.widths, comparisons=comparisons))
        return network


def input_size(problem: Problem) -> int:
    return first_tensor(problem.example)[0].numel()


def largest_shape(problem: Problem, meters: Meters, with_units: Callable[[int], MlpShape]) -> MlpShape | None:
    """Find the widest shape within the budget, by bisection."""

    def attempt(units: float) -> Outcome[MlpShape]:
        shape = with_units(int(units))
        network = shape.untrained(problem)
        return Outcome(units, meters.admits(network), replace(shape, measured=network.measured))

    too_wide = math.isqrt(problem.budget.start.params) // (problem.round_to or 1) + 1
    return search(attempt, halving, Bracket[MlpShape](Outcome(0, True), Outcome(too_wide, False))).result


def fresh_settings(problem: Problem, optimizer: str, weight_decay: float) -> TrainingSettings:
    # Without a period, each phase has a whole cycle.
    own: dict[str, Any] = {"schedule": "onecycle", "weight_decay": weight_decay, "clip": 1.0, "period": 0}
    # The rate suits only this optimiser.
    own |= {} if "optimizer" in problem.trainer.chosen else {"optimizer": optimizer, "lr": RATE}
    return problem.trainer.settings_with(own)
