"""A model's figures on labels that are not one class for each input, such as masks, tokens or similarity scores."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from prunelab.data import ArrayPreprocessing, Batch, Feed
from prunelab.data.batch_stores import BatchStore
from prunelab.data.boxes import BoxStore
from prunelab.data.texts import TextStore
from prunelab.structure.modules.running import outputs_of
from prunelab.support.console import progress
from prunelab.tasks import Detect, Match, Task
from prunelab.tasks.embed import PairLabels
from prunelab.tasks.metrics import Metric, Tally
from prunelab.tasks.registry import TASKS


def labelled_metrics(model: nn.Module, feed: Feed, task: Task) -> list[Metric]:
    """Run the model on the feed, and return those of the task's metrics that its labels give."""
    if not _has_targets(feed, task):
        return []
    tally = Tally(task, of_likeness=False)
    for batch in _labelled_batches(feed):
        tally.add(outputs_of(model, batch), batch.labels, batch)
    return tally.applying()


def labelled_figures(model: nn.Module, feed: Feed, task: Task) -> dict[str, Any]:
    """Return the fields of a `Measurement` that the task's metrics fill."""
    fields: dict[str, Any] = {}
    figures: dict[str, float | None] = {}
    for metric in labelled_metrics(model, feed, task):
        fields |= metric.fields()
        figures |= metric.figures()
    return fields | {"figures": figures or None}


def title_of(name: str) -> str:
    """Return the title of a figure. Results store only its name, so that of an unknown one is made from that."""
    titles: dict[str, str] = {}
    for metric in (each for task in TASKS.values() for each in task.metrics):
        titles |= {metric.name: metric.title} | metric.other_titles
    return titles.get(name, name.replace("_", " ").capitalize())


def _has_targets(feed: Feed, task: Task) -> bool:
    store = feed.samples.store
    if isinstance(store, BatchStore):
        return store.has_labels
    if isinstance(store, BoxStore):
        return store.has_labels and isinstance(task, Detect)
    # What is stored as class numbers may be a regression's targets, such as ratings.
    return isinstance(task, Match) and bool((feed.samples.labels > 1).any())


def _labelled_batches(feed: Feed) -> Iterator[Batch]:
    """Yield the batches with their labels. Pairs of texts that are read apart give a batch for each side."""
    store = feed.samples.store
    parts = feed.parts()
    if isinstance(store, BoxStore) and isinstance(feed.preprocessing, ArrayPreprocessing):
        for positions, (images, _) in progress(zip(parts, feed.stream(parts), strict=True), "Evaluating", len(parts)):
            yield Batch((images,), labels=store.placed(feed.samples.rows[positions], feed.preprocessing))
    elif not (isinstance(store, TextStore) and store.apart):
        for inputs, numbers in progress(feed.batches(), "Evaluating", len(parts)):
            yield inputs if isinstance(inputs, Batch) else Batch((inputs,), labels=numbers)
    elif store.scores is not None and len(store.texts[0]) == 2:
        scores = store.scores[feed.samples.rows]
        for side in (0, 1):
            texts = feed.over(replace(feed.samples, store=replace(store, side=side)))
            for positions, (batch, _) in progress(
                zip(parts, texts.stream(parts), strict=True), "Evaluating", len(parts)
            ):
                yield replace(batch, labels=PairLabels(side, scores[positions]))
