"""How many units each channel group keeps under a budget, solved on the analytic cost model."""

import math
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import numpy as np

from prunelab.methods import Budget
from prunelab.structure.channels.groups import ChannelGroup, ChannelMap

# A result this near the ceiling is not worth departing further from the method's own order for.
NEAR_ENOUGH = 0.99


@dataclass(frozen=True)
class _Step:
    """A cut of one group from `before` units to `after`. Those of lowest priority are taken first."""

    priority: float
    group: int
    before: int
    after: int


@dataclass(frozen=True)
class Allocation:
    """A search for the widths that meet a budget. Each is an array with a count of units for each group."""

    channel_map: ChannelMap
    budget: Budget
    round_to: int
    min_width: float
    frozen: Collection[ChannelGroup]

    def levels(self) -> list[list[int]]:
        """Return the counts that each group may have, from the largest."""
        found = []
        for number, group in enumerate(self.channel_map.groups):
            multiple = self.round_to // math.gcd(self.round_to, group.channels_per_unit)
            allowed = [count for count in range(len(group), 0, -1) if count % multiple == 0 or count == len(group)]
            least = math.ceil(Fraction(str(self.min_width)) * len(group))
            most = len(group)
            shares = self.budget.width
            if shares:
                exact = math.ceil(shares[0 if number == 0 else -1] * len(group))
                most = min(count for count in allowed if count >= exact)
            counts = [count for count in allowed if min(least, most) <= count <= most]
            found.append([len(group)] if group in self.frozen else counts)
        return found

    def smallest(self) -> np.ndarray:
        return np.array([counts[-1] for counts in self.levels()])

    def solve(self, scores: np.ndarray | None = None) -> np.ndarray:
        """Cut units from the lowest score until the budget is met. Without scores, all groups shrink by one share."""
        levels = self.levels()
        steps = []
        for number, (group, counts) in enumerate(zip(self.channel_map.groups, levels, strict=True)):
            evenly = 1 - (np.arange(len(group)) + 0.5) / len(group)
            ranked = evenly if scores is None else -np.sort(-scores[group.units])
            priority = -math.inf
            for before, after in pairwise(counts):
                # Rounding in the mean must not put a group's steps out of order.
                priority = max(priority, float(ranked[after:before].mean()))
                steps.append(_Step(priority, number, before, after))
        steps.sort(key=lambda step: step.priority)
        widest = np.array([counts[0] for counts in levels])
        best, taken = self._descend(widest, steps)
        # A coarse step, such as an attention head, can overshoot. Finer ones from further on may land nearer.
        while taken and self._budget_used(best) < NEAR_ENOUGH:
            steps = steps[: taken - 1] + [step for step in steps[taken:] if step.group != steps[taken - 1].group]
            counts_left, taken = self._descend(widest, steps)
            if not self._fits(counts_left):
                break
            best = max(best, counts_left, key=self._budget_used)
        return best

    def _fits(self, counts: np.ndarray) -> bool:
        return self.budget.allows(self.channel_map.cost(counts))

    def _budget_used(self, counts: np.ndarray) -> float:
        cost = self.channel_map.cost(counts)
        return float(max(getattr(cost, kind) / ceiling for kind, ceiling in self.budget.ceilings.items()))

    def _descend(self, widest: np.ndarray, steps: list[_Step]) -> tuple[np.ndarray, int]:
        """Take the fewest steps that fit, and undo those there is room for. Return the counts and the number taken."""
        groups, afters = np.array([[step.group, step.after] for step in steps], np.int64).reshape(-1, 2).T

        def after(count: int) -> np.ndarray:
            counts = widest.copy()
            np.minimum.at(counts, groups[:count], afters[:count])
            return counts

        taken = bisect_left(range(len(steps)), True, key=lambda count: self._fits(after(count)))
        counts = after(taken)
        for step in reversed(steps[:taken]):
            if counts[step.group] == step.after:
                counts[step.group] = step.before
                if not self._fits(counts):
                    counts[step.group] = step.after
        return counts, taken
