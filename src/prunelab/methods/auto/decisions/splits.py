"""Splitting layers into two of low rank. A place is a Linear layer or convolution, and its units are its ranks."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from prunelab.methods.auto.analysis import Analysis, Widths
from prunelab.methods.auto.curves import LossCurve
from prunelab.methods.auto.decisions.decision import Decision, Evidence
from prunelab.structure.channels.cost_model import Remainder
from prunelab.structure.edits.layers import can_split
from prunelab.structure.graph.capturing import module_of
from prunelab.structure.graph.linear_ops import LinearOp
from prunelab.structure.modules.running import runs
from prunelab.structure.modules.tensors import sharing_copy

# The ranks that are offered, as shares of the one at which the two factors cost as much as the layer.
SHARES = np.array([0.85, 0.75, 0.65, 0.55, 0.45, 0.36, 0.28, 0.21, 0.15, 0.1])
# A layer with less than this share of the FLOPs, and of the parameters, is not worth a second one.
LEAST_SHARE = 0.002
# No cut leaves a layer with a single channel.
LEAST_RANK = 2


class SplitLayers(Decision):
    def __init__(self, analysis: Analysis) -> None:
        super().__init__(analysis)
        wanted = analysis.options.low_rank is not False and not analysis.problem.budget.width
        # Under a second name, the whole weight would stay beside its factors.
        uses = Counter(id(weight) for _, weight in analysis.model.named_parameters(remove_duplicate=False))
        single = [op for op in analysis.ops.values() if wanted and uses[id(getattr(*op.owner))] == 1]
        self._ops = self._that_run([op for op in single if self._is_offered(op)])
        self._names = [analysis.names[op.owner[0]] for op in self._ops]
        self._full = np.array([min(op.width, op.columns) for op in self._ops], int)
        self._taps = np.array([math.prod(op.weight.shape[2:]) for op in self._ops], int)
        self._widths = analysis.costs.widths_of(self._ops) if self._ops else None
        weights = [analysis.map.terms.places.index(op.name) for op in self._ops]
        self._terms = analysis.costs.terms_of(self._ops), weights

    def layers(self) -> list[Sequence[str]]:
        return [[name] for name in self._names]

    def levels(self, widths: Widths) -> list[np.ndarray]:
        found, step = [], math.lcm(widths.exact, widths.fast)
        for op, full in zip(self._ops, self._full, strict=True):
            even = op.width * op.columns / (op.width + op.columns)
            ranks = np.unique((SHARES * even / step).round().astype(int) * step)[::-1]
            found.append(np.array([full, *ranks[(ranks >= LEAST_RANK) & (ranks < even)]]))
        return found

    def curves(self, evidence: Evidence) -> list[LossCurve]:
        found = []
        for op, full in zip(self._ops, self._full, strict=True):
            reader = evidence.reader(op.node)
            losses = reader.spectrum()[-full:].cumsum() if reader else np.full(full, 1e30)
            found.append(LossCurve(np.arange(full), np.concatenate([[0.0], losses])))
        return found

    def leaves(self, remainder: Remainder, levels: np.ndarray) -> Remainder:
        if self._widths is None:
            return remainder
        inputs, outputs = self._widths(remainder)
        # Where cut channels leave a split nothing to save, the layer stays whole.
        shares = levels * (1 / outputs.clip(min=1) + 1 / (self._taps * inputs).clip(min=1))
        factored = np.ones((*shares.shape[:-1], len(self.analysis.map.terms.places)))
        for terms in self._terms:
            factored[..., terms] = shares.clip(max=1)
        return replace(remainder, factored=factored)

    def ranks(self, levels: np.ndarray, remainder: Remainder) -> dict[str, int]:
        places = zip(self._names, levels, remainder.factored[self._terms[0]], strict=True)
        return {name: int(rank) for name, rank, share in places if rank > 0 and share < 1}

    def _is_offered(self, op: LinearOp) -> bool:
        analysis, (layer, key) = self.analysis, op.owner
        is_called = key == "weight" and module_of(op.node) == analysis.names[layer] != ""
        cost = analysis.map.full_cost
        flops = op.positions * op.weight.numel() / len(analysis.problem.example)
        matters = max(flops / cost.flops, op.weight.numel() / cost.params) >= LEAST_SHARE
        return is_called and matters and can_split(layer) and layer not in analysis.protected

    def _that_run(self, ops: list[LinearOp]) -> list[LinearOp]:
        """Keep the layers that can be wrapped. A model's code may read one's attributes, as in `self.fc.weight`."""
        if not ops:
            return []
        model = sharing_copy(self.analysis.model)
        for name in (self.analysis.names[op.owner[0]] for op in ops):
            model.set_submodule(name, nn.Sequential(model.get_submodule(name)))
        if runs(model, self.analysis.problem.example):
            return ops
        middle = len(ops) // 2
        return self._that_run(ops[:middle]) + self._that_run(ops[middle:]) if middle else []
