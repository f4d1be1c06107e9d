"""A model's figures on labels that are not one class for each input, such as masks, tokens or similarity scores."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from scipy.stats import spearmanr
from torch import Tensor, nn
from torch.nn.functional import interpolate

from prunelab.data import Batch, Feed
from prunelab.data.batch_stores import BatchStore
from prunelab.data.texts import TextStore
from prunelab.evaluation.fidelity import finite, means
from prunelab.structure.modules.outputs import Outputs
from prunelab.structure.modules.running import outputs_of
from prunelab.support.console import progress, warn
from prunelab.tasks import Embed, Match, Task
from prunelab.tasks.classify import labelled_axis, scored_positions
from prunelab.tasks.match import is_binary
from prunelab.tasks.variation import RelativeError


def labelled_figures(model: nn.Module, feed: Feed, task: Task) -> dict[str, Any]:
    """Return a `Measurement`'s `figures`, and its accuracy over tokens or pixels. Without labels, return nothing."""
    store = feed.samples.store
    if not (store.has_labels if isinstance(store, BatchStore) else _has_counts(feed, task)):
        return {}
    if isinstance(store, TextStore) and store.apart and isinstance(task, Embed):
        return {"figures": {"spearman": _spearman(model, feed, store, task)}} if len(store.texts[0]) == 2 else {}
    items: dict[str, list[Tensor]] = defaultdict(list)
    counts: Tensor | None = None
    targets, unfit = _Targets(), ""
    for batch in progress(_labelled_batches(feed), "Evaluating", len(feed.parts())):
        outputs = outputs_of(model, batch)
        for name, values in task.figures(outputs, batch).items():
            items[name].append(values)
        if isinstance(task, Match) and (pair := task.with_targets(outputs, batch)):
            targets.add(*pair)
        elif (scores := _position_scores(task, outputs, batch)) is not None:
            if isinstance(found := _class_counts(scores, batch), str):
                unfit = found
            else:
                counts = found if counts is None else counts + found
    # A figure that only some batches have would pass for that of the whole set.
    fields: dict[str, Any] = {"figures": means({k: v for k, v in items.items() if len(v) == len(feed.parts())})}
    if targets.batches == len(feed.parts()):
        fields["figures"] |= targets.figures()
    if unfit:
        warn(unfit)
    elif counts is not None and counts[2].any():
        right, predicted, true = counts.double()
        present = true > 0
        fields["accuracy"] = float(right.sum() / true.sum())
        fields["macro_f1"] = float((2 * right / (predicted + true))[present].mean())
        fields["figures"]["mean_iou"] = _mean_iou(right, predicted, true)
        fields["collapsed"] = bool(predicted.count_nonzero() == 1 < present.sum())
    return fields | {"figures": fields["figures"] or None}


def _has_counts(feed: Feed, task: Task) -> bool:
    """Tell whether what is stored as class numbers are a regression's targets, such as ratings."""
    return isinstance(task, Match) and bool((feed.samples.labels > 1).any())


def _labelled_batches(feed: Feed) -> Iterator[Batch]:
    for inputs, numbers in feed.batches():
        yield inputs if isinstance(inputs, Batch) else Batch((inputs,), labels=numbers)


class _Targets:
    """The figures of an output that has a label for each value: a regression's, or those of a mask of 0 and 1."""

    def __init__(self) -> None:
        self.batches, self._are_binary = 0, True
        self._error, self._lowest = RelativeError(), 0.0
        # For each of the thresholds, how often (label, answer) is (0, 0), (0, 1), (1, 0) and (1, 1).
        self._counts = {threshold: torch.zeros(4, dtype=torch.long) for threshold in (0.0, 0.5)}

    def add(self, output: Tensor, labels: Tensor, real: Tensor) -> None:
        self.batches += 1
        self._error.add(output, labels, real)
        self._are_binary &= is_binary(labels.where(real, 0))
        if self._are_binary:
            self._lowest = min(self._lowest, float(output.where(real, 0).min()))
            for threshold, counts in self._counts.items():
                counts += (2 * labels.long() + (output > threshold))[real].bincount(minlength=4).cpu()

    def figures(self) -> dict[str, float | None]:
        if not self._are_binary:
            return {"relative_error": finite(self._error.value())}
        # Logits go far below 0, and an output that was fitted to 0 and 1 does not.
        counts = self._counts[0.0 if self._lowest < -1 else 0.5].view(2, 2).double()
        right, true, predicted = counts.diagonal(), counts.sum(1), counts.sum(0)
        return {"mean_iou": finite(_mean_iou(right, predicted, true))}


def _mean_iou(right: Tensor, predicted: Tensor, true: Tensor) -> float:
    return float((right / (predicted + true - right))[true > 0].mean())


def _position_scores(task: Task, outputs: Outputs, batch: Batch) -> Tensor | None:
    """Return the class scores of each token or pixel, with the classes last, if the task or the labels show any."""
    if not isinstance(batch.labels, Tensor):
        return None
    scores, (name, *others) = task.scores(outputs, batch), task.counted(outputs)
    if scores is None and isinstance(task, Match) and not others:
        axis = labelled_axis(outputs[name], batch.labels)
        scores = None if axis is None else outputs[name].movedim(axis, -1)
    return scores if scores is not None and scores.ndim > 2 else None


def _class_counts(scores: Tensor, batch: Batch) -> Tensor | str:
    """Count how often each class is rightly predicted, predicted and true, as (3, classes). Or return why not.

    Padding is left out, and so is a label that is no class, such as -100 or 255.
    """
    labels, classes = batch.labels.squeeze(1) if batch.labels.ndim == scores.ndim else batch.labels, scores.shape[-1]
    if labels.ndim == 3 == scores.ndim - 1 and labels.shape != scores.shape[:-1]:
        scores = interpolate(scores.movedim(-1, 1), labels.shape[1:], mode="bilinear").movedim(1, -1)
    if labels.shape != scores.shape[:-1]:
        return (
            f"The model gives a class at {tuple(scores.shape[:-1])} positions, and the labels have the shape "
            f"{tuple(batch.labels.shape)}, so there is no accuracy. Give one class number for each position."
        )
    known = (labels >= 0) & (labels < classes)
    known &= scored_positions(scores, batch)
    true, predicted = labels[known].long(), scores.argmax(-1)[known]
    return torch.stack([each.bincount(minlength=classes) for each in (true[true == predicted], predicted, true)]).cpu()


def _spearman(model: nn.Module, feed: Feed, store: TextStore, task: Embed) -> float | None:
    """Return the rank correlation of the pairs' scores with the cosines of their two texts' embeddings."""
    assert store.scores is not None
    sides = []
    for side in (0, 1):
        batches = feed.over(replace(feed.samples, store=replace(store, side=side))).batches()
        shown = progress(batches, "Evaluating", len(feed.parts()))
        sides.append(torch.cat([task.embeddings(outputs_of(model, batch), batch).cpu() for batch, _ in shown]))
    scores = store.scores[feed.samples.rows[torch.cat(feed.parts())]]
    return finite(spearmanr(torch.cosine_similarity(sides[0], sides[1]), scores).statistic)
