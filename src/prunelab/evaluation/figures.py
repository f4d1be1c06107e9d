"""A model's figures on labels that are not one class for each input, such as masks, tokens or similarity scores."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from scipy.stats import spearmanr
from torch import Tensor, nn
from torch.nn.functional import interpolate

from prunelab.console import progress, warn
from prunelab.data import Batch, Feed
from prunelab.data.batch_stores import BatchStore
from prunelab.data.texts import TextStore
from prunelab.evaluation.fidelity import finite, means
from prunelab.structure.modules.running import outputs_of
from prunelab.tasks import Embed, Task


def labelled_figures(model: nn.Module, feed: Feed, task: Task) -> dict[str, Any]:
    """Return a `Measurement`'s `figures`, and its accuracy over tokens or pixels. Without labels, return nothing."""
    store = feed.samples.store
    if not isinstance(store, BatchStore) or not store.has_labels:
        return {}
    if isinstance(store, TextStore) and store.apart and isinstance(task, Embed):
        return {"figures": {"spearman": _spearman(model, feed, store, task)}} if len(store.texts[0]) == 2 else {}
    items: dict[str, list[Tensor]] = defaultdict(list)
    counts: Tensor | None = None
    unfit = ""
    for batch, _ in progress(feed.batches(), "Evaluating", len(feed.parts())):
        outputs = outputs_of(model, batch)
        for name, values in task.figures(outputs, batch).items():
            items[name].append(values)
        if (scores := task.scores(outputs, batch)) is not None and scores.ndim > 2 and isinstance(batch.labels, Tensor):
            if isinstance(found := _class_counts(scores, batch), str):
                unfit = found
            else:
                counts = found if counts is None else counts + found
    # A figure that only some batches have would pass for that of the whole set.
    fields: dict[str, Any] = {"figures": means({k: v for k, v in items.items() if len(v) == len(feed.parts())})}
    if unfit:
        warn(unfit)
    elif counts is not None and counts[2].any():
        right, predicted, true = counts.double()
        present = true > 0
        fields["accuracy"] = float(right.sum() / true.sum())
        fields["macro_f1"] = float((2 * right / (predicted + true))[present].mean())
        fields["figures"]["mean_iou"] = float((right / (predicted + true - right))[present].mean())
        fields["collapsed"] = bool(predicted.count_nonzero() == 1 < present.sum())
    return fields | {"figures": fields["figures"] or None}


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
    known = known if (mask := batch.mask_for(labels.shape)) is None else known & mask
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
