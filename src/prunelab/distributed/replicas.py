"""Keeping the ranks' copies of a model the same."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, distributed

from prunelab.distributed.collectives import all_reduce, connected, from_rank_zero
from prunelab.distributed.group import current_group
from prunelab.generators import generator_states, set_generator_states


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Give each tensor rank 0's values, in place."""
    for tensor in tensors if (group := current_group()) is not None else ():
        with connected():
            distributed.broadcast(values := tensor.detach().contiguous(), 0, group)
        tensor.detach().copy_(values)


def broadcast_generators() -> None:
    """Ranks that read other samples draw other counts of random numbers, and must still shuffle alike afterwards."""
    if current_group() is not None:
        set_generator_states(from_rank_zero(generator_states()))


def average(tensors: Sequence[Tensor], samples: int) -> None:
    """Turn means over this rank's `samples` into means over all ranks' samples, in place and in one exchange."""
    if current_group() is None or not tensors:
        return
    parts = [tensor.detach().reshape(-1).float() for tensor in tensors]
    sums = all_reduce(torch.cat([*parts, parts[0].new_ones(1)]).mul_(samples))
    for tensor, mean in zip(tensors, (sums[:-1] / sums[-1]).split(list(map(len, parts))), strict=True):
        tensor.detach().copy_(mean.view(tensor.shape))
