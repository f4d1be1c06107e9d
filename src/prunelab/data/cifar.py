"""CIFAR-10 and CIFAR-100, in the binary and the Python layout."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from prunelab.data.arrays import image_samples
from prunelab.data.dataset import Data
from prunelab.data.samples import Samples
from prunelab.errors import PrunelabError, explained

PIXELS = 3 * 32 * 32
AGAIN = "Download it again."


def read_cifar(folder: Path) -> Data | None:
    if batches := sorted(folder.glob("data_batch_?.bin")) or sorted(folder.glob("data_batch_?")):
        suffix = batches[0].suffix
        train = [folder / f"data_batch_{i}{suffix}" for i in range(1, int(batches[-1].stem[-1]) + 1)]
        test = folder / f"test_batch{suffix}"
        names, label_bytes = folder / ("batches.meta.txt" if suffix else "batches.meta"), 1
    elif (folder / "train.bin").is_file():
        train, test = [folder / "train.bin"], folder / "test.bin"
        names, label_bytes = folder / "fine_label_names.txt", 2
    elif (folder / "train").is_file():
        train, test = [folder / "train"], folder / "test"
        names, label_bytes = folder / "meta", 2
    else:
        return None
    classes = _class_names(names) if names.exists() else None
    parts = _read(train, label_bytes), _read([test], label_bytes)
    if classes and max(int(part.labels.max()) for part in parts) >= len(classes):
        raise PrunelabError(f"{folder} has labels beyond the {len(classes)} names in {names.name}. {AGAIN}")
    return Data(str(folder), "images", parts[0], test=parts[1], classes=classes)


def _read(files: list[Path], label_bytes: int) -> Samples:
    pixels, labels = [], []
    for file in files:
        with explained(f"Cannot read the CIFAR batch {file}", AGAIN):
            if file.suffix == ".bin":
                size, record = file.stat().st_size, label_bytes + PIXELS
                if size == 0 or size % record:
                    raise ValueError(f"it is truncated; {size:,} bytes are not whole records of {record:,}")
                records = np.fromfile(file, np.uint8).reshape(-1, record)
                images, numbers = records[:, label_bytes:], records[:, label_bytes - 1]
            else:
                batch = _unpickle(file)
                images, numbers = batch["data"].array, batch["labels" if label_bytes == 1 else "fine_labels"]
            pixels.append(images.reshape(-1, 3, 32, 32))
            labels.append(np.asarray(numbers, np.int64))
    return image_samples(np.concatenate(pixels), np.concatenate(labels), str(files[0]))


def _class_names(file: Path) -> tuple[str, ...]:
    with explained(f"Cannot read the class names in {file}", AGAIN):
        if file.suffix == ".txt":
            return tuple(file.read_text("utf-8-sig").split())
        meta = _unpickle(file)
        return tuple(_text(name) for name in meta.get("label_names") or meta["fine_label_names"])


def _text(value: bytes | str) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value


def _unpickle(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return {_text(key): value for key, value in _BatchUnpickler(stream, encoding="bytes").load().items()}


class _PickledDtype:
    def __init__(self, code: bytes | str, *flags: object) -> None:
        if _text(code) != "u1":
            raise pickle.UnpicklingError(f"it holds an array of {_text(code)!r}, not of 8-bit pixels")

    def __setstate__(self, state: object) -> None:
        """Byte order means nothing for single bytes."""


class _PickledArray:
    """Stands in for NumPy's constructors, which would allocate whatever shape the file claims."""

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
    """Imports nothing: the few names that a batch uses resolve to the stand-ins above."""

    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case "numpy", "_reconstruct" | "ndarray":
                return _PickledArray
            case "numpy", "_frombuffer":
                return _PickledArray.from_buffer
            case "numpy", "dtype":
                return _PickledDtype
            case "_codecs", "encode":
                return lambda text, encoding: text.encode("latin1")
            case "__builtin__" | "builtins", "bytes":
                return lambda: b""
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which no CIFAR batch does")
