"""Searching among a decoder's sizes and precisions: for the fastest within a drop, and for a frontier."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from prunelab.artifact import Artifact
from prunelab.artifact.quantization import NumberFormat, Quantization
from prunelab.language.figures import Verdict, drop_of
from prunelab.language.problem import Pruned, TextProblem
from prunelab.methods import Budget, Limit
from prunelab.support.console import note
from prunelab.targets.llama_cpp.target import LlamaCpp
from prunelab.training import Trainer

# The smallest share of the FLOPs that is searched, and the rounds in which a drop's share is narrowed down.
SMALLEST_SHARE, ROUNDS = 0.12, 4


def at_precision(model: Artifact, precision: NumberFormat) -> Artifact:
    """Say in which precision the model ships. Its weights are rounded only when its file is written."""
    blocks = Quantization(target=LlamaCpp.name, weights={}, activations={}, blocks=precision)
    return model.with_fields(quantization=blocks if precision.is_quantised else None)


@dataclass(frozen=True, eq=False)
class Trial:
    """A model at one precision, with the points that it loses on validation data, and their margin."""

    pruned: Pruned
    drop: float
    margin: float
    bytes: int


@dataclass(frozen=True)
class Search:
    """`cut` prunes to a budget with a trainer's steps, and `judge` runs a model on validation data."""

    problem: TextProblem
    cut: Callable[[Budget, Trainer], Pruned]
    fewest_flops: int
    precisions: Sequence[NumberFormat]
    judge: Callable[[Artifact], Verdict]
    original: Verdict

    def unpruned(self) -> list[Trial]:
        """Return the whole model at each precision."""
        shapes = self.problem.shapes
        whole = Pruned(shapes.sliced(range(shapes.depth), shapes.whole()))
        return [self._tried(whole, precision) for precision in self.precisions]

    def baselines(self, given: Artifact, precisions: Sequence[NumberFormat]) -> list[Trial]:
        """Return the model as it was given, with all its tokens, at each of these precisions."""
        return [self._tried(Pruned(given), precision) for precision in precisions]

    def within(self, points: float) -> list[Trial]:
        """Return the models that were found within so many points. There may be none."""
        found = [each for each in self.unpruned() if each.drop <= points]
        low, high = SMALLEST_SHARE, 1.0
        for left in range(ROUNDS, 0, -1):
            share = 0.5 if left == ROUNDS else math.sqrt(low * high)
            pruned = self._at_share(share, 1 / left)
            # The last precision is the smallest.
            trials = (self._tried(pruned, precision) for precision in reversed(self.precisions))
            passed = next((each for each in trials if each.drop <= points), None)
            if passed:
                found, high = [*found, passed], share
            else:
                low = share
        return found

    def sweep(self, count: int) -> list[Trial]:
        """Return so many sizes, each at every precision."""
        shares = [SMALLEST_SHARE ** (number / count) for number in range(1, count + 1)] if count > 1 else [0.5]
        cuts = (self._at_share(share, 1 / (count - number)) for number, share in enumerate(shares))
        return [self._tried(pruned, precision) for pruned in cuts for precision in self.precisions]

    def _at_share(self, share: float, training: float) -> Pruned:
        shapes = self.problem.shapes
        ceiling = max(int(share * shapes.cost(shapes.sizes, shapes.depth).flops), self.fewest_flops)
        budget = replace(self.problem.budget, limits=(Limit("flops", f"flops={ceiling}", count=ceiling),))
        return self.cut(budget, self.problem.trainer.part(training))

    def _tried(self, pruned: Pruned, precision: NumberFormat) -> Trial:
        shipped = replace(pruned, artifact=at_precision(pruned.artifact, precision))

        def measured() -> tuple[float, float, int]:
            verdict = self.judge(shipped.artifact)
            return *drop_of(self.original, verdict), verdict.bytes

        trial = Trial(shipped, *self.problem.trainer.journal.once("Judging", measured))
        note(f"In {shipped.artifact.precision}, it takes {trial.bytes / 1e6:.3g} MB and loses {trial.drop:z.2f} points")
        return trial
