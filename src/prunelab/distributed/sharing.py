"""Which samples and batches fall to this rank."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import TypeVar

import torch

from prunelab.distributed.collectives import all_gather
from prunelab.distributed.group import rank, world_size

Item = TypeVar("Item")


def slice_of(samples: int) -> slice:
    """Return this rank's part of one batch. Each takes all of a batch that would leave BatchNorm a lone sample."""
    if samples < 2 * world_size():
        return slice(samples)
    return slice(samples * rank() // world_size(), samples * (rank() + 1) // world_size())


def share_of(batches: Sequence[Item]) -> Sequence[Item]:
    """Return this rank's batches, when they are dealt out in turn."""
    return batches[rank() :: world_size()]


def in_order(results: list[Item]) -> list[Item]:
    """Gather the results for each rank's `share_of` the batches, and return them all in the order of the batches."""
    return [each for turn in zip_longest(*all_gather(results)) for each in turn if each is not None]


@contextmanager
def seeded_share(batches: int, salt: int = 0) -> Iterator[Iterator[int]]:
    """Yield the indices of this rank's batches, seeded so that each draws the same numbers on whichever rank.

    The seeds depend on `salt` and on the generator's state, which is restored afterwards.
    """
    seed = zlib.crc32(torch.get_rng_state().numpy().tobytes(), salt)

    def numbers() -> Iterator[int]:
        for number in share_of(range(batches)):
            torch.manual_seed(seed + number)
            yield number

    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        yield numbers()
