"""Images or arrays to classify, which need no labels."""

from collections.abc import Iterator
from pathlib import Path

from prunelab.data.folders import EXTENSIONS, FolderStore, image_files
from prunelab.data.npz import read_npz
from prunelab.data.samples import Store
from prunelab.errors import PrunelabError

FILES_PER_CHUNK = 256


def unlabelled_images(path: Path) -> Iterator[tuple[Store, int, list[str | None]]]:
    """(inputs, the number of the first from 1, each one's file if they come from a folder)"""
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
