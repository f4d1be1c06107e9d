"""Images or arrays without labels."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path

import torch

from prunelab.data.dataset import Data
from prunelab.data.image_files import EXTENSIONS, FolderStore, image_files
from prunelab.data.npz import read_npz
from prunelab.data.samples import Samples, Store
from prunelab.data.tables.several import is_folder
from prunelab.errors import PrunelabError

FILES_PER_CHUNK = 256


def unlabelled_images(path: Path) -> Iterator[tuple[Store, int, list[str | None]]]:
    """Yield chunks as (inputs, the first one's number from 1, each one's file if they come from a folder)."""
    if path.suffix.lower() == ".npz":
        data = read_npz(path, labelled=False)
        samples = data.test or data.main
        yield samples.store, 1, [None] * len(samples)
    elif path.suffix.lower() in EXTENSIONS:
        yield FolderStore(path.parent, [path.name]), 1, [None]
    elif path.is_dir() and (files := image_files(path, path)):
        for start in range(0, len(files), FILES_PER_CHUNK):
            chunk = files[start : start + FILES_PER_CHUNK]
            yield FolderStore(path, chunk), start + 1, list(chunk)
    else:
        raise PrunelabError(
            f"{path} is not a table, a capture, an image, an .npz file, or a folder of images or captures."
        )


def without_labels(source: object) -> Data | None:
    """Read a folder with images and no subfolders as unlabelled data. Return None for anything else."""
    if isinstance(source, str | PathLike) and is_folder(folder := Path(source).expanduser()):
        files = image_files(folder, folder)
        if files and not any("/" in file for file in files):
            samples = Samples.of(FolderStore(folder, files), torch.zeros(len(files), dtype=torch.long))
            reason = f"{folder} has no folders for classes."
            return Data(str(folder), "images", samples, labelled=False, no_classes=reason)
    return None
