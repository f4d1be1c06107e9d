"""Embeddings, whose directions matter, and as a rule not their lengths."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from scipy.stats import spearmanr
from torch import Tensor
from torch.nn.functional import normalize

from prunelab.data.batch import Batch
from prunelab.structure.modules.outputs import Outputs
from prunelab.tasks.metrics import Mean, Metric
from prunelab.tasks.ranking import NeighboursKept
from prunelab.tasks.task import Task, free_entries

Similarity: TypeAlias = Literal["cosine", "dot", "euclidean", "manhattan"]

# Of an output with a vector at each token or pixel, those count this much beside their mean.
POSITION_WEIGHT = 0.25


class PairLabels(NamedTuple):
    """The labels of a batch that holds the first texts of some pairs, on `side` 0, or their second ones."""

    side: int
    scores: Tensor


class Spearman(Metric):
    """The rank correlation of the pairs' scores with the cosines of their two texts' embeddings."""

    name = "spearman"
    title = "Spearman correlation"
    task: "Embed"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._sides: tuple[list[Tensor], list[Tensor]] = [], []
        self._scores: list[Tensor] = []

    def add(self, outputs: Outputs, target: Any, batch: Batch) -> None:
        if not isinstance(target, PairLabels):
            return
        self._sides[target.side].append(self.task.embeddings(outputs, batch).cpu())
        if target.side == 0:
            self._scores.append(target.scores)

    def value(self) -> float | None:
        if not self._scores:
            return None
        firsts, seconds = map(torch.cat, self._sides)
        return float(spearmanr(torch.cosine_similarity(firsts, seconds), torch.cat(self._scores)).statistic)


class Cosine(Mean):
    """The cosine of each embedding with the original's."""

    name = "cosine"
    title = "Cosine to the original"
    is_likeness = True
    task: "Embed"

    def items(self, outputs: Outputs, target: Outputs, batch: Batch) -> Tensor:
        return torch.cosine_similarity(self.task.embeddings(outputs, batch), self.task.embeddings(target, batch))


@dataclass(frozen=True)
class Embed(Task):
    """One minus the cosine, for each floating-point output. Vectors at several positions are also pooled.

    With any other `similarity` than the cosine, the lengths count too.
    """

    name = "embed"
    tolerance = 0.01
    invariant = True
    metrics = (Spearman, Cosine, NeighboursKept)

    similarity: Similarity = "cosine"

    def divergence(self, student: Outputs, teacher: Outputs, batch: Batch) -> Tensor:
        pairs = zip(self._vectors(student, batch), self._vectors(teacher, batch), strict=True)
        # Half the squared distance of unit vectors is one minus their cosine, and loses no digits near zero.
        terms = [(w * (self._scaled(a, b) - normalize(b, dim=-1)).square()).sum() for (a, w), (b, _) in pairs]
        return torch.stack(terms).sum() / (2 * len(batch))

    def probe(self, outputs: Outputs, batch: Batch) -> Outputs:
        """Return the gradient of a random direction's product with the unit vectors."""
        leaves = {name: outputs[name].float().requires_grad_() for name in self.counted(outputs)}
        with torch.enable_grad():
            terms = [
                (weights.sqrt() * torch.randn_like(vectors) * self._scaled(vectors, vectors.detach())).sum()
                for vectors, weights in self._vectors(leaves, batch)
            ]
            return dict(zip(leaves, torch.autograd.grad(torch.stack(terms).sum(), list(leaves.values())), strict=True))

    def embeddings(self, outputs: Outputs, batch: Batch) -> Tensor:
        """Return the first output as (inputs, features), averaged over its tokens or pixels if it has any."""
        return next(self._vectors(outputs, batch))[0]

    def similarities(self, queries: Tensor, index: Tensor) -> Tensor:
        """Return how similar each query is to each vector of the index, as (queries, vectors)."""
        if self.similarity in ("euclidean", "manhattan"):
            return -torch.cdist(queries, index, p=2 if self.similarity == "euclidean" else 1)
        return queries @ index.T if self.similarity == "dot" else normalize(queries) @ normalize(index).T

    def _scaled(self, vectors: Tensor, originals: Tensor) -> Tensor:
        """Divide the vectors by their own lengths, or where those count, by the originals'."""
        if self.similarity == "cosine":
            return normalize(vectors, dim=-1)
        scaled: Tensor = vectors / originals.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        return scaled

    def _vectors(self, outputs: Outputs, batch: Batch) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield sets of vectors along the last axis, with weights that sum to their share of an input's divergence."""
        names = self.counted(outputs)
        share = outputs[names[0]].new_tensor(1 / len(names), dtype=torch.float32)
        for name in names:
            free = free_entries(outputs[name], batch)
            output = outputs[name].float().where(free, 0)
            if output.ndim < 3:
                yield output.reshape(len(batch), -1), share
                continue
            # (inputs, positions, features)
            vectors, real = (x if x.ndim == 3 else x.flatten(2).mT for x in (output, free))
            real = real.any(-1, keepdim=True)
            weights = real / real.sum(1, keepdim=True).clamp(min=1)
            yield (vectors * weights).sum(1), share
            yield vectors, POSITION_WEIGHT * share * weights
