"""Data sets that are known by name: the embedded digits, and those that download to a cache."""

import shutil
from dataclasses import replace
from pathlib import Path

from prunelab.console import note
from prunelab.data.arrays import image_samples
from prunelab.data.dataset import Data
from prunelab.data.splitting import hold_out
from prunelab.errors import explained
from prunelab.files import cache_folder, locked
from prunelab.scratch import scratch_folder

DOWNLOADS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}


def read_digits() -> Data:
    """Read Alpaydin and Kaynak's 8 x 8 digits, which ship inside scikit-learn, with a fixed test split."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    data = Data("digits", "images", image_samples((digits.images * 255 / 16).round(), digits.target, "digits"))
    train, test = hold_out(data.main, 360, seed=0)
    return replace(data, main=train, test=test, classes=tuple("0123456789"))


def downloaded(name: str) -> Path:
    """Return a named set's folder, and download it if need be. torchvision only supplies addresses and checksums."""
    if (folder := cache_folder() / name).exists():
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
