"""`auto` for a decoder: a few plans are tried on validation texts, and the best is refitted and distilled."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import torch

from prunelab.artifact import Artifact
from prunelab.language.distilling import Training
from prunelab.language.planning import Planner
from prunelab.language.problem import Pruned, TextProblem
from prunelab.language.refitting import Plan, refitted
from prunelab.language.shapes import Kept
from prunelab.language.vocabulary import with_only
from prunelab.methods import Budget, Limit
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.structure.cost import count_params
from prunelab.structure.decoder import Decoder
from prunelab.support.console import note
from prunelab.support.errors import OutOfReachError
from prunelab.training import Trainer
from prunelab.training.allowance import Clock

# The repair wins back much of what skipping a layer loses, so that counts about this share. Other plans are tried at
# so many times less and more.
DISCOUNT, DISCOUNT_STEP = 0.5, 3.0
TRIAL_TOKENS = 4096
# By default so many plans are tried, or fewer if they would come to more parameters than this in all.
MOST_PLANS, TRIED_PARAMS = 4, 6e8
# Under `--time`, no further plan is tried once less than this share of it is left.
SHARE_FOR_THE_REST = 0.75
# A plan with a narrower stream is tried only if its estimate is within this of the best.
WORTH_TRYING = 1.5
# A latency budget is aimed at from this far below, in at most so many timings.
LATENCY_MARGIN, MOST_TIMINGS = 0.95, 4

# From a model to its time, as a share of what the budget allows.
Clocking = Callable[[Artifact], float]


class Auto:
    """Cuts of one problem's model to any number of budgets, which share their prices."""

    def __init__(self, problem: TextProblem, options: AutoOptions) -> None:
        self._problem, self.options, self._shapes = problem, options, problem.shapes
        self.planner = Planner(problem, options)

    def run(
        self, budget: Budget, trainer: Trainer, clocking: Clocking | None = None, plans: int | None = None
    ) -> Pruned:
        """Cut to a budget, and spend the trainer's steps. `clocking` is for its limits of latency."""
        problem, shapes = self._problem, self._shapes
        self.planner.require_reachable(budget)
        if clocking:
            budget = self._for_time(budget, clocking)
        if budget.allows(shapes.cost(shapes.sizes, shapes.depth)):
            if budget.limits:
                note("The model already meets the budget, so no layer is cut.")
            return Pruned(shapes.sliced(range(shapes.depth), shapes.whole()))
        usual = min(max(int(TRIED_PARAMS / count_params(shapes.decoder.model)), 1), MOST_PLANS)
        tried = self._tried(budget, self.options.plans or plans or usual, trainer, clocking)
        plan = min(tried, key=lambda each: tried[each] or 0.0)
        note(f"Keeping {described(plan)}")
        with problem.inference():
            cut = refitted(shapes, plan, problem.calibration(self.options.samples), problem.sensitivities)
        training = Training(cut.model, problem.teacher, trainer, problem.recovery == "labels").finish()
        record = [
            {"layers": len(each.layers), **asdict(each.sizes), "vocabulary": each.vocabulary, "divergence": loss}
            for each, loss in tried.items()
        ]
        removed = [f"{shapes.decoder.path}.{number}" for number in range(shapes.depth) if number not in plan.layers]
        details: dict[str, Any] = {"plans": record, "removed_layers": removed}
        return Pruned(self._with_tokens(cut, plan), details, trainer.spent, training)

    def _with_tokens(self, cut: Artifact, plan: Plan) -> Artifact:
        if plan.vocabulary == self._shapes.vocabulary:
            return cut
        return with_only(cut, next(each for each in self._problem.vocabularies if len(each) == plan.vocabulary))

    def _tried(
        self, budget: Budget, count: int, trainer: Trainer, clocking: Clocking | None
    ) -> dict[Plan, float | None]:
        """Return so many plans, each with its divergence after a rough repair. A single one is not measured."""
        tried: dict[Plan, float | None] = {}
        is_timed = isinstance(trainer.allowance, Clock) and not self.options.plans
        for plan in self._proposals(budget, tried):
            is_late = bool(tried and clocking) and self._time_of(plan, clocking) > LATENCY_MARGIN
            if plan not in tried and not is_late:
                tried[plan] = None if count == 1 else self._divergence(plan)
            if len(tried) == count or (is_timed and trainer.share_left < SHARE_FOR_THE_REST):
                break
        return tried

    def _proposals(self, budget: Budget, tried: dict[Plan, float | None]) -> Iterator[Plan]:
        """Yield plans, from the likeliest. They go on towards fewer layers, or more, while that measures better."""
        best = self.planner.best(budget, DISCOUNT)
        assert best
        yield best[0]
        narrows = best[0].sizes.hidden < self._shapes.sizes.hidden
        other = self.planner.best(budget, DISCOUNT, not narrows)
        if other and (narrows or other[1] <= WORTH_TRYING * best[1]):
            yield other[0]

        def leader() -> Plan:
            return min(tried, key=lambda each: tried[each] or 0.0)

        narrows = leader().sizes.hidden < self._shapes.sizes.hidden
        for factor in (1 / DISCOUNT_STEP, DISCOUNT_STEP):
            start = leader()
            for steps in range(1, 4):
                found = self.planner.best(budget, DISCOUNT * factor**steps, narrows)
                if found and found[0] != leader():
                    yield found[0]
                    if leader() != found[0]:
                        break
            if leader() != start:
                return

    def _divergence(self, plan: Plan) -> float:
        problem = self._problem

        def measured() -> float:
            samples = self.options.samples
            batches = min(problem.batches(TRIAL_TOKENS), problem.calibration(samples), key=len)
            with problem.inference():
                rough = refitted(self._shapes, plan, batches, problem.sensitivities)
            return min(problem.teacher.loss_on_validation(Decoder(rough.model)), 1e9)

        divergence = problem.trainer.journal.once("Trying a plan", measured)
        divergence += self.planner.loss_of_tokens(plan.vocabulary)
        note(f"With {described(plan)}, the divergence is {divergence:.3g}")
        return divergence

    def _for_time(self, budget: Budget, clocking: Clocking) -> Budget:
        """Return the budget with a limit on FLOPs at which the likeliest plan is fast enough."""
        shapes = self._shapes
        plan = Plan.whole(shapes)
        fast: Budget | None = None
        limited = budget
        for _ in range(1 + MOST_TIMINGS):
            flops = shapes.cost(plan.sizes, len(plan.layers), plan.vocabulary).flops
            share = self._time_of(plan, clocking)
            if share <= LATENCY_MARGIN:
                fast = limited
                if limited is budget or share > LATENCY_MARGIN**3:
                    break
            ceiling = max(math.floor(flops * LATENCY_MARGIN**2 / share), self.planner.smallest.flops)
            if ceiling == self.planner.smallest.flops == flops:
                break
            limited = replace(budget, limits=(*budget.limits, Limit("flops", f"flops={ceiling}", count=ceiling)))
            found = self.planner.best(limited, DISCOUNT)
            assert found
            plan = found[0]
        if fast is None and flops == self.planner.smallest.flops:
            asked = " ".join(limit.text for limit in budget.of_kind("latency"))
            raise OutOfReachError(
                f"The budget {asked} is out of reach. The smallest model needs {share / LATENCY_MARGIN:.3g}x that time."
            )
        return fast or limited

    def _time_of(self, plan: Plan, clocking: Clocking | None) -> float:
        """Time a model of the plan's shape. Its weights do not matter."""
        assert clocking
        own, sizes = self._shapes.sizes, plan.sizes
        heads = torch.arange(own.heads).view(own.groups, own.queries)[: sizes.groups, : sizes.queries].ravel()
        kept = Kept(torch.arange(sizes.mlp), heads, torch.tensor(plan.channels))

        def timed() -> float:
            return clocking(self._with_tokens(self._shapes.sliced(plan.layers, kept), plan))

        return self._problem.trainer.journal.once("Timing", timed)


def described(plan: Plan) -> str:
    sizes = plan.sizes
    return (
        f"{len(plan.layers)} layers, {sizes.mlp:,} MLP units, {sizes.heads} heads, a hidden size of {sizes.hidden:,} "
        f"and {plan.vocabulary:,} tokens"
    )
