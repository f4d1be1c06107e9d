"""Compiling exported C, and calling it."""

import ctypes
import subprocess

import numpy as np

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]


def compiled(folder, *flags, files=("model.c", "main.c"), out="program", compiler="cc"):
    command = [compiler, *STRICT, *flags, "-I", folder, *(folder / name for name in files), "-o", folder / out]
    done = subprocess.run([*command, *["-lm"] * ("-c" not in flags)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]
    return folder / out


class Library:
    def __init__(self, folder, classes, name="model"):
        self.library = ctypes.CDLL(compiled(folder, "-O2", "-shared", "-fPIC", files=["model.c"], out="model.so"))
        self._name, self._classes = name, classes

    def _call(self, function, *arguments):
        scores = np.full(self._classes, np.nan, np.float32)
        return getattr(self.library, f"{self._name}_{function}")(
            *arguments, ctypes.c_void_p(scores.ctypes.data)
        ), scores

    def predict(self, inputs):
        values = np.ascontiguousarray(inputs, np.float32)
        return self._call("predict", ctypes.c_void_p(values.ctypes.data))

    def predict_packet(self, frame):
        return self._call("predict_packet", frame, ctypes.c_size_t(len(frame)))

    def names(self, array, count):
        return [each.decode() for each in (ctypes.c_char_p * count).in_dll(self.library, f"{self._name}_{array}")]
