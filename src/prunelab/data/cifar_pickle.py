"""The pickles of CIFAR's Python layout, read without importing anything or allocating more than the file holds."""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any

import numpy as np

LONGEST_NAME = 256


def text_of(value: bytes | str) -> str:
    if not isinstance(value, bytes | str) or len(value) > LONGEST_NAME:
        raise pickle.UnpicklingError("it has something else where a name belongs")
    return value.decode("latin1") if isinstance(value, bytes) else value


def unpickle(file: Path) -> dict[str, Any]:
    content = file.read_bytes()
    # This pass checks every length against the file. The unpickler would also make room for any index of its memo.
    for operation, argument, _ in pickletools.genops(content):
        if operation.name.endswith("PUT") and (argument or 0) > len(content):
            raise pickle.UnpicklingError(
                f"it claims {argument:,} objects, which is past the limit of one for each byte"
            )
    return {text_of(key): value for key, value in _BatchUnpickler(content).load().items()}


class _PickledDtype:
    def __init__(self, code: bytes | str, *flags: object) -> None:
        if text_of(code) != "u1":
            raise pickle.UnpicklingError(f"it holds an array of {text_of(code)!r}, not of 8-bit pixels")

    def __setstate__(self, state: object) -> None:
        """Ignore the byte order, which means nothing for single bytes."""


class _PickledArray:
    """A substitute for NumPy's constructors, which would allocate whatever shape the file claims."""

    def __init__(self, *placeholder: object) -> None:
        self.array = np.empty(0, np.uint8)

    def __setstate__(self, state: tuple[int, tuple[int, ...], object, bool, bytes]) -> None:
        _, shape, _, fortran, content = state
        self.array = np.frombuffer(content, np.uint8).reshape(shape, order="F" if fortran else "C")

    @classmethod
    def from_buffer(cls, content: bytes, dtype: object, shape: tuple[int, ...], order: str) -> "_PickledArray":
        pickled = cls()
        pickled.__setstate__((1, shape, dtype, order == "F", content))
        return pickled


class _BatchUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing: the few names that a CIFAR batch uses resolve to the substitutes above."""

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content), encoding="bytes")
        self._room = len(content)

    def _encode(self, text: str, encoding: str) -> bytes:
        self._room -= len(text)
        if self._room < 0:
            raise pickle.UnpicklingError("it makes more bytes than it holds, which is the limit")
        return text.encode("latin1")

    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case "numpy", "_reconstruct" | "ndarray":
                return _PickledArray
            case "numpy", "_frombuffer":
                return _PickledArray.from_buffer
            case "numpy", "dtype":
                return _PickledDtype
            case "_codecs", "encode":
                return lambda text, encoding: self._encode(text, encoding)
            case "__builtin__" | "builtins", "bytes":
                return lambda: b""
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which no CIFAR batch does")
