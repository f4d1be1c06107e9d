"""The closed-form repair for a model that any method has cut."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunelab.data import Feed
from prunelab.repair.calibration import Calibration
from prunelab.repair.origins import Origin
from prunelab.repair.refitting import repair
from prunelab.repair.statistics import collect_statistics
from prunelab.structure.graph.capturing import Graph, capture
from prunelab.structure.graph.linear_ops import Owner
from prunelab.tasks import Task
from prunelab.training.journal import Journal


@dataclass
class Repairer:
    """Refits cut versions of one original. The first refit measures how much each of its outputs matters."""

    original: nn.Module
    train: Feed
    flops: int
    task: Task
    seed: int
    _measured: tuple[Calibration, Graph, dict[Owner, list[Tensor]]] | None = None

    def refit(self, model: nn.Module, origins: dict[Owner, Origin], journal: Journal) -> None:
        """Refit a cut model in place, starting from its own weights."""
        calibration, graph, importance = self._measured = self._measured or self._measure(journal)
        with torch.no_grad():
            repair(model, graph, origins, importance, calibration, journal)

    def _measure(self, journal: Journal) -> tuple[Calibration, Graph, dict[Owner, list[Tensor]]]:
        calibration = Calibration.of(self.original, self.train, self.flops, self.seed, None)
        graph = capture(self.original, next(iter(calibration)))
        names = {module: name for name, module in self.original.named_modules()}

        def by_name() -> dict[tuple[str, str], list[Tensor]]:
            found = collect_statistics(graph, (), (), calibration.for_gradients(), self.task)
            return {(names[op.owner[0]], op.owner[1]): each for op, each in found.importance.items()}

        found = journal.once("Measuring sensitivity", by_name, shared=True)
        return calibration, graph, {(self.original.get_submodule(name), key): x for (name, key), x in found.items()}
