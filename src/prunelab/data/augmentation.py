"""Random crops and flips, done to a whole batch at once."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from prunelab.errors import PrunelabError

Augmentation: TypeAlias = Literal["none", "crop", "flip", "crop,flip"]


def augment(images: Tensor, augmentation: Augmentation, within: tuple[int, slice] | None = None) -> Tensor:
    """Augment a batch. For one rank's slice, `within` is (whole size, slice), so that each image gets the same draw."""
    if augmentation == "none":
        return images
    if images.ndim != 4:
        raise PrunelabError(f"Augmentation {augmentation!r} needs images. Use `--augment none` for this data.")
    count, _, height, width = images.shape
    whole, own = within or (count, slice(count))
    if "crop" in augmentation:
        margin = max(1, min(height, width) // 8)
        # (count, channels, top, left, height, width), as a view
        windows = pad(images, (margin,) * 4).unfold(2, height, 1).unfold(3, width, 1)
        top, left = torch.randint(2 * margin + 1, (2, whole), device=images.device)[:, own]
        images = windows[torch.arange(count, device=images.device), :, top, left]
    if "flip" in augmentation:
        mirrored = torch.rand(whole, 1, 1, 1, device=images.device)[own] < 0.5
        images = torch.where(mirrored, images.flip(3), images)
    return images
