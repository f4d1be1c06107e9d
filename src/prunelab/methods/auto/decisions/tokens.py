"""Merging a vision transformer's tokens."""

from typing import Any

import numpy as np

from prunelab.methods.auto.decisions.positions import FewerPositions, Variant
from prunelab.structure.edits.kinds import Edit, MergeTokens
from prunelab.structure.edits.merging import can_merge
from prunelab.structure.modules.running import inside, runs

# The share of the tokens that each merge leaves.
SHARES = (0.9, 0.82, 0.74, 0.66, 0.58, 0.5)


class MergeSimilarTokens(FewerPositions):
    activity = "Trying fewer tokens"

    def variants(self) -> list[Variant]:
        analysis, problem = self.analysis, self.analysis.problem
        wanted = analysis.options.merge_tokens and not problem.budget.width
        rows = [name for module, name in analysis.names.items() if wanted and name and can_merge(module)]
        # An output for each token would lose its order.
        if len(rows) != 1 or not problem.teacher.storable:
            return []
        if any(inside(analysis.names[module], rows[0]) for module in analysis.protected):
            return []
        prefix = getattr(analysis.model.get_submodule(rows[0].rpartition(".")[0]), "num_prefix_tokens", 1)
        self._edits = [MergeTokens(blocks=rows[0], kept=share, prefix=prefix) for share in SHARES]
        found = [Variant(analysis.shaped([edit])) for edit in self._edits]
        return found if runs(found[0].model, problem.example) else []

    def edits_after_repair(self, levels: np.ndarray) -> list[Edit]:
        return [] if (number := self.chosen(levels)) is None else [self._edits[number]]

    def record(self, levels: np.ndarray) -> dict[str, Any]:
        return {} if (number := self.chosen(levels)) is None else {"tokens_kept": SHARES[number]}
