"""A toy kind of cut: skipping a depthwise convolution that keeps its input's shape. Each is a place of one unit."""

from dataclasses import replace

import numpy as np
from torch import nn

from prunelab import Batch
from prunelab.methods.auto.curves import LossCurve
from prunelab.methods.auto.decisions.decision import Decision
from prunelab.structure.edits.kinds import ReplaceLayers
from prunelab.structure.graph.capturing import shape_of
from prunelab.structure.graph.linear_ops import find_linear_ops
from prunelab.structure.modules.running import inside, outputs_of


class SkipDepthwise(Decision):
    def __init__(self, analysis):
        super().__init__(analysis)
        # Such a layer's inputs and outputs are one channel group, so they still match after any cut of channels.
        self._names = [
            analysis.names[layer]
            for op in find_linear_ops(analysis.graph)
            if isinstance(layer := op.owner[0], nn.Conv2d) and layer not in analysis.protected
            if 1 < layer.groups == layer.in_channels and shape_of(op.source) == shape_of(op.node)
        ]
        terms = analysis.map.terms.places
        # (places, terms)
        self._terms = np.array([[inside(term, name) for term in terms] for name in self._names]).reshape(-1, len(terms))

    def layers(self):
        return [[name] for name in self._names]

    def levels(self, widths):
        return [np.array([1, 0]) for _ in self._names]

    def curves(self, evidence):
        analysis, batch = self.analysis, Batch.of(next(iter(evidence.calibration)))

        def loss(name):
            models = analysis.shaped([ReplaceLayers(layers={name: None})]), analysis.model
            return 2 * float(analysis.problem.task.divergence(*(outputs_of(each, batch) for each in models), batch))

        return [LossCurve(order=np.array([0]), losses=np.array([0, loss(name)])) for name in self._names]

    def leaves(self, remainder, levels):
        return replace(remainder, shares=remainder.shares * ((levels == 0) @ self._terms == 0))

    def edits(self, levels, curves):
        return [
            ReplaceLayers(layers={name: None}) for name, level in zip(self._names, levels, strict=True) if not level
        ]
