"""A layer that passes on only some of its inputs."""

import torch
from torch import Tensor, nn


class SelectInputs(nn.Module):
    """A layer that keeps the positions `indices` of its input's last axis.

    >>> SelectInputs(torch.tensor([0, 2]))(torch.tensor([[5.0, 6.0, 7.0]])).tolist()
    [[5.0, 7.0]]
    """

    indices: Tensor

    def __init__(self, indices: Tensor) -> None:
        super().__init__()
        # Not in the state dict: the edit stores the indices, and has checked them.
        self.register_buffer("indices", indices, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.index_select(x, -1, self.indices)

    def extra_repr(self) -> str:
        return f"kept={len(self.indices)}"
