"""Collective operations, which exchange tensors and values. Every rank must make the same calls in the same order."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed

from prunelab.distributed.group import alone, current_group, rank, world_size
from prunelab.errors import PrunelabError, explained
from prunelab.generators import generator_states, set_generator_states

Value = TypeVar("Value")


def _explaining_lost_peers() -> AbstractContextManager[None]:
    return explained("Another process of this run has stopped", "The same command goes on from the last checkpoint.")


def all_reduce(tensor: Tensor) -> Tensor:
    """Return the sum of a tensor over the ranks. The tensor may be overwritten."""
    if (group := current_group()) is not None:
        with _explaining_lost_peers():
            distributed.all_reduce(tensor := tensor.contiguous(), group=group)
    return tensor


def all_gather(value: Value) -> list[Value]:
    """Return each rank's value, in the order of the ranks."""
    if current_group() is None:
        return [value]
    return [_broadcast_object(source, value) for source in range(world_size())]


def from_rank_zero(value: Value) -> Value:
    """Return rank 0's value on every rank, for where their own may differ by rounding."""
    return value if current_group() is None else _broadcast_object(0, value)


def on_rank_zero(compute: Callable[[], Value]) -> Value:
    """Compute on rank 0 while the others wait. All get its result or its refusal, and its generators' states."""
    if current_group() is None:
        return compute()
    # A barrier: a timing must not start while another process on this machine still works.
    all_reduce(torch.zeros(1))
    value, refusal = None, None
    if not rank():
        try:
            with alone():
                value = compute()
        except PrunelabError as error:
            refusal = error
    value, refusal, states = from_rank_zero((value, refusal, generator_states()))
    set_generator_states(states)
    if refusal:
        raise refusal
    return cast(Value, value)


@contextmanager
def only_on_rank_zero(context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Enter a context, such as a folder's lock, on rank 0 only. If it is refused, every rank raises."""
    with ExitStack() as stack:

        def enter() -> None:
            stack.enter_context(context())

        on_rank_zero(enter)
        yield


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Give each tensor rank 0's values, in place."""
    for tensor in () if (group := current_group()) is None else tensors:
        with _explaining_lost_peers():
            distributed.broadcast(values := tensor.detach().contiguous(), 0, group)
        tensor.detach().copy_(values)


def broadcast_generators() -> None:
    """Copy rank 0's generator states. Ranks that drew other counts of random numbers must still shuffle alike."""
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


def _broadcast_object(source: int, value: Value) -> Value:
    """Broadcast a value as a pickle, as `torch.distributed` does, but put a GPU's tensors on this rank's GPU."""
    stream, group, is_own = io.BytesIO(), current_group(), rank() == source
    if is_own:
        torch.save(value, stream)
    length = torch.tensor(stream.tell())
    with _explaining_lost_peers():
        distributed.broadcast(length, source, group)
        buffer = stream.getbuffer() if is_own else bytearray(int(length))
        distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source, group)
    if is_own:
        return value

    def located(storage: Any, place: str) -> Any:
        return storage.cuda() if place.startswith("cuda") else storage

    return cast(Value, torch.load(io.BytesIO(buffer), located, weights_only=False))
