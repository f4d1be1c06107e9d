"""Cutting inputs. The one place is a Linear layer that alone reads the flattened input."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from prunelab.methods.auto.analysis import Analysis, Widths
from prunelab.methods.auto.curves import LossCurve, curve_of
from prunelab.methods.auto.decisions.decision import Decision, Evidence
from prunelab.structure.channels.cost_model import Remainder
from prunelab.structure.edits.kinds import Edit, KeepInputs, Selection
from prunelab.structure.graph.capturing import operation, shape_of
from prunelab.structure.graph.linear_ops import LinearOp
from prunelab.structure.graph.plain_chain import NO_EFFECT, RESHAPES
from prunelab.structure.modules.running import runs

BEFORE_THE_FIRST_LAYER = {*NO_EFFECT, *RESHAPES, "dropout", "index_select", "batch_norm"}


class CutInputs(Decision):
    def __init__(self, analysis: Analysis) -> None:
        super().__init__(analysis)
        first = self._first_layer() if analysis.options.inputs else None
        self._op = first if first and first.owner[0] not in analysis.protected and self._can_select(first) else None
        self._name = analysis.names[self._op.owner[0]] if self._op else ""
        self._count = self._op.weight.shape[1] if self._op else 0
        self._terms = np.isin(analysis.map.terms.places, [self._name, f"{self._name}.weight"])

    def layers(self) -> list[Sequence[str]]:
        return [()] if self._op else []

    def levels(self, widths: Widths) -> list[np.ndarray]:
        return [replace(widths, fast=1).among(np.arange(self._count, 0, -1))] if self._op else []

    def curves(self, evidence: Evidence) -> list[LossCurve]:
        if self._op is None:
            return []
        reader = evidence.reader(self._op.node)
        readers = [(reader, torch.arange(self._count)[:, None])] if reader else []
        return [curve_of(readers, torch.zeros(self._count).double())]

    def leaves(self, remainder: Remainder, levels: np.ndarray) -> Remainder:
        if self._op is None:
            return remainder
        return replace(remainder, shares=remainder.shares * np.where(self._terms, levels / self._count, 1))

    def edits(self, levels: np.ndarray, curves: Sequence[LossCurve]) -> list[Edit] | None:
        if self._op is None or levels[0] == self._count:
            return []
        kept = np.isin(np.arange(self._count), curves[0].order[-levels[0] :])
        return [KeepInputs(layer=self._name, inputs=Selection.of(kept, []))]

    def _first_layer(self) -> LinearOp | None:
        node = self.analysis.graph.input
        while len(node.users) == 1 == len(self.analysis.graph.inputs):
            node = next(iter(node.users))
            if operation(node) not in BEFORE_THE_FIRST_LAYER:
                op = self.analysis.ops.get(node)
                plain = op and len(shape_of(node)) == 2 and type(op.owner[0]) is nn.Linear
                return op if plain and op and op.owner[0] is not self.analysis.model else None
        return None

    def _can_select(self, first: LinearOp) -> bool:
        """Say whether the model runs with a selection before the layer. Its code may read `self.fc.in_features`."""
        everything = Selection.of(np.ones(first.weight.shape[1], bool), [])
        edit = KeepInputs(layer=self.analysis.names[first.owner[0]], inputs=everything)
        return runs(self.analysis.shaped([edit]), self.analysis.problem.example)
