"""Work that the tests would repeat thousands of times, and that none of them is about."""

import gc
import sys
from functools import cache

import torch._export.utils
from torch.onnx._internal.exporter._registration import ONNXRegistry

from prunelab.methods.auto import cutting
from prunelab.support import memory
from prunelab.targets import timing
from prunelab.training import allowance

LONGEST_TIMING = 0.05


def apply():
    """Change this process for good."""
    # `auto` trains only when a test says for how long, or uses the fixture `default_steps`.
    allowance.DEFAULT_SECONDS = 0
    # It takes the plan that its estimates give, unless a test sets the option `plans`.
    cutting.MOST_PLANS = 1
    # No test asserts how long something really takes.
    in_turns = timing._in_turns
    timing._in_turns = lambda models, seconds: in_turns(models, min(seconds, LONGEST_TIMING))
    # PyTorch lists its operations anew for each export, which is three quarters of a small one's time.
    torch._export.utils._materialize_cpp_cia_ops = once_per_import(torch._export.utils._materialize_cpp_cia_ops)
    ONNXRegistry.from_torchlib = staticmethod(once_per_import(ONNXRegistry.from_torchlib))
    # Tracing makes many short-lived objects.
    gc.set_threshold(100_000)
    # Pages that went back to the system would have to be cleared for the next test.
    memory._tune({memory.M_TRIM_THRESHOLD: 2**30, memory.M_MMAP_THRESHOLD: 2**25})
    memory._TRIM = None


def once_per_import(function):
    """Keep a function's result until another module is imported, which may define operations."""
    kept = cache(lambda module_count, **settings: function(**settings))
    return lambda **settings: kept(len(sys.modules), **settings)


def with_stack_room(function):
    """Call a function with a megabyte of the interpreter's stack to spare.

    CPython maps its stack in pieces of 16 KB, and unmaps each on the way back. Tracing recurses deeply, and spends a
    tenth of its time on those page faults. A frame of over 1 MB gets a piece of 2 MB, whose rest the callees use.
    """
    return function()


with_stack_room.__code__ = with_stack_room.__code__.replace(co_stacksize=2**17)
