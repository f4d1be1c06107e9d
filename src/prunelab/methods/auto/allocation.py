"""Which cuts to make: always the one that loses least for what it saves, until the budget is met.

That walks down the solutions for a rising Lagrange multiplier, with each saving taken at the widths of the moment.
A measured cost is a staircase, so a step is priced from level to level. Coarse steps leave room or overshoot, and
exchanges of one step for another then use the room.

A place is anything that can be cut, such as a channel group or a block, and its level is the number of units that it
keeps. A plan is an array with each place's level. A place at level 0 is gone, and so are the places within it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

# From plans, of shape (..., places), to each kind of size, (...).
Sizes: TypeAlias = Callable[[np.ndarray], dict[str, np.ndarray]]

# A place with at most this many levels may move to any of them in one step.
FEW_LEVELS = 16
MOST_EXCHANGES, SHORTLIST = 300, 64


@dataclass(frozen=True)
class Choices:
    """The levels that each place may have, and what they lose and cost.

    `losses[p][n]` is the loss with n units left at place p, which may have any of `levels[p]`, largest first.
    `within[p, q]` says that place q goes with place p. Of the places in each of `limits`, so many may go.
    A `surcharge` is a further loss of whole plans. The places of each of `ties` go down their levels together.
    """

    losses: list[np.ndarray]
    levels: list[np.ndarray]
    within: np.ndarray
    limits: list[tuple[np.ndarray, int]]
    sizes: Sizes
    surcharge: Callable[[np.ndarray], np.ndarray] | None = None
    ties: Sequence[np.ndarray] = ()

    def uncut(self) -> np.ndarray:
        return np.array([levels[0] for levels in self.levels], int)

    def weighted(self, factors: np.ndarray) -> "Choices":
        """Return the choices with each place's losses multiplied by its factor."""
        return replace(self, losses=[losses * factor for losses, factor in zip(self.losses, factors, strict=True)])


class Allocator:
    def __init__(self, choices: Choices, ceilings: Mapping[str, float]) -> None:
        self._choices, self._ceilings = choices, ceilings
        # All places' losses in one array, in which place p starts at `_starts[p]`.
        self._losses = np.concatenate([np.zeros(0), *choices.losses])
        self._starts = np.cumsum([0, *map(len, choices.losses)])[:-1]
        self._containers = np.flatnonzero(choices.within.any(1))
        # The first place of a tie moves them all.
        self._ties = {int(place): tie for tie in choices.ties for place in tie}

    def smallest(self) -> np.ndarray:
        plan = np.array([levels[levels > 0][-1] for levels in self._choices.levels], int)
        # A cut can add to a size, as the split of a layer that is narrow already does.
        undone = np.vstack([plan, self._moved(plan, list(enumerate(self._choices.uncut())))])
        usage = self._usage(undone, self._ceilings).sum(-1)
        plan = np.where(usage[1:] < usage[0], self._choices.uncut(), plan)
        while True:
            removals = [(place, 0) for place in np.flatnonzero(plan).tolist() if self._choices.levels[place][-1] == 0]
            plans = self._allowed(self._moved(plan, removals))
            if not len(plans):
                return plan
            plan = plans[self._usage(plans, self._ceilings).sum(-1).argmin()]

    def solve(self) -> np.ndarray:
        """Return the plan of least loss that was found to fit, or else the smallest."""
        plan, before = self._descend(self._choices.uncut())
        plans = [plan]
        if before is not None:
            # The last step can overshoot the budget, so the walk also goes on from before it without that step.
            plans.append(self._descend(before, spared=int((plan != before).argmax()))[0])
        fitting = [self._improved(each) for each in plans if self.fits(each)]
        return min(fitting, key=lambda each: float(self.loss(each))) if fitting else self.smallest()

    def fits(self, plan: np.ndarray) -> bool:
        return not self._exceeded(plan)

    def loss(self, plans: np.ndarray) -> np.ndarray:
        surcharge = self._choices.surcharge
        total: np.ndarray = self.losses_by_place(plans).sum(-1)
        return total + surcharge(plans) if surcharge else total

    def losses_by_place(self, plans: np.ndarray) -> np.ndarray:
        within = self._choices.within[self._containers]
        gone_with_another = (plans[..., self._containers] == 0).astype(float) @ within > 0
        own = self._losses[self._starts + plans]
        # A block loses at least what the cuts within it had lost.
        inner = (own * gone_with_another) @ within.T
        own[..., self._containers] = np.maximum(own[..., self._containers], inner)
        losses: np.ndarray = own * ~gone_with_another
        return losses

    def _exceeded(self, plan: np.ndarray) -> dict[str, float]:
        sizes = self._choices.sizes(plan)
        return {kind: ceiling for kind, ceiling in self._ceilings.items() if sizes[kind] > ceiling * (1 + 1e-12)}

    def _usage(self, plans: np.ndarray, ceilings: Mapping[str, float]) -> np.ndarray:
        """Return each size as a share of its ceiling, (plans, kinds)."""
        sizes = self._choices.sizes(plans)
        shares = [np.broadcast_to(sizes[kind] / max(most, 1e-12), len(plans)) for kind, most in ceilings.items()]
        return np.array(shares).reshape(len(ceilings), len(plans)).T

    def _moved(self, plan: np.ndarray, moves: list[tuple[int, int]]) -> np.ndarray:
        """Return a copy of the plan for each (place, level), with that one change."""
        plans = np.tile(plan, (len(moves), 1))
        places, levels = np.array(moves, int).reshape(-1, 2).T
        plans[np.arange(len(moves)), places] = levels
        for moved, (place, level) in zip(plans, moves, strict=True) if self._ties else ():
            rank = int((self._choices.levels[place] > level).sum())
            for other in self._ties.get(place, ()):
                moved[other] = self._choices.levels[other][rank]
        return plans

    def _follows(self, place: int) -> bool:
        return place in self._ties and place != self._ties[place][0]

    def _allowed(self, plans: np.ndarray) -> np.ndarray:
        for places, most in self._choices.limits:
            plans = plans[(plans[:, places] == 0).sum(1) <= most]
        return plans

    def _lower_levels(self, place: int, count: int) -> list[int]:
        """Return the levels to try next: all of a few, or of many the next corner of the losses' convex hull."""
        levels, losses = self._choices.levels[place], self._choices.losses[place]
        lower = levels[levels < count]
        if self._follows(place):
            return []
        if len(levels) <= FEW_LEVELS or not len(lower):
            return list(lower)
        for other in self._ties.get(place, [place])[1:]:
            losses = losses.copy()
            losses[levels] += self._choices.losses[other][self._choices.levels[other]]
        slopes = (losses[lower] - losses[count]) / (count - lower)
        # A wide group moves by a hundredth at least, which bounds the length of the walk.
        slopes[:-1][count - lower[:-1] < len(losses) // 100] = np.inf
        return [lower[slopes.argmin()]]

    def _descend(self, plan: np.ndarray, spared: int | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        """Take the cheapest cuts until the plan fits, but none at `spared`. Return that plan and the one before."""
        ahead = [[] if place == spared else self._lower_levels(place, count) for place, count in enumerate(plan)]
        before = None
        while exceeded := self._exceeded(plan):
            moves = [(place, level) for place, levels in enumerate(ahead) for level in levels]
            plans = np.vstack([plan, self._allowed(self._moved(plan, moves))])
            usage, losses = self._usage(plans, exceeded).sum(1), self.loss(plans)
            saved = usage[0] - usage
            prices = np.where(saved > 1e-12, (losses - losses[0]).clip(min=0) / saved.clip(min=1e-12), np.inf)
            if prices.min() == np.inf:
                break
            before, plan = plan, plans[prices.argmin()]
            place = int((plan != before).argmax())
            ahead[place] = self._lower_levels(place, plan[place])
        return plan, before

    def _neighbours(self, plan: np.ndarray) -> list[tuple[int, int]]:
        moves = []
        for place, levels in enumerate(self._choices.levels):
            if self._follows(place):
                continue
            at = int((levels > plan[place]).sum())
            near = range(len(levels)) if len(levels) <= FEW_LEVELS else (at - 8, at - 1, at + 1)
            moves += [(place, int(levels[other])) for other in near if other != at and 0 <= other < len(levels)]
        return moves

    def _improved(self, plan: np.ndarray) -> np.ndarray:
        """Take steps back where there is room, or in exchange for another step, while that lowers the loss."""
        for _ in range(MOST_EXCHANGES):
            # The first is the plan itself, so that a pair with it is a single step.
            singles = np.vstack([plan, self._moved(plan, self._neighbours(plan))])
            usage, losses = self._usage(singles, self._ceilings), self.loss(singles)
            back = np.flatnonzero((singles > plan).any(1))
            # Pairs are chosen as if the two steps' effects added up, and then checked.
            gains = 2 * losses[0] - losses[back, None] - losses
            promising = (usage[back, None] + usage - usage[0] <= 1 + 1e-12).all(-1)
            promising &= ((singles[back] != plan).astype(float) @ (singles != plan).T == 0) & ~(singles > plan).any(1)
            # Room that is left is used even for no gain, so that the result lands near its budget.
            promising[:, 1:] &= gains[:, 1:] > 1e-4 * losses[0]
            first, second = (promising & (gains >= 0)).nonzero()
            best = np.argsort(-gains[first, second], kind="stable")[:SHORTLIST]
            pairs = self._allowed(singles[back[first[best]]] + singles[second[best]] - plan)
            found, is_single = self.loss(pairs), (pairs >= plan).all(1)
            better = np.where(is_single, found <= losses[0], found < losses[0])
            pairs = pairs[better & (self._usage(pairs, self._ceilings) <= 1 + 1e-12).all(1)]
            if not len(pairs):
                break
            plan = pairs[self.loss(pairs).argmin()]
        return plan
