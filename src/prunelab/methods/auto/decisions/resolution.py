"""Shrinking the input."""

from functools import partial

import numpy as np

from prunelab.console import note
from prunelab.methods.auto.decisions.positions import FewerPositions, Variant
from prunelab.methods.auto.resizing import at_smaller_sizes, why_not_resized
from prunelab.structure.edits.resizing import Shape, resized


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
        return None if (number := self.chosen(levels)) is None else self._shapes[number]
