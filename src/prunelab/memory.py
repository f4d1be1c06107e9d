"""Keeping the peak of memory down between phases that each need much of it."""

import ctypes
import gc
import sys

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def return_freed_memory(cycles: bool = False) -> None:
    """glibc keeps the pages of freed tensors below 32 MB, and cannot use them for larger ones.

    With `cycles`, garbage is collected first. A graph or an ONNX conversion leaves large tensors in few objects, which
    do not set off a collection.
    """
    if cycles:
        gc.collect()
    if _TRIM:
        _TRIM(0)
