"""Where a cut model's weights were in the original."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from prunelab.structure.linear_ops import Owner


@dataclass(frozen=True)
class Origin:
    """A weight's `owner` in the original, which had `width` outputs.

    `channels` has the original output that each entry of the weight's first two axes feeds. Its second axis has
    length 1 unless the convolution is transposed.
    """

    owner: Owner
    width: int
    channels: Tensor

    @classmethod
    def of(cls, owner: Owner) -> "Origin":
        module, (first, second) = owner[0], getattr(*owner).shape[:2]
        if getattr(module, "transposed", False) is not True:
            return cls(owner, first, torch.arange(first)[:, None])
        groups = vars(module)["groups"]
        by_group = torch.arange(groups * second).view(groups, second)
        return cls(owner, groups * second, by_group.repeat_interleave(first // groups, 0))

    @property
    def outputs(self) -> Tensor:
        """The original's outputs that are kept."""
        outputs: Tensor = self.channels.unique()
        return outputs

    def narrowed(self, axis: int, kept: Tensor) -> "Origin":
        if axis > 1 or self.channels.shape[axis] == 1:
            return self
        return replace(self, channels=self.channels.index_select(axis, kept))
