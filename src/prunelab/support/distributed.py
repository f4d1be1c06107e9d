"""One run on several processes, which `torchrun` starts.

Every rank runs the same code with the same seed, and holds the same model. The ranks share out batches and add up what
they find. Whatever could differ between them, such as a timing or a file, is left to rank 0. Outside `joined`, each
function here does what one process would.
"""

import atexit
import io
import os
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from itertools import zip_longest
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, distributed

from prunelab.support.console import collected_warnings, quietly
from prunelab.support.errors import PrunelabError, explained


def generator_states() -> dict[str, Any]:
    """Return the state of PyTorch's generators, and of Python's and NumPy's, which a Dataset's transforms may use."""
    kind, key, *rest = np.random.get_state()
    states = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": (kind, list(map(int, key)), *rest)}
    if torch.cuda.is_initialized():
        states |= {"cuda": torch.cuda.get_rng_state_all(), "current_gpu": torch.cuda.get_rng_state()}
    return states


def set_generator_states(states: dict[str, Any]) -> None:
    """Restore the states. The current GPU gets that of the saved current GPU, whose index may have been another."""
    torch.set_rng_state(states["torch"].cpu())
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if "current_gpu" in states:
        torch.cuda.set_rng_state_all(each.cpu() for each in states["cuda"][: torch.cuda.device_count()])
        torch.cuda.set_rng_state(states["current_gpu"].cpu())


# The others wait while rank 0 quantises or times. One that has died is noticed at once, by its closed connection.
TIMEOUT = timedelta(days=1)

_group: ContextVar["distributed.ProcessGroup | None"] = ContextVar("group", default=None)


def is_launched() -> bool:
    """Tell whether `torchrun` started this process beside others."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def current_group() -> "distributed.ProcessGroup | None":
    return _group.get()


def rank() -> int:
    group = _group.get()
    return 0 if group is None else group.rank()


def world_size() -> int:
    group = _group.get()
    return 1 if group is None else group.size()


@contextmanager
def joined(wanted: bool) -> Iterator[None]:
    """Make the processes work as one within this context, with output from rank 0 only. A lone one works alone."""
    with ExitStack() as stack:
        if wanted and (is_launched() or (distributed.is_available() and distributed.is_initialized())):
            stack.callback(_group.reset, _group.set(_own_group()))
            if rank():
                stack.enter_context(quietly())
                stack.enter_context(collected_warnings())
        yield


@contextmanager
def alone(wanted: bool = True) -> Iterator[None]:
    """Make each process do all of the work by itself within this context."""
    token = _group.set(None if wanted else _group.get())
    try:
        yield
    finally:
        _group.reset(token)


def own_device(device: torch.device) -> torch.device:
    """Return this rank's GPU for a CUDA device without an index, and make the GPU the current one."""
    if _group.get() is None or device.type != "cuda":
        return device
    if device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    torch.cuda.set_device(device)
    return device


@cache
def _own_group() -> "distributed.ProcessGroup":
    """Create a process group apart from any that the caller has, which may lack a backend for the CPU."""
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"
    with explained("The processes cannot reach each other", "Check torchrun's address, and GLOO_SOCKET_IFNAME."):
        if not distributed.is_initialized():
            distributed.init_process_group(backend)
            atexit.register(_leave)
        return cast("distributed.ProcessGroup", distributed.new_group(backend=backend, timeout=TIMEOUT))


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


# Collective operations, which exchange tensors and values. Every rank must make the same calls in the same order.

Value = TypeVar("Value")


def _explaining_lost_peers() -> AbstractContextManager[None]:
    return explained("Another process of this run has stopped", "The same command goes on from the last checkpoint.")


def all_reduce(tensor: Tensor) -> Tensor:
    """Return the sum of a tensor over the ranks. The tensor may be overwritten."""
    group = current_group()
    if group is not None:
        with _explaining_lost_peers():
            tensor = tensor.contiguous()
            distributed.all_reduce(tensor, group=group)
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
    group = current_group()
    for tensor in () if group is None else tensors:
        with _explaining_lost_peers():
            values = tensor.detach().contiguous()
            distributed.broadcast(values, 0, group)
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
