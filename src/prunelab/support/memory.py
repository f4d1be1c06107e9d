"""Giving freed memory back between phases that each need much of it, and keeping it between training steps."""

import ctypes
import gc
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
# Only glibc has this.
_TRIM = getattr(_LIBC, "malloc_trim", None)
# From mallopt(3), each with the value that glibc has or reaches by itself.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
USUAL = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25, M_MMAP_MAX: 2**16}
# A collection walks all of PyTorch's objects, which takes longer than a small model's whole phase.
WORK_PER_COLLECTION = 10
_collect_after = 0.0


def return_freed_memory(cycles: bool = False) -> None:
    """Return freed pages to the system. glibc keeps those of tensors below 32 MB, and cannot use them for larger ones.

    With `cycles`, garbage is collected first. A graph or an ONNX conversion leaves large tensors in few objects, which
    do not set off a collection. Work that was brief has left little, and is not worth one.
    """
    global _collect_after
    started = time.process_time()
    if cycles and started >= _collect_after:
        gc.collect()
        _collect_after = started + WORK_PER_COLLECTION * (time.process_time() - started)
    if _TRIM:
        _TRIM(0)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Keep freed pages in the process. Otherwise the kernel clears new ones for each training step's activations."""
    _tune({M_TRIM_THRESHOLD: 2**31 - 1, M_MMAP_MAX: 0})
    try:
        yield
    finally:
        _tune(USUAL)
        return_freed_memory()


def _tune(settings: dict[int, int]) -> None:
    if _LIBC and _TRIM:
        for setting, value in settings.items():
            _LIBC.mallopt(setting, value)
