"""The forms in which users give a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunelab.data.batch import Batch
from prunelab.errors import PrunelabError

FORMS = (
    "A batch is a tensor, (inputs, labels), ((a, b), labels), or a mapping of keywords with any labels under `labels`."
)


def as_batch(given: Any, what: str = "A batch") -> Batch:
    """Convert any of the `FORMS` to a Batch. What follows the labels in a tuple, such as indices, is left out."""
    if isinstance(given, Batch):
        return given
    inputs, labels = (*given, None)[:2] if isinstance(given, tuple | list) and given else (given, None)
    if isinstance(inputs, Mapping):
        keywords = {name: _tensors(value) for name, value in inputs.items()}
        batch = Batch((), keywords, keywords.pop("labels", _tensors(labels)))
    elif isinstance(inputs, tuple | list) and any(isinstance(each, Tensor | Mapping) for each in inputs):
        batch = Batch(tuple(map(_tensors, inputs)), labels=_tensors(labels))
    else:
        lone = torch.as_tensor(inputs) if isinstance(inputs, tuple | list) else _tensors(inputs)
        batch = Batch((lone,), labels=_tensors(labels))
    if not batch.tensors or not batch.tensors[0].ndim:
        raise PrunelabError(f"{what} is of the type {type(given).__name__}, with no tensor of samples. {FORMS}")
    return batch


def describe(batch: Batch) -> str:
    """Format a batch as the arguments of a call, with each tensor's dtype and shape."""

    def shown(value: Any) -> str:
        if isinstance(value, Tensor):
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        return repr(value) if isinstance(value, int | float) else type(value).__name__

    return ", ".join([*map(shown, batch.args), *(f"{name}={shown(value)}" for name, value in batch.kwargs.items())])


def _tensors(value: Any) -> Any:
    """Convert arrays to tensors, with float32 for doubles, and a tokeniser's mapping to a dict for torch.export."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.as_tensor(value).float() if value.dtype == float else torch.as_tensor(value)
    if isinstance(value, Mapping):
        return {name: _tensors(each) for name, each in value.items()}
    return value.detach() if isinstance(value, Tensor) else value
