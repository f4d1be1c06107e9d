"""Published data sets: CIFAR's layouts, MNIST's IDX files, and the sets that are known by name."""

import gzip
import io
import math
import pickle
import pickletools
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from prunelab.data.arrays import image_samples
from prunelab.data.dataset import Data, Samples
from prunelab.data.splitting import hold_out
from prunelab.support.console import note
from prunelab.support.errors import PrunelabError, explained
from prunelab.support.files import cache_folder, locked, require_plausible, scratch_folder

LONGEST_NAME = 256
CIFAR_PIXELS = 3 * 32 * 32
AGAIN = "Download it again."
IDX_IMAGES = re.compile(r"(.*)images([-.])idx3-ubyte(\.gz)?")
DOWNLOADS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}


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


def read_cifar(folder: Path) -> Data | None:
    batches = sorted(folder.glob("data_batch_?.bin")) or sorted(folder.glob("data_batch_?"))
    # A record of CIFAR-100 begins with two labels, the coarse and the fine one.
    label_bytes = 1 if batches else 2
    if batches:
        suffix = batches[0].suffix
        train = [folder / f"data_batch_{i}{suffix}" for i in range(1, int(batches[-1].stem[-1]) + 1)]
        test = folder / f"test_batch{suffix}"
        names = folder / ("batches.meta.txt" if suffix else "batches.meta")
    elif (folder / "train.bin").is_file():
        train, test = [folder / "train.bin"], folder / "test.bin"
        names = folder / "fine_label_names.txt"
    elif (folder / "train").is_file():
        train, test = [folder / "train"], folder / "test"
        names = folder / "meta"
    else:
        return None
    classes = _class_names(names) if names.exists() else None
    parts = _cifar_samples(train, label_bytes), _cifar_samples([test], label_bytes)
    if classes and max(int(part.labels.max()) for part in parts) >= len(classes):
        raise PrunelabError(f"{folder} has labels beyond the {len(classes)} names in {names.name}. {AGAIN}")
    return Data(str(folder), "images", parts[0], test=parts[1], classes=classes)


def _cifar_samples(files: list[Path], label_bytes: int) -> Samples:
    pixels, labels = [], []
    for file in files:
        with explained(f"Cannot read the CIFAR batch {file}", AGAIN):
            if file.suffix == ".bin":
                size = file.stat().st_size
                record = label_bytes + CIFAR_PIXELS
                if size == 0 or size % record:
                    raise ValueError(f"it is truncated; {size:,} bytes are not whole records of {record:,}")
                records = np.fromfile(file, np.uint8).reshape(-1, record)
                images, numbers = records[:, label_bytes:], records[:, label_bytes - 1]
            else:
                batch = unpickle(file)
                images = batch["data"].array
                numbers = batch["labels" if label_bytes == 1 else "fine_labels"]
            pixels.append(images.reshape(-1, 3, 32, 32))
            labels.append(np.fromiter(numbers, np.int64))
    return image_samples(np.concatenate(pixels), np.concatenate(labels), str(files[0]))


def _class_names(file: Path) -> tuple[str, ...]:
    with explained(f"Cannot read the class names in {file}", AGAIN):
        if file.suffix == ".txt":
            return tuple(file.read_text("utf-8-sig").split())
        meta = unpickle(file)
        return tuple(text_of(name) for name in meta.get("label_names") or meta["fine_label_names"])


def read_idx(path: Path) -> Data | None:
    """Read a folder with training and test files, or one file of images with its labels beside it."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    images = [file for file in files if IDX_IMAGES.fullmatch(file.name) and file.is_file()]
    if not images:
        return None
    test = [file for file in images if re.search("t10k|test", file.name)]
    train = [file for file in images if file not in test]
    if train and test:
        return Data(str(path), "images", _idx_samples(train[0]), test=_idx_samples(test[0]))
    return Data(str(path), "images", _idx_samples(images[0]))


def _idx_samples(images: Path) -> Samples:
    labels = images.with_name(IDX_IMAGES.sub(r"\1labels\2idx1-ubyte\3", images.name))
    if not labels.exists():
        raise PrunelabError(f"{images} has no labels. Put {labels.name} beside it.")
    return image_samples(_idx_array(images, 3), _idx_array(labels, 1).astype(np.int64), str(images))


def _idx_array(file: Path, axes: int) -> np.ndarray:
    with (
        explained(f"Cannot read the IDX file {file}", AGAIN),
        (gzip.open if file.suffix == ".gz" else open)(file, "rb") as stream,
    ):
        if stream.read(4) != bytes([0, 0, 0x08, axes]):
            raise ValueError(f"it does not start as an array of bytes with {axes} axes does")
        shape = np.frombuffer(stream.read(4 * axes), ">u4", axes).tolist()
        require_plausible(file, math.prod(shape))
        values = np.frombuffer(stream.read(math.prod(shape) + 1), np.uint8)
        if len(values) != math.prod(shape):
            raise ValueError(f"it is truncated or damaged, with {len(values):,} of {math.prod(shape):,} bytes")
        return values.reshape(shape)


def read_digits() -> Data:
    """Read Alpaydin and Kaynak's 8 x 8 digits, which ship inside scikit-learn, with a fixed test split."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    data = Data("digits", "images", image_samples((digits.images * 255 / 16).round(), digits.target, "digits"))
    train, test = hold_out(data.main, 360, seed=0)
    return replace(data, main=train, test=test, classes=tuple("0123456789"))


def downloaded(name: str) -> Path:
    """Return a named set's folder, and download it if need be. torchvision only supplies addresses and checksums."""
    folder = cache_folder() / name
    if folder.exists():
        return folder
    remedy = "Download it yourself and give its folder as the data."
    # Several processes may want it at once.
    with explained(f"Cannot download {name}", remedy), locked(folder.with_name(f".{name}.lock"), folder, wait=True):
        if not folder.exists():
            _download(name, folder)
    return folder


def _download(name: str, folder: Path) -> None:
    from torchvision import datasets

    source = getattr(datasets, DOWNLOADS[name])
    note(f"Downloading {name} to {folder}")
    with scratch_folder(folder.parent) as scratch:
        if hasattr(source, "resources"):
            files = Path(scratch, name)
            for file, checksum in source.resources:
                datasets.utils.download_url(source.mirrors[0] + file, files, file, checksum)
        else:
            datasets.utils.download_and_extract_archive(source.url, scratch, md5=source.tgz_md5)
            files = Path(scratch, source.base_folder)
        shutil.move(files, folder)
