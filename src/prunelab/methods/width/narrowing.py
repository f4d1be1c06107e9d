"""What width methods share: the analysis, the budget, and the checked cut."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from pydantic import Field

from prunelab import distributed
from prunelab.console import note
from prunelab.errors import OutOfReachError
from prunelab.methods import Candidate, Options, Problem
from prunelab.methods.width.allocation import Allocation
from prunelab.methods.width.signal import revive_signal
from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.channels.groups import FrozenChannels
from prunelab.training.batchnorm import batch_norms, reestimate_batchnorm

APPLIES_TO = "any model that torch.export captures"
BUDGETS = ("flops", "params", "width")


class WidthOptions(Options):
    min_width: float = Field(0.1, ge=0, le=1, description="The share of its units that a group keeps at least.")


class OneShotOptions(WidthOptions):
    batchnorm_samples: int = Field(
        0, ge=0, description="Training samples for new BatchNorm statistics after the cut; 0 keeps the old."
    )


class Narrowing:
    """The cut of channels from a copy of the original. Making it checks the budget, before any work."""

    def __init__(self, problem: Problem, options: WidthOptions, thorough: bool = False) -> None:
        self.candidate = problem.given.copy()
        self._problem, self._options, self._round_to = problem, options, problem.round_to or 1
        self.engine = ChannelEngine(self.candidate.model, problem.example, problem.protect, thorough)
        self.map = self.engine.map
        self._allocation = Allocation(self.map, problem.budget, self._round_to, options.min_width, self.engine.frozen)
        self._require_reachable()

    def counts(self, scores: np.ndarray | None = None) -> np.ndarray:
        """Return the units left in each group: by `scores` across groups, or else the same share of each."""
        self._require_reachable()
        return self._allocation.solve(scores)

    def cut_lowest(self, scores: np.ndarray | None = None, across_groups: bool = False) -> Candidate:
        """Cut each group's units of the lowest scores, or without scores its last ones.

        Every group loses the same share, unless the scores are compared `across_groups`.
        """
        by_unit = np.zeros(self.map.unit_count) if scores is None else scores
        return self.cut(lambda: self.best(by_unit, self.counts(scores if across_groups else None)))

    def best(self, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return the mask that keeps so many units in each group, those of the highest scores."""
        kept = self.map.everything()
        for group, count in zip(self.map.groups, counts, strict=True):
            kept[group.units[np.argsort(-scores[group.units], kind="stable")[count:]]] = False
        return kept

    def cut(self, choose: Callable[[], np.ndarray], before: Callable[[], None] | None = None) -> Candidate:
        """Make the cut that `choose` gives, once it has passed the check. `before` may refit the weights first."""
        problem, candidate = self._problem, self.candidate
        cut, edit = self.engine.checked(lambda: distributed.from_rank_zero(choose()))
        if before:
            before()
        if edit.selections:
            candidate.apply(edit)
        candidate.details |= groups_record(self.engine, (int(cut[group.units].sum()) for group in self.map.groups))
        if unasked := [each for each in self.engine.held() if each.cause.operation != "protect"]:
            note(f"Some channels stay. {self._explain(unasked)}")
        if isinstance(self._options, OneShotOptions):
            reestimate_batchnorm(candidate.model, problem.balanced_sample(self._options.batchnorm_samples))
            # BatchNorm does the same by itself as soon as training starts.
            if problem.trainer.remaining and not batch_norms(candidate.model) and not problem.train.signature:
                inputs, _ = next(problem.balanced_sample(problem.train.inference_batch()).batches())
                candidate.details["revived"] = revive_signal(candidate.model, problem.original, edit, inputs)
        return candidate

    def _require_reachable(self) -> None:
        held = self._explain(self.engine.held())
        if len(self.engine.frozen) == len(self.map.groups):
            cause = held or "It has no layer between its inputs and its outputs."
            raise OutOfReachError(f"No channel of this model can be cut. {cause}")
        rounded = f" in multiples of {self._round_to}" if self._round_to > 1 else ""
        reason = f"each group keeps at least {self._options.min_width:.0%} of its units{rounded} (option min_width)."
        self._problem.budget.require_reachable(self.map.cost(self._allocation.smallest()), f"{reason} {held}".strip())

    def _explain(self, held: list[FrozenChannels], most: int = 2) -> str:
        sentences = [each.describe(self.map.full_cost.flops) for each in held[:most]]
        more = [f"`prunelab inspect` lists {len(held) - most} more."] if len(held) > most else []
        return " ".join(sentences + more)


def groups_record(engine: ChannelEngine, counts: Iterable[int]) -> dict[str, Any]:
    """Return a result's details for a cut that leaves so many units in each group."""
    groups = zip(engine.map.groups, counts, strict=True)
    sizes = [{"name": group.name, "units": len(group), "kept": count} for group, count in groups]
    return {"groups": sizes, "held": [each.to_dict() for each in engine.held()]}
