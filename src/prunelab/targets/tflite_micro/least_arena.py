"""A script that prints the least arena, from the size given, in which the interpreter starts with the model on stdin.

The interpreter plans its memory in the arena too, so what it reports may not be enough. In one that is too small it
can crash, so each try is a process of its own.
"""

import os
import resource
import sys
from bisect import bisect_left
from importlib import import_module


def least_arena(content: bytes, sizes: range) -> int:
    interpreter = import_module("tflite_micro.python.tflite_micro.runtime").Interpreter
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def starts(size: int) -> bool:
        child = os.fork()
        if child:
            return os.waitpid(child, 0)[1] == 0
        try:
            interpreter.from_bytes(content, arena_size=size)
            os._exit(0)
        finally:
            os._exit(1)

    return sizes[0] if starts(sizes[0]) else sizes[bisect_left(sizes, True, key=starts)]


if __name__ == "__main__":
    print(least_arena(sys.stdin.buffer.read(), range(*map(int, sys.argv[1:]))))
