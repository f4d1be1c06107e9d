"""Shrinking the input. The one place is the image, and its levels number its sizes, from the smallest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from prunelab.console import note, progress
from prunelab.data.batch import Batch, Inputs
from prunelab.methods.auto.analysis import Analysis
from prunelab.methods.auto.curves import Curve
from prunelab.methods.auto.decisions.decision import Decision, Evidence
from prunelab.methods.auto.resizing import sizes_of, why_not_resized
from prunelab.methods.auto.widths import Widths
from prunelab.repair.statistics import TEMPERATURE
from prunelab.structure.cost import flops_by_module
from prunelab.structure.cost_model import Remainder
from prunelab.structure.outputs import Outputs
from prunelab.structure.resizing import Shape, resized
from prunelab.structure.running import channels_last, outputs_of
from prunelab.tasks import Task

SAMPLES = 96
# A size's loss is measured before any repair, and a cut's is estimated for after it. This is the share that is left.
LOSS_LEFT = 0.25


class ShrinkInput(Decision):
    def __init__(self, analysis: Analysis) -> None:
        super().__init__(analysis)
        job, wanted = analysis.job, analysis.options.resize and not analysis.job.budget.width
        self._models = sizes_of(job, analysis.model) if wanted else {}
        if wanted and not self._models and analysis.model is job.original and not job.teacher:
            note(why_not_resized(job))
        terms, flops = analysis.map.terms, _own_flops(analysis.model, job.example) if self._models else {}
        # (levels, terms). No plan has level 0.
        self._positions = np.ones((len(self._models) + 2, len(terms.places)))
        for row, (shape, model) in zip(self._positions[1:], reversed(self._models.items()), strict=False):
            left = _own_flops(model, resized(job.example, shape))
            shares = [left[name] / flops[name] if flops[name] else 1.0 for name in terms.places]
            row[terms.is_flops] = np.array(shares)[terms.is_flops]

    def layers(self) -> list[Sequence[str]]:
        return [()] if self._models else []

    def levels(self, widths: Widths) -> list[np.ndarray]:
        return [np.arange(len(self._models) + 1, 0, -1)] if self._models else []

    def curves(self, evidence: Evidence) -> list[Curve]:
        if not self._models:
            return []
        batches, task = list(evidence.calibration.first(SAMPLES)), self.analysis.job.task.softened(TEMPERATURE)
        aims, losses = _outputs(self.analysis.model, batches, task), [0.0]
        for shape, model in progress(self._models.items(), "Trying smaller inputs", len(self._models)):
            found = _outputs(model, [resized(batch, shape) for batch in batches], task)
            # What is the same for every input, a bias mends.
            found = {name: each - (each - aims[name]).mean(0) for name, each in found.items()}
            # The other losses are quadratic forms of the Hessian, which are twice the divergence.
            losses.append(2 * LOSS_LEFT * float(task.divergence(found, aims, Batch.of(batches[0])).nan_to_num(1e30)))
        return [Curve(np.arange(len(losses)), np.maximum.accumulate([*losses, losses[-1]]))]

    def leaves(self, remainder: Remainder, levels: np.ndarray) -> Remainder:
        return replace(remainder, positions=self._positions[levels[..., 0]]) if self._models else remainder

    def input_shape(self, levels: np.ndarray) -> Shape | None:
        return [*reversed(self._models), None][levels[0] - 1] if self._models else None


def _own_flops(model: nn.Module, example: Inputs) -> Counter[str]:
    """Each module's FLOPs without those of the modules within it."""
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
