"""How near a model's outputs are to the original's, on the same inputs."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from prunelab.data import Batch, Feed
from prunelab.structure.modules.outputs import Outputs
from prunelab.structure.modules.running import outputs_of
from prunelab.support.console import progress
from prunelab.support.errors import PrunelabError
from prunelab.tasks.embed import Embed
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
        return 1 - max((math.inf if each is None else each for each in self.fidelity.values()), default=1.0)


def nearness(model: nn.Module, original: nn.Module, feed: Feed, task: Task, own: Feed | None = None) -> Fidelity:
    """Compare two models by each output's `RelativeError`, or for whole numbers by the share that differ.

    `own` has the same texts for a model with another tokeniser.
    """
    errors: dict[str, RelativeError] = defaultdict(lambda: RelativeError(by_channel=not isinstance(task, Embed)))
    changed: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    likeness = Tally(task, of_likeness=True)
    own_batches = own.batches() if own else None
    for inputs, _ in progress(feed.batches(), "Comparing", len(feed.parts())):
        batch = Batch.of(inputs)
        own_batch = Batch.of(next(own_batches)[0]) if own_batches else batch
        after, before = outputs_of(model, own_batch if own else inputs), outputs_of(original, inputs)
        if before.keys() - after.keys() and len(task.counted(after)) == len(task.counted(before)) == 1:
            # Two models may give the same output under different names.
            new_name, old_name = task.counted(after)[0], task.counted(before)[0]
            after, before = {old_name: after[new_name]}, {old_name: before[old_name]}
        if isinstance(task, Embed) and _ranks(after) != _ranks(before):
            # One gives a vector for each token, as the embedders of 0.1.0 do, and the other has pooled them.
            after, before = (
                {"embedding": normalize(task.embeddings(*each))} for each in ((after, own_batch), (before, batch))
            )
        if own and max(_ranks(before)) > 2:
            after, before, batch = _split_alike(after, before, own_batch, batch)
            if not len(batch):
                continue
        for name, old in before.items():
            if name in after and after[name].shape != old.shape and task.across_sizes():
                # A smaller input has fewer anchors.
                continue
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
    return Fidelity({name: finite(found[name]) for name in before if name in found}, likeness.figures())


def _ranks(outputs: Outputs) -> set[int]:
    return {each.ndim for each in outputs.values()}


def _split_alike(
    after: Outputs, before: Outputs, own: Batch, batch: Batch
) -> tuple[dict[str, Tensor], dict[str, Tensor], Batch]:
    """Keep the texts that two tokenisers split into as many tokens, since only there do their outputs line up."""
    assert own.mask is not None
    assert batch.mask is not None
    rows = (own.mask.sum(1) == batch.mask.sum(1)).nonzero()[:, 0]
    moved = {}
    for name, old in before.items():
        if old.ndim > 2:
            moved[name] = torch.zeros_like(old[rows])
            moved[name][batch.mask[rows]] = after[name][rows][own.mask[rows]]
        else:
            moved[name] = after[name][rows]
    return moved, {name: each[rows] for name, each in before.items()}, batch[rows]
