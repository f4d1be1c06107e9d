"""Iterative Theseus (Broggi et al. 2025).

Sweep from input to output, each time making one layer narrower by a step, with the whole network training in
between. The paper trains for 50 epochs after each replacement. Here the replacements share the first part of
one schedule, and units are masked as they go and cut together at its end.
"""

import math
from typing import Literal

from pydantic import Field

from prunelab.methods import Candidate, Problem, fine_tune, register
from prunelab.methods.width.gates import Gates
from prunelab.methods.width.narrowing import APPLIES_TO, BUDGETS, Narrowing, WidthOptions
from prunelab.structure.channels.absorbing import absorb_units
from prunelab.structure.modules.building import reinitialise
from prunelab.training import Hook


class IterativeTheseusOptions(WidthOptions):
    step: int = Field(30, ge=1, description="Units that a replacement takes from a layer.")
    first_step: int = Field(10, ge=1, description="The same, for the first layer.")
    init: Literal["fit", "fresh"] = Field(
        "fit", description="fit: least squares to the layer replaced. fresh: new random weights, as published."
    )
    sweep: float = Field(0.5, gt=0, le=1, description="The share of the steps over which the replacements are spread.")
    samples: int = Field(512, ge=2, description="Training samples for each fit.")


@register("iterative-theseus", applies_to=APPLIES_TO, budgets=BUDGETS, options=IterativeTheseusOptions, must_train=True)
def iterative_theseus(problem: Problem, options: IterativeTheseusOptions) -> Candidate:
    """Replace one layer at a time by a slightly narrower one, training the whole network in between."""
    narrowing = Narrowing(problem, options, thorough=True)
    hook = Replacements(problem, narrowing, options)
    fine_tune(problem, narrowing.candidate, hooks=[hook])
    hook.replace_up_to()
    narrowing.candidate.details["replacements"] = hook.done
    return narrowing.cut_lowest()


def replacements(sizes: list[int], targets: list[int], options: IterativeTheseusOptions) -> list[tuple[int, int]]:
    """List each replacement as (group, its new width), in order."""
    widths, order = list(sizes), []
    while widths != targets:
        for group, target in enumerate(targets):
            if widths[group] > target:
                widths[group] = max(target, widths[group] - (options.step if group else options.first_step))
                order.append((group, widths[group]))
    return order


class Replacements(Hook):
    """A hook that makes each replacement when it is due, and keeps the units that went masked."""

    remembered = ("_open", "done")

    def __init__(self, problem: Problem, narrowing: Narrowing, options: IterativeTheseusOptions) -> None:
        self._model, self._map, self._options = narrowing.candidate.model, narrowing.map, options
        self._gates = Gates(narrowing.map)
        self._open = self._gates.filled(1.0)
        self._order = replacements(self._gates.sizes, narrowing.counts().tolist(), options)
        self._steps = max(1, problem.trainer.before_last_phase(options.sweep, phases=len(self._order)))
        self._batches = [inputs for inputs, _ in problem.balanced_sample(options.samples).batches()]
        self.done = 0

    def before_step(self, step: int) -> None:
        self.replace_up_to(math.ceil(len(self._order) * (step + 1) / self._steps))

    def after_step(self, step: int) -> None:
        self._gates.fold(self._open)

    def replace_up_to(self, count: int | None = None) -> None:
        for number, width in self._order[self.done : count]:
            group, mask = self._map.groups[number], self._open.split(self._gates.sizes)[number]
            if self._options.init == "fit":
                absorb_units(self._map, group.units[width : int(mask.sum())], group.units[:width], self._batches)
            else:
                for name in group.layers:
                    reinitialise(self._model.get_submodule(name))
            mask[width:] = 0
            self._gates.fold(self._open)
            self.done += 1
