"""Data handed over from Python: one batch with all samples, several batches, a Dataset or a DataLoader."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from prunelab.data.arrays import class_numbers, tensor_samples
from prunelab.data.batch import FORMS, Batch, as_batch, describe
from prunelab.data.batch_stores import ListStore, LoaderStore
from prunelab.data.copies import batch_digests
from prunelab.data.dataset import Classes, Data, DatasetStore, Samples, Store, collated
from prunelab.data.texts import holds_texts, texts_from_python
from prunelab.support.console import progress
from prunelab.support.errors import PrunelabError, explained

SOURCE = "the data"
REMEDY = f"Give load_data(path), a Dataset, a DataLoader, a list of batches, or one batch. {FORMS}"
# So many samples are collated alone, to see whether a collate function pads.
TRIED_ALONE = 8
# A larger Dataset is not read through only to find copies.
MOST_READ_FOR_COPIES = 10_000


def from_python(data: Any) -> Data:
    with explained(f"Cannot use this {type(data).__name__} as data", REMEDY):
        if holds_texts(data):
            return texts_from_python(data)
        if isinstance(data, DataLoader | Dataset):
            return _from_loader(data if isinstance(data, DataLoader) else DataLoader(data, batch_size=256))
        if isinstance(data, tuple) and not 0 < len(data) <= 2:
            raise PrunelabError(f"The data has {len(data)} parts. {REMEDY}")
        return _from_batches(data if _is_several(data) else [as_batch(data, "The data")])


def listed_classes(data: Any) -> Classes:
    """Return the class names of a Dataset such as ImageFolder. Two of those may number the same class differently."""
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    names = getattr(data, "classes", None) if isinstance(data, Dataset) else None
    is_plain = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return tuple(names) if names and is_plain and getattr(data, "target_transform", None) is None else None


def _is_several(data: Any) -> bool:
    """Return whether this is several batches. A list of two is one batch if its second entry can be the labels."""
    if isinstance(data, list) and len(data) == 2 and not isinstance(data[1], Mapping):
        are_alike = getattr(data[0], "ndim", None) == getattr(data[1], "ndim", None)
        return are_alike and isinstance(_class_numbers([data[1]], len(data[0])), str)
    return isinstance(data, Iterable) and not isinstance(data, tuple | Mapping | Tensor | np.ndarray | Batch)


def _class_numbers(labels: list[Any], count: int) -> Tensor | str:
    """Return the class indices of `count` samples from each batch's labels, or the reason why they are not classes."""
    if labels[0] is None:
        return f"{SOURCE.capitalize()} has inputs and no labels."
    try:
        numbers = torch.cat([class_numbers(each, SOURCE) for each in labels])
    except PrunelabError as error:
        return str(error)
    return numbers if len(numbers) == count else f"{SOURCE.capitalize()} has {count} inputs and {len(numbers)} labels."


def _data(store: Store, rows: Tensor, classes: Tensor | str) -> Data:
    if isinstance(classes, Tensor):
        return Data(SOURCE, "tensors", Samples(store, rows, classes))
    return Data(SOURCE, "tensors", Samples(store, rows, torch.zeros_like(rows)), labelled=False, no_classes=classes)


def _sample_shape(batch: Batch) -> torch.Size | None:
    """Return one sample's shape if the batch's only argument is a tensor, or else None."""
    is_lone = len(batch.args) == 1 and not batch.kwargs and batch.args[0] is batch.tensors[0]
    return batch.args[0].shape[1:] if is_lone else None


def _structure(batch: Batch) -> str:
    """Describe the structure of the arguments, with each tensor's number of axes in its place."""
    outline = batch.with_tensors([tensor.ndim for tensor in batch.tensors])
    return repr((outline.args, outline.kwargs))


def _from_batches(given: Iterable[Any]) -> Data:
    batches = [batch for batch in map(as_batch, given) if len(batch)]
    if not batches:
        raise PrunelabError(f"{SOURCE.capitalize()} has no samples.")
    odd = next((batch for batch in batches if _structure(batch) != _structure(batches[0])), None)
    if odd is not None:
        raise PrunelabError(
            f"The batches of {SOURCE} differ in more than their sizes: one gives ({describe(batches[0])}), and another "
            f"({describe(odd)}). Give all the same arguments, and what varies as a tensor."
        )
    count = sum(map(len, batches))
    labels = batches[0].labels
    classes = _class_numbers([batch.labels for batch in batches], count)
    shapes = set(map(_sample_shape, batches))
    if len(batches) == 1 and isinstance(labels, Tensor) and labels.shape[:1] != (count,):
        raise PrunelabError(f"{classes} It needs one row of inputs for each label.")
    if len(shapes) > 1 or None in shapes or (labels is not None and isinstance(classes, str)):
        return _data(ListStore(batches), torch.arange(count), classes)
    inputs = torch.cat([batch.args[0] for batch in batches]) if len(batches) > 1 else batches[0].args[0]
    return _data(tensor_samples(inputs, torch.zeros(count), SOURCE).store, torch.arange(count), classes)


def _from_loader(loader: DataLoader[Any]) -> Data:
    """Wrap a loader without holding its inputs, where its Dataset can be indexed. It keeps only labels and digests."""
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not loader.batch_sampler:
        return _from_batches(loader)
    parts = list(_batch_rows(loader))
    rows, order = torch.cat(parts).sort()
    is_plain = loader.collate_fn is default_collate
    if type(dataset) is TensorDataset and is_plain:
        data = _from_batches([dataset.tensors])
        return replace(data, main=data.main.subset(rows))
    listed = _listed_labels(dataset) if is_plain else None
    first, *others = map(as_batch, collated(loader, parts[: 1 if listed is None else TRIED_ALONE]))
    classes = _class_numbers([first.labels], len(first))
    # Only a lone tensor with classes, or with no labels at all, can be read in batches of any rows.
    can_rebatch = isinstance(classes, Tensor) or first.labels is None
    shapes = {_sample_shape(each) if can_rebatch else None for each in [first, *others]}
    digests, files = None, None
    if listed is not None:
        classes = class_numbers(listed[rows], SOURCE)
        digests, files = _listed_inputs(dataset)
    elif isinstance(classes, Tensor) or None not in shapes:
        labels, read = [], []
        for batch in progress(map(as_batch, collated(loader, parts)), "Reading the data", len(parts)):
            labels.append(batch.labels)
            shapes.add(_sample_shape(batch))
            read.append(batch_digests(batch))
        digests = _by_row(read, parts)
        classes = _class_numbers(labels, len(rows))
        if isinstance(classes, Tensor):
            classes = classes[order]
        if not is_plain and isinstance(classes, Tensor) and _reorders(loader, parts, labels):
            return _from_batches(collated(loader, parts))
    elif len(rows) <= MOST_READ_FOR_COPIES:
        batches = progress(map(as_batch, collated(loader, parts)), "Reading the data", len(parts))
        digests = _by_row(list(map(batch_digests, batches)), parts)
    if None not in shapes and not is_plain:
        shapes.update(_sample_shape(as_batch(each)) for each in collated(loader, rows[:TRIED_ALONE].split(1)))
    if len(shapes) == 1 and None not in shapes:
        return _data(DatasetStore(loader, digests, files), rows, classes)
    numbers = torch.zeros(int(rows[-1]) + 1, dtype=torch.long)
    for number, part in enumerate(parts):
        numbers[part] = number
    return _data(LoaderStore(loader, numbers, first, digests), rows, classes)


def _by_row(digests: list[np.ndarray], parts: list[Tensor]) -> np.ndarray | None:
    """Index the batches' digests by the Dataset's rows. None if the collate function joins or drops samples."""
    if list(map(len, digests)) != list(map(len, parts)):
        return None
    rows = torch.cat(parts).numpy()
    ordered = np.zeros(rows.max() + 1, np.uint64)
    ordered[rows] = np.concatenate(digests)
    return ordered


def _reorders(loader: DataLoader[Any], parts: list[Tensor], labels: list[Any]) -> bool:
    """Return whether the collate function moves samples, as a sort by length does, so that rows lose their labels."""
    pairs = ((rows, class_numbers(own, SOURCE)) for rows, own in zip(parts, labels, strict=True))
    mixed = list(islice(((rows, own) for rows, own in pairs if len(own.unique()) > 1), TRIED_ALONE))
    alone = collated(loader, [row for rows, _ in mixed for row in rows.split(1)])
    labels_alone = [int(class_numbers(as_batch(each).labels, SOURCE)) for each in alone]
    return labels_alone != [int(label) for _, own in mixed for label in own]


def _batch_rows(loader: DataLoader[Any]) -> Iterator[Tensor]:
    """Yield the rows of each of the loader's batches. Each row comes once, even one that `drop_last` would drop."""
    batches: Any = loader.batch_sampler
    # A sampler often picks a split out of a larger set. One that draws with replacement only reweights it.
    sampler = getattr(batches, "sampler", None)
    size = getattr(batches, "batch_size", None) or 1
    if getattr(sampler, "replacement", False):
        batches = torch.randperm(len(loader.dataset)).split(size)  # type: ignore[arg-type]
    elif type(batches) is torch.utils.data.BatchSampler:
        batches = torch.tensor([int(row) for row in batches.sampler]).split(size)
    seen: set[int] = set()
    for batch in batches:
        new = [row for row in dict.fromkeys(map(int, batch)) if row not in seen]
        if new:
            seen.update(new)
            yield torch.tensor(new)


def _listed_labels(dataset: Any) -> torch.Tensor | None:
    """Return the labels that a torchvision data set lists, which saves decoding every image to learn them."""
    if type(dataset) is Subset:
        labels = _listed_labels(dataset.dataset)
        return None if labels is None else labels[torch.as_tensor(dataset.indices)]
    listed = type(dataset).__module__.startswith("torchvision.") and hasattr(dataset, "targets")
    return torch.as_tensor(dataset.targets) if listed and dataset.target_transform is None else None


def _listed_inputs(dataset: Any) -> tuple[np.ndarray | None, list[str] | None]:
    """Return the digests of a torchvision data set's inputs before any transform, or else their files."""
    if type(dataset) is Subset:
        digests, files = _listed_inputs(dataset.dataset)
        rows = [int(row) for row in dataset.indices]
        return None if digests is None else digests[rows], None if files is None else [files[row] for row in rows]
    if isinstance(getattr(dataset, "data", None), Tensor | np.ndarray):
        return batch_digests(Batch.of(torch.as_tensor(dataset.data))), None
    return None, [path for path, _ in dataset.samples] if hasattr(dataset, "samples") else None
