"""Figures for search: whether an embedder keeps its neighbours, and a reranker its order."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from prunelab.data.batch import Batch
from prunelab.structure.modules.outputs import Outputs
from prunelab.tasks.metrics import Metric, finite

if TYPE_CHECKING:
    from prunelab.tasks.embed import Embed
    from prunelab.tasks.task import Task

NEIGHBOURS = 10
# Among fewer inputs, any model would keep most of them.
FEWEST_INPUTS = 3 * NEIGHBOURS
# With fewer pairs of candidates for one query, as in a random sample, candidates for different ones are compared too.
FEWEST_PAIRS = 100
# Every pair of inputs is compared, so later ones are left out.
MOST_INPUTS = 4096
# Two similarities or scores that differ by less than this share of their range are a tie.
TIE = 1e-5


class NeighboursKept(Metric):
    """The share of each input's ten nearest neighbours that it still finds among the new vectors.

    `neighbours_kept_in_old_index` is the same for a new vector that searches the original's vectors.
    """

    name = "neighbours_kept"
    title = "Ten nearest neighbours kept"
    other_titles = {"neighbours_kept_in_old_index": "The same, in an index of the original's vectors"}  # noqa: RUF012
    is_likeness = True
    task: "Embed"

    def __init__(self, task: "Task") -> None:
        super().__init__(task)
        self._new: list[Tensor] = []
        self._old: list[Tensor] = []

    def add(self, outputs: Outputs, target: Outputs, batch: Batch) -> None:
        self._new.append(self.task.embeddings(outputs, batch).cpu())
        self._old.append(self.task.embeddings(target, batch).cpu())

    def value(self) -> float | None:
        return self._kept(index=self._new)

    def figures(self) -> dict[str, float | None]:
        return super().figures() | dict.fromkeys(self.other_titles, finite(self._kept(index=self._old)))

    def _kept(self, index: list[Tensor]) -> float | None:
        if sum(map(len, self._old)) < FEWEST_INPUTS:
            return None
        new, old, indexed = (torch.cat(each)[:MOST_INPUTS].double() for each in (self._new, self._old, index))
        if not new.isfinite().all():
            return torch.nan
        before, after = self.task.similarities(old, old), self.task.similarities(new, indexed)
        tie = TIE * (before.max() - before.min())
        for similarities in (before, after):
            similarities.fill_diagonal_(-torch.inf)
        # Of identical texts, any is as good a neighbour as another.
        least = before.topk(NEIGHBOURS).values[:, -1:] - tie
        return float((before.gather(1, after.topk(NEIGHBOURS).indices) >= least).double().mean())


class RankAgreement(Metric):
    """For a model that scores pairs of texts: how often two candidates for a query are in the original's order."""

    name = "rank_agreement"
    title = "Rank agreement with the original"
    is_likeness = True

    def __init__(self, task: "Task") -> None:
        super().__init__(task)
        # For each batch, (inputs, 3): the query's number, the new score and the old.
        self._rows: list[Tensor] = []
        self._queries: dict[tuple[int, ...], int] = {}

    def add(self, outputs: Outputs, target: Outputs, batch: Batch) -> None:
        new, old, queries = self._relevance(outputs, batch), self._relevance(target, batch), _queries_in(batch)
        if new is not None and old is not None and queries:
            numbers = torch.tensor([self._queries.setdefault(each, len(self._queries)) for each in queries])
            self._rows.append(torch.stack([numbers.double(), new.cpu().double(), old.cpu().double()], 1))

    def value(self) -> float | None:
        if not self._rows:
            return None
        queries, new, old = torch.cat(self._rows)[:MOST_INPUTS].T
        ordered = old[:, None] - old > TIE * (old.max() - old.min())
        of_one_query = ordered & (queries[:, None] == queries)
        pairs = of_one_query if of_one_query.sum() >= FEWEST_PAIRS else ordered
        return float((new[:, None] > new)[pairs].double().mean()) if pairs.any() else 1.0

    def _relevance(self, outputs: Outputs, batch: Batch) -> Tensor | None:
        """Return one score for each input, if the model gives that or the logits of two classes."""
        scores, *others = (outputs[name] for name in self.task.counted(outputs))
        if others or scores.shape not in [(len(batch),), (len(batch), 1), (len(batch), 2)]:
            return None
        return scores[:, 1] - scores[:, 0] if scores.shape[1:] == (2,) else scores.ravel()


def _queries_in(batch: Batch) -> list[tuple[int, ...]] | None:
    """Return the tokens of each pair's first text, or None unless all are pairs. A separator ends each text."""
    ids, mask = batch.kwargs.get("input_ids"), batch.mask
    if not isinstance(ids, Tensor) or mask is None or mask.shape != ids.shape:
        return None
    rows = [row[real].tolist() for row, real in zip(ids, mask, strict=True)]
    if not all(row and row[-1] in row[:-1] for row in rows):
        return None
    return [tuple(row[: row.index(row[-1])]) for row in rows]
