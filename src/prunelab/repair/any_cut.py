"""The closed-form repair for a model that any method has cut."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prunelab.repair.calibration import Calibration
from prunelab.repair.origins import follow, origins_in
from prunelab.repair.refitting import repair
from prunelab.repair.statistics import collect_statistics
from prunelab.structure.edits.kinds import Edit
from prunelab.structure.graph.capturing import capture
from prunelab.structure.modules.running import clone
from prunelab.tasks import Task
from prunelab.training.journal import Journal


class Repairer:
    """Refits cut versions of one original. Making it measures how much each of the original's outputs matters."""

    def __init__(self, original: nn.Module, calibration: Calibration, task: Task, journal: Journal) -> None:
        self._original, self._calibration, self._journal = original, calibration, journal
        self._graph = capture(original, next(iter(calibration)))
        names = {module: name for name, module in original.named_modules()}

        def measured() -> dict[tuple[str, str], list[Tensor]]:
            few = calibration.for_gradients()
            found = collect_statistics(self._graph, priced=(), others=(), calibration=few, task=task)
            return {(names[op.owner[0]], op.owner[1]): each for op, each in found.importance.items()}

        by_name = journal.once("Measuring sensitivity", measured, shared=True)
        self._importance = {(original.get_submodule(name), key): each for (name, key), each in by_name.items()}

    def repaired(self, model: nn.Module, edits: Sequence[Edit]) -> nn.Module:
        """A refitted copy of `model`, which the edits made from the original. It starts from the model's weights."""
        copy = clone(self._original)
        origins = dict(zip(origins_in(copy), origins_in(self._original).values(), strict=True))
        for edit in edits:
            copy = follow(edit, copy, origins)
        copy.load_state_dict(model.state_dict())
        with torch.no_grad():
            repair(copy, self._graph, origins, self._importance, self._calibration, self._journal)
        return copy
