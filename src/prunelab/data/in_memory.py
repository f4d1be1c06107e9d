"""Data handed over from Python: tensors, a Dataset or a DataLoader."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from prunelab.data.arrays import class_numbers, tensor_samples
from prunelab.data.dataset import Classes, Data
from prunelab.data.samples import DatasetStore, Samples
from prunelab.errors import PrunelabError, explained, listing

SOURCE = "the data"
REMEDY = "Give load_data(path), a Dataset or DataLoader of (input, label), or (inputs, labels) tensors."


def from_python(data: Any) -> Data:
    with explained(f"Cannot use this {type(data).__name__} as data", REMEDY):
        if isinstance(data, DataLoader):
            samples = _from_loader(data)
        elif isinstance(data, Dataset):
            samples = _from_loader(DataLoader(data, batch_size=256))
        else:
            inputs, labels = _pair(data, "The data", longer=False)
            tensor = torch.as_tensor(inputs)
            single = tensor.float() if isinstance(inputs, np.ndarray) and inputs.dtype == float else tensor
            samples = tensor_samples(single, labels, SOURCE)
    return Data(SOURCE, "tensors", samples)


def listed_classes(data: Any) -> Classes:
    """The names that a Dataset such as ImageFolder gives its labels. Two such folders number theirs apart."""
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    names = getattr(data, "classes", None) if isinstance(data, Dataset) else None
    is_plain = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return tuple(names) if names and is_plain and getattr(data, "target_transform", None) is None else None


def _pair(batch: Any, what: str, longer: bool = True) -> tuple[Any, Any]:
    """The inputs and the labels. With `longer`, more may follow them, such as the samples' numbers."""
    if isinstance(batch, Mapping):
        problem = f"is a mapping, with the keys {listing(batch)}"
    elif isinstance(batch, Tensor | np.ndarray) or (isinstance(batch, tuple | list) and len(batch) == 1):
        problem = "has inputs and no labels. Only auto does without, given one tensor of inputs"
    elif not isinstance(batch, tuple | list):
        problem = f"is of the type {type(batch).__name__}"
    elif not batch or (len(batch) > 2 and not longer):
        problem = f"has {len(batch)} parts"
    elif isinstance(batch[0], Mapping) or (isinstance(batch[0], tuple | list) and any(map(torch.is_tensor, batch[0]))):
        problem = f"has {len(batch[0])} tensors for its inputs, and prunelab calls a model with one"
    else:
        return batch[0], batch[1]
    raise PrunelabError(f"{what} {problem}. {REMEDY}")


def _from_loader(loader: DataLoader[Any]) -> Samples:
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not loader.batch_sampler:
        batches = [_pair(batch, "A batch") for batch in loader]
        inputs, labels = (torch.cat([batch[i] for batch in batches]) for i in (0, 1))
        return tensor_samples(inputs, labels, SOURCE)
    # A sampler often picks a split out of a larger set. One that draws with replacement only reweights it.
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if getattr(sampler, "replacement", False):
        rows = list(range(len(dataset)))
    else:
        rows = sorted({int(row) for row in sampler or (r for batch in loader.batch_sampler for r in batch)})
    if type(dataset) is TensorDataset and loader.collate_fn is default_collate:
        return tensor_samples(*_pair(dataset.tensors, "A batch"), SOURCE).subset(torch.tensor(rows))
    listed = _listed_labels(dataset) if loader.collate_fn is default_collate else None
    if listed is None:
        found = torch.cat([_pair(loader.collate_fn([dataset[row]]), "A batch")[1] for row in rows])
    else:
        found = listed[rows]
    return Samples(DatasetStore(dataset, loader.collate_fn), torch.tensor(rows), class_numbers(found, SOURCE))


def _listed_labels(dataset: Any) -> torch.Tensor | None:
    """torchvision's sets list their labels, which saves decoding every image to learn them."""
    if type(dataset) is Subset:
        labels = _listed_labels(dataset.dataset)
        return None if labels is None else labels[torch.as_tensor(dataset.indices)]
    listed = type(dataset).__module__.startswith("torchvision.") and hasattr(dataset, "targets")
    return torch.as_tensor(dataset.targets) if listed and dataset.target_transform is None else None
