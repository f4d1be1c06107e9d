"""Arrays from any reader, checked and laid out as (sample, channel, ...)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunelab.data.samples import Samples, TensorStore
from prunelab.errors import PrunelabError, explained

MOST_CLASSES = 100_000


def class_numbers(labels: Any, source: str) -> Tensor:
    """Return labels as a vector of class indices. They may also come as a column, or one-hot."""
    with explained(f"The labels of {source} are not numbers", "Give one class number for each sample."):
        values = torch.as_tensor(labels).detach().cpu().double()
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and ((values == 1).sum(1) == 1).all() and (values.count_nonzero(1) == 1).all():
        values = values.argmax(1).double()
    if values.ndim != 1 or ((values != values.round()) | (values < 0) | (values >= MOST_CLASSES)).any():
        raise PrunelabError(
            f"The labels of {source} must be one whole number from 0 to {MOST_CLASSES - 1:,} for each sample."
        )
    return values.long()


def tensor_samples(inputs: Tensor, labels: Any, source: str) -> Samples:
    numbers = class_numbers(labels, source)
    if inputs.ndim < 2 or len(inputs) != len(numbers):
        raise PrunelabError(
            f"{source} has inputs of shape {tuple(inputs.shape)} and {len(numbers)} labels. "
            "It needs one row of inputs for each label."
        )
    if inputs.is_floating_point() and not inputs.isfinite().all():
        raise PrunelabError(f"{source} holds NaN or infinite inputs. Remove or replace them.")
    return Samples.of(TensorStore(inputs.detach()), numbers)


def image_samples(images: np.ndarray, labels: Any, source: str) -> Samples:
    """Make samples of (n, h, w), (n, h, w, c) or (n, c, h, w) images, as 8-bit pixels if the values allow it."""
    if images.ndim == 3:
        images = images[:, None]
    elif images.shape[3] in (1, 3, 4) and images.shape[1] not in (1, 3):
        images = images.transpose(0, 3, 1, 2)
    is_8_bit = images.dtype == np.uint8 or (
        1 < images.max(initial=0) <= 255 and images.min() >= 0 and (images == images.round()).all()
    )
    stored = np.array(images, np.uint8 if is_8_bit else np.float32, order="C")
    return tensor_samples(torch.from_numpy(stored), labels, source)
