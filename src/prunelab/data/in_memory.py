"""Data handed over from Python: tensors, a Dataset or a DataLoader."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from prunelab.data.arrays import class_numbers, tensor_samples
from prunelab.data.dataset import Data
from prunelab.data.samples import DatasetStore, Samples
from prunelab.errors import explained

SOURCE = "the data"


def from_python(data: Any) -> Data:
    remedy = "Give load_data(path), a Dataset or DataLoader of (input, label), or (inputs, labels) tensors."
    with explained(f"Cannot use this {type(data).__name__} as data", remedy):
        if isinstance(data, DataLoader):
            samples = _from_loader(data)
        elif isinstance(data, Dataset):
            samples = _from_loader(DataLoader(data, batch_size=256))
        else:
            inputs, labels = data
            tensor = torch.as_tensor(inputs)
            single = tensor.float() if isinstance(inputs, np.ndarray) and inputs.dtype == float else tensor
            samples = tensor_samples(single, labels, SOURCE)
    return Data(SOURCE, "tensors", samples)


def _from_loader(loader: DataLoader[Any]) -> Samples:
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not loader.batch_sampler:
        batches = list(loader)
        inputs, labels = (torch.cat([batch[i] for batch in batches]) for i in (0, 1))
        return tensor_samples(inputs, labels, SOURCE)
    # A sampler often picks a split out of a larger set. One that draws with replacement only reweights it.
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if getattr(sampler, "replacement", False):
        rows = list(range(len(dataset)))
    else:
        rows = sorted({int(row) for row in sampler or (r for batch in loader.batch_sampler for r in batch)})
    if type(dataset) is TensorDataset and loader.collate_fn is default_collate:
        return tensor_samples(dataset.tensors[0], dataset.tensors[1], SOURCE).subset(torch.tensor(rows))
    listed = _listed_labels(dataset) if loader.collate_fn is default_collate else None
    found = torch.cat([loader.collate_fn([dataset[row]])[1] for row in rows]) if listed is None else listed[rows]
    return Samples(DatasetStore(dataset, loader.collate_fn), torch.tensor(rows), class_numbers(found, SOURCE))


def _listed_labels(dataset: Any) -> torch.Tensor | None:
    """torchvision's sets list their labels, which saves decoding every image to learn them."""
    if type(dataset) is Subset:
        labels = _listed_labels(dataset.dataset)
        return None if labels is None else labels[torch.as_tensor(dataset.indices)]
    listed = type(dataset).__module__.startswith("torchvision.") and hasattr(dataset, "targets")
    return torch.as_tensor(dataset.targets) if listed and dataset.target_transform is None else None
