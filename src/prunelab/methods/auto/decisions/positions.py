"""Leaving a model fewer positions to compute, by a smaller input or by merged tokens.

The losses of these cuts are measured, not estimated.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from prunelab.data.batch import Batch, Inputs, first_tensor
from prunelab.methods.auto.analysis import Analysis, Widths
from prunelab.methods.auto.curves import LossCurve
from prunelab.methods.auto.decisions.decision import Decision, Evidence
from prunelab.methods.auto.resizing import at_smaller_sizes, why_not_resized
from prunelab.repair.statistics import TEMPERATURE
from prunelab.structure.channels.cost_model import Remainder
from prunelab.structure.cost import flops_by_module
from prunelab.structure.edits.kinds import Edit, MergeTokens
from prunelab.structure.edits.layers import can_merge
from prunelab.structure.edits.resizing import Shape, output_shapes, resized
from prunelab.structure.modules.outputs import Outputs
from prunelab.structure.modules.running import channels_last, inside, outputs_of, runs
from prunelab.support.console import note, progress
from prunelab.tasks import Task

SAMPLES = 96
# A level's loss is measured before any repair, and a cut's is estimated for after it. This is the share that is left.
LOSS_LEFT = 0.25

# The share of the tokens that each merge leaves.
TOKEN_SHARES = (0.9, 0.82, 0.74, 0.66, 0.58, 0.5)


@dataclass(frozen=True)
class Variant:
    """The model at one level, and what turns the original's inputs into its own."""

    model: nn.Module
    inputs: Callable[[Inputs], Inputs] = lambda inputs: inputs


class FewerPositions(Decision):
    """A cut of the whole model at once. Its levels number the `variants` from the smallest, and then the model."""

    activity: ClassVar[str]

    def __init__(self, analysis: Analysis) -> None:
        super().__init__(analysis)
        self._variants = self.variants()
        terms, example = analysis.map.terms, analysis.problem.example
        flops = _own_flops(analysis.model, example) if self._variants else {}
        # (levels, terms). No plan has level 0.
        self._positions = np.ones((len(self._variants) + 2, len(terms.places)))
        for row, variant in zip(self._positions[1:], reversed(self._variants), strict=False):
            left = _own_flops(variant.model, variant.inputs(example))
            shares = [left[name] / flops[name] if flops[name] else 1.0 for name in terms.places]
            row[terms.is_flops] = np.array(shares)[terms.is_flops]

    @abstractmethod
    def variants(self) -> list[Variant]:
        """List the model at each level, from the largest. The list is empty if the cut is not wanted or possible."""

    def chosen(self, levels: np.ndarray) -> int | None:
        """Return the number of the variant at these levels, or None for the model itself."""
        return len(self._variants) - int(levels[0]) if self._variants and levels[0] <= len(self._variants) else None

    def layers(self) -> list[Sequence[str]]:
        return [()] if self._variants else []

    def levels(self, widths: Widths) -> list[np.ndarray]:
        return [np.arange(len(self._variants) + 1, 0, -1)] if self._variants else []

    def curves(self, evidence: Evidence) -> list[LossCurve]:
        if not self._variants:
            return []
        batches = list(evidence.calibration.first(SAMPLES))
        task = self.analysis.problem.task.softened(TEMPERATURE)
        aims = _outputs(self.analysis.model, batches, task)
        losses = [0.0]
        for variant in progress(self._variants, self.activity, len(self._variants)):
            inputs = list(map(variant.inputs, batches))
            found, left = _outputs(variant.model, inputs, task), LOSS_LEFT
            if self.analysis.problem.teacher.storable:
                # What is the same for every input, a bias mends.
                found = {name: each - (each - aims[name]).mean(0) for name, each in found.items()}
            else:
                # No head is refitted, so all of the loss is left.
                found, left = task.rescaled(found, *(first_tensor(each[0]).shape for each in (inputs, batches))), 1.0
            # The other losses are quadratic forms of the Hessian, which are twice the divergence.
            losses.append(2 * left * float(task.divergence(found, aims, Batch.of(batches[0])).nan_to_num(1e30)))
        return [LossCurve(np.arange(len(losses)), np.maximum.accumulate([*losses, losses[-1]]))]

    def leaves(self, remainder: Remainder, levels: np.ndarray) -> Remainder:
        if not self._variants:
            return remainder
        return replace(remainder, positions=remainder.positions * self._positions[levels[..., 0]])


def _own_flops(model: nn.Module, example: Inputs) -> Counter[str]:
    """Count each module's FLOPs without those of the modules within it."""
    total = flops_by_module(model, example)
    own = total.copy()
    for name, flops in total.items():
        holders = (".".join(name.split(".")[:depth]) for depth in reversed(range(name.count(".") + 1)))
        if name:
            # A list of modules is never called itself.
            own[next(holder for holder in holders if holder in total)] -= flops
    return own


def _outputs(model: nn.Module, batches: Sequence[Inputs], task: Task) -> Outputs:
    with channels_last(model, batches[0]):
        found = [outputs_of(model, batch) for batch in batches]
    return {name: torch.cat([each[name] for each in found]) for name in task.counted(found[0])}


class ShrinkInput(FewerPositions):
    activity = "Trying smaller inputs"

    def variants(self) -> list[Variant]:
        analysis, problem = self.analysis, self.analysis.problem
        wanted = analysis.options.resize and not problem.budget.width
        models = at_smaller_sizes(problem, analysis.model) if wanted else {}
        if wanted and not models and analysis.model is problem.original and not problem.uses_teacher:
            note(why_not_resized(problem))
        self._shapes = list(models)
        return [Variant(model, partial(resized, shape=shape)) for shape, model in models.items()]

    def input_shape(self, levels: np.ndarray) -> Shape | None:
        number = self.chosen(levels)
        return None if number is None else self._shapes[number]


class MergeSimilarTokens(FewerPositions):
    activity = "Trying fewer tokens"

    def variants(self) -> list[Variant]:
        analysis, problem = self.analysis, self.analysis.problem
        wanted = analysis.options.merge_tokens is not False and not problem.budget.width
        rows = [name for module, name in analysis.names.items() if wanted and name and can_merge(module)]
        if len(rows) != 1 or not problem.teacher.storable:
            return []
        if any(inside(analysis.names[module], rows[0]) for module in analysis.protected):
            return []
        prefix = getattr(analysis.model.get_submodule(rows[0].rpartition(".")[0]), "num_prefix_tokens", 1)
        self._edits = [MergeTokens(blocks=rows[0], kept=share, prefix=prefix) for share in TOKEN_SHARES]
        found = [Variant(analysis.shaped([edit])) for edit in self._edits]
        if not runs(found[0].model, problem.example):
            return []
        # An output for each token would lose some of them, and the order of the rest, even if no task counts it.
        expected = output_shapes(analysis.model, problem.example)
        return found if output_shapes(found[0].model, problem.example) == expected else []

    def edits_after_repair(self, levels: np.ndarray) -> list[Edit]:
        number = self.chosen(levels)
        return [] if number is None else [self._edits[number]]

    def record(self, levels: np.ndarray) -> dict[str, Any]:
        number = self.chosen(levels)
        return {} if number is None else {"tokens_kept": TOKEN_SHARES[number]}
