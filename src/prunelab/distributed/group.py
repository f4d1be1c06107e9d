"""The process group of a run."""

import atexit
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import cast

import torch
from torch import distributed

from prunelab.console import collected_warnings, quietly
from prunelab.errors import explained

# The others wait while rank 0 quantises or times. One that has died is noticed at once, by its closed connection.
TIMEOUT = timedelta(days=1)

_group: ContextVar["distributed.ProcessGroup | None"] = ContextVar("group", default=None)


def is_launched() -> bool:
    """Tell whether `torchrun` started this process beside others."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def current_group() -> "distributed.ProcessGroup | None":
    return _group.get()


def rank() -> int:
    return 0 if (group := _group.get()) is None else group.rank()


def world_size() -> int:
    return 1 if (group := _group.get()) is None else group.size()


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
