"""How near a model's outputs are to the original's, on the same inputs."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prunelab.data import Batch, Feed
from prunelab.structure.modules.running import outputs_of
from prunelab.support.console import progress
from prunelab.support.errors import PrunelabError
from prunelab.tasks.metrics import Tally, finite
from prunelab.tasks.task import Task, free_entries
from prunelab.tasks.variation import RelativeError


@dataclass(frozen=True)
class Fidelity:
    """Each output's relative error, as `fidelity`, and the task's own figures, as `likeness`. NaN is given as None."""

    fidelity: dict[str, float | None]
    likeness: dict[str, float | None]

    @property
    def share_kept(self) -> float:
        """One figure that is 1 for equal outputs: the task's first, or else 1 less the largest error."""
        first = next(iter(self.likeness.values()), None)
        if first is not None:
            return first
        return 1 - max(math.inf if each is None else each for each in self.fidelity.values())


def nearness(model: nn.Module, original: nn.Module, feed: Feed, task: Task) -> Fidelity:
    """Compare two models by each output's `RelativeError`, or for whole numbers by the share that differ."""
    errors: dict[str, RelativeError] = defaultdict(RelativeError)
    changed: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    likeness = Tally(task, of_likeness=True)
    for inputs, _ in progress(feed.batches(), "Comparing", len(feed.parts())):
        batch = Batch.of(inputs)
        after, before = outputs_of(model, inputs), outputs_of(original, inputs)
        if before.keys() - after.keys() and len(task.counted(after)) == len(task.counted(before)) == 1:
            # Two models may give the same output under different names.
            new_name, old_name = task.counted(after)[0], task.counted(before)[0]
            after, before = {old_name: after[new_name]}, {old_name: before[old_name]}
        for name, old in before.items():
            if name not in after or after[name].numel() != old.numel():
                raise PrunelabError(f"The two models cannot be compared: their outputs `{name}` differ in shape.")
            new = after[name].reshape(old.shape)
            real = free_entries(old, batch)
            if old.is_floating_point():
                errors[name].add(new, old, real)
            else:
                changed[name] += torch.stack([(new != old)[real].sum(), real.sum()]).cpu()
        likeness.add(after, before, batch)
    found = {name: error.value() for name, error in errors.items()}
    found |= {name: float(count / whole.clamp(min=1)) for name, (count, whole) in changed.items()}
    return Fidelity({name: finite(found[name]) for name in before}, likeness.figures())
