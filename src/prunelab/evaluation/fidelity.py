"""How near a model's outputs are to the original's, on the same inputs."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunelab.console import progress
from prunelab.data import Batch, Feed
from prunelab.errors import PrunelabError
from prunelab.structure.modules.running import outputs_of
from prunelab.tasks.task import Task, real_entries


@dataclass(frozen=True)
class Fidelity:
    """Each output's relative error, as `fidelity`, and the task's own figures, as `likeness`. NaN is given as None."""

    fidelity: dict[str, float | None]
    likeness: dict[str, float | None]

    @property
    def share_kept(self) -> float:
        """One figure that is 1 for equal outputs: the task's first, or else 1 less the largest error."""
        if (first := next(iter(self.likeness.values()), None)) is not None:
            return first
        return 1 - max(math.inf if each is None else each for each in self.fidelity.values())


def nearness(model: nn.Module, original: nn.Module, feed: Feed, task: Task) -> Fidelity:
    """Compare two models by ‖new − old‖ / ‖old‖ without padding, or for whole numbers by the share that differ."""
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    items: dict[str, list[Tensor]] = defaultdict(list)
    for inputs, _ in progress(feed.batches(), "Comparing", len(feed.parts())):
        after, before, batch = outputs_of(model, inputs), outputs_of(original, inputs), Batch.of(inputs)
        if before.keys() - after.keys() and len(task.counted(after)) == len(task.counted(before)) == 1:
            # Two models may give the same output under different names.
            new_name, old_name = task.counted(after)[0], task.counted(before)[0]
            after, before = {old_name: after[new_name]}, {old_name: before[old_name]}
        for name, old in before.items():
            if name not in after or after[name].numel() != old.numel():
                raise PrunelabError(f"The two models cannot be compared: their outputs `{name}` differ in shape.")
            new, real = after[name].reshape(old.shape), real_entries(old, batch) > 0
            terms = (new.float() - old.float(), old.float()) if old.is_floating_point() else (new != old, real)
            sums[name] += torch.stack([each[real].float().square().sum() for each in terms]).cpu()
        for name, values in task.likeness(after, before, batch).items():
            items[name].append(values)
    powers = {name: 0.5 if each.is_floating_point() else 1 for name, each in before.items()}
    fidelity = {name: finite((error / size.clamp(min=1e-30)) ** powers[name]) for name, (error, size) in sums.items()}
    return Fidelity(fidelity, means(items))


def means(items: dict[str, list[Tensor]]) -> dict[str, float | None]:
    return {name: finite(torch.cat(values).cpu().double().mean()) for name, values in items.items()}


def finite(value: Tensor | float) -> float | None:
    return float(value) if math.isfinite(value) else None
