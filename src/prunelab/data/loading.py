"""From a path or a name to the reader that fits it."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from prunelab.data.cifar import read_cifar
from prunelab.data.dataset import Data, DataLike
from prunelab.data.folders import read_folders
from prunelab.data.idx import read_idx
from prunelab.data.in_memory import from_python
from prunelab.data.named import DOWNLOADS, downloaded, read_digits
from prunelab.data.npz import read_npz
from prunelab.errors import PrunelabError


def load_data(source: str | PathLike[str]) -> Data:
    """Read a data set from a path, or by name: digits, mnist, fashion-mnist, cifar10 or cifar100.

    >>> len(load_data("digits").test)
    360
    """
    path = Path(source).expanduser()
    if not path.exists():
        if source == "digits":
            return read_digits()
        if source not in DOWNLOADS:
            raise PrunelabError(f"There is no data at {path}. Give a path, or one of digits, {', '.join(DOWNLOADS)}.")
        path = downloaded(str(source))
    if path.is_dir():
        data = read_cifar(path) or read_idx(path) or read_folders(path)
    else:
        data = read_npz(path) if path.suffix.lower() == ".npz" else read_idx(path)
    if data is None:
        raise PrunelabError(
            f"{path} is not data that prunelab reads. Give an .npz file, the folder that holds CIFAR batches "
            "or IDX files, or a folder with one subfolder of images for each class."
        )
    return data


def as_data(data: DataLike, val: DataLike | None = None, test: DataLike | None = None) -> Data:
    """Any accepted form of data, with separate validation and test sets joined to it."""
    if isinstance(data, str | PathLike):
        data = load_data(data)
    joined = data if isinstance(data, Data) else from_python(data)
    if val is not None:
        other = as_data(val).labelled_as(joined.classes)
        joined = replace(joined, val=other.val or other.main)
    if test is not None:
        other = as_data(test).labelled_as(joined.classes)
        joined = replace(joined, test=other.test or other.main)
    return joined
