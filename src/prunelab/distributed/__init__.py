"""One run on several processes, which `torchrun` starts.

Every rank runs the same code with the same seed, and holds the same model. The ranks share out batches and add up what
they find. Whatever could differ between them, such as a timing or a file, is left to rank 0. Outside `joined`, each
function here does what one process would.
"""

from prunelab.distributed.collectives import (
    all_gather,
    all_reduce,
    average,
    broadcast,
    broadcast_generators,
    from_rank_zero,
    on_rank_zero,
    only_on_rank_zero,
)
from prunelab.distributed.group import alone, is_launched, joined, own_device, rank, world_size
from prunelab.distributed.sharing import in_order, seeded_share, share_of, slice_of

__all__ = [
    "all_gather",
    "all_reduce",
    "alone",
    "average",
    "broadcast",
    "broadcast_generators",
    "from_rank_zero",
    "in_order",
    "is_launched",
    "joined",
    "on_rank_zero",
    "only_on_rank_zero",
    "own_device",
    "rank",
    "seeded_share",
    "share_of",
    "slice_of",
    "world_size",
]
