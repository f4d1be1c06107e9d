"""Which cuts to make: always the one that loses least for what it saves, until the budget is met.

That walks down the solutions for a rising Lagrange multiplier, with each saving taken at the widths of the moment.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

# From counts of shape (..., groups) and the blocks that are gone, (..., blocks), to each kind of size, (...).
Sizes = Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]]


@dataclass(frozen=True)
class Choices:
    """`losses[g][n]` is the loss with n units left in group g, which may have any of `levels[g]`, largest first.

    `within[b, g]` says that group g goes with block b. Of the blocks in each of `stages`, so many may go.
    """

    losses: list[np.ndarray]
    levels: list[np.ndarray]
    block_losses: np.ndarray
    within: np.ndarray
    stages: list[tuple[np.ndarray, int]]
    sizes: Sizes


@dataclass(frozen=True)
class Plan:
    counts: np.ndarray
    gone: np.ndarray

    def with_count(self, group: int, count: int) -> "Plan":
        return replace(self, counts=np.where(np.arange(len(self.counts)) == group, count, self.counts))

    def without(self, block: int) -> "Plan":
        return replace(self, gone=self.gone | (np.arange(len(self.gone)) == block))


class Allocator:
    def __init__(self, choices: Choices, ceilings: Mapping[str, float]) -> None:
        self._choices, self._ceilings = choices, ceilings

    def smallest(self) -> Plan:
        plan = Plan(np.array([levels[-1] for levels in self._choices.levels], int), self._nothing())
        while len(blocks := self._removable(plan, self._nothing())):
            plan = min(
                map(plan.without, blocks),
                key=lambda each: float(self._currency(each.counts, each.gone, self._ceilings)),
            )
        return plan

    def solve(self) -> Plan:
        """A block can overshoot the budget, so the walk is also tried without the last one."""
        plan, last = self._descend(self._nothing())
        plans = [plan]
        if last is not None:
            plans.append(self._descend(np.arange(len(plan.gone)) == last)[0])
        return min((self._refilled(each) for each in plans if self.fits(each)), key=self.loss, default=self.smallest())

    def fits(self, plan: Plan) -> bool:
        return not self._exceeded(plan)

    def loss(self, plan: Plan) -> float:
        return float(self._group_losses(plan)[self._alive(plan)].sum() + self._choices.block_losses[plan.gone].sum())

    def _nothing(self) -> np.ndarray:
        return np.zeros(len(self._choices.block_losses), bool)

    def _alive(self, plan: Plan) -> np.ndarray:
        alive: np.ndarray = ~self._choices.within[plan.gone].any(0)
        return alive

    def _group_losses(self, plan: Plan) -> np.ndarray:
        return np.array([losses[count] for losses, count in zip(self._choices.losses, plan.counts, strict=True)])

    def _exceeded(self, plan: Plan) -> dict[str, float]:
        sizes = self._choices.sizes(plan.counts, plan.gone)
        return {kind: ceiling for kind, ceiling in self._ceilings.items() if sizes[kind] > ceiling + 1e-3}

    def _currency(self, counts: np.ndarray, gone: np.ndarray, ceilings: Mapping[str, float]) -> np.ndarray:
        sizes = self._choices.sizes(counts, gone)
        return np.sum([sizes[kind] / max(ceiling, 1) for kind, ceiling in ceilings.items()], axis=0)  # type: ignore[no-any-return]

    def _per_unit(self, plan: Plan, ceilings: Mapping[str, float]) -> np.ndarray:
        fewer = plan.counts - np.eye(len(plan.counts), dtype=int)
        savings: np.ndarray = self._currency(plan.counts, plan.gone, ceilings) - self._currency(
            fewer, plan.gone, ceilings
        )
        return savings

    def _removable(self, plan: Plan, spared: np.ndarray) -> list[int]:
        room = (blocks for blocks, most in self._choices.stages if plan.gone[blocks].sum() < most)
        return [block for blocks in room for block in blocks.tolist() if not plan.gone[block] and not spared[block]]

    def _next_level(self, group: int, count: int) -> tuple[float, int]:
        """The next corner of the curve's convex hull, with the loss for each unit on the way."""
        levels, losses = self._choices.levels[group], self._choices.losses[group]
        if not len(lower := levels[levels < count]):
            return np.inf, count
        slopes = (losses[lower] - losses[count]) / (count - lower)
        # A wide group moves by a hundredth at least, which bounds the length of the walk.
        slopes[:-1][count - lower[:-1] < len(losses) // 100] = np.inf
        return float(slopes.min()), int(lower[slopes.argmin()])

    def _descend(self, spared: np.ndarray) -> tuple[Plan, int | None]:
        """Also gives the block that was the last step, if one was."""
        choices, last = self._choices, None
        plan = Plan(np.array([levels[0] for levels in choices.levels], int), self._nothing())
        ahead = [self._next_level(group, count) for group, count in enumerate(plan.counts)]
        while exceeded := self._exceeded(plan):
            savings = self._per_unit(plan, exceeded)
            prices = np.where(savings > 0, np.array([slope for slope, _ in ahead]) / savings.clip(min=1e-300), np.inf)
            block_prices = np.full(len(plan.gone), np.inf)
            if blocks := self._removable(plan, spared):
                without = plan.gone | np.eye(len(plan.gone), dtype=bool)[blocks]
                saved = self._currency(plan.counts, plan.gone, exceeded) - self._currency(
                    plan.counts, without, exceeded
                )
                further = choices.block_losses[blocks] - choices.within[blocks] @ self._group_losses(plan)
                block_prices[blocks] = np.where(saved > 0, further.clip(min=0) / saved.clip(min=1e-300), np.inf)
            if min(prices.min(initial=np.inf), block_prices.min(initial=np.inf)) == np.inf:
                break
            if block_prices.min(initial=np.inf) < prices.min(initial=np.inf):
                plan = plan.without(last := int(block_prices.argmin()))
            else:
                group, last = int(prices.argmin()), None
                plan = plan.with_count(group, ahead[group][1])
                ahead[group] = self._next_level(group, ahead[group][1])
        return plan, last

    def _refilled(self, plan: Plan) -> Plan:
        """Give back the units that there is room for, the most valuable first."""
        choices, full = self._choices, ~self._alive(plan)
        while not full.all():
            costs, offers = self._per_unit(plan, self._ceilings), []
            for group in (~full).nonzero()[0].tolist():
                levels, losses, count = choices.levels[group], choices.losses[group], plan.counts[group]
                if len(higher := levels[levels > count]):
                    gain = (losses[count] - losses[higher[-1]]) / (higher[-1] - count)
                    offers.append((gain / max(costs[group], 1e-300), int(group), int(higher[-1])))
            if not offers:
                break
            _, group, count = max(offers)
            if self.fits(wider := plan.with_count(group, count)):
                plan = wider
            else:
                full[group] = True
        return plan
