"""The IDX files of MNIST and its relatives, plain or gzipped."""

import gzip
import math
import re
from pathlib import Path

import numpy as np

from prunelab.data.arrays import image_samples
from prunelab.data.dataset import Data
from prunelab.data.samples import Samples
from prunelab.errors import PrunelabError, explained
from prunelab.unpacking import require_plausible

IMAGES = re.compile(r"(.*)images([-.])idx3-ubyte(\.gz)?")


def read_idx(path: Path) -> Data | None:
    """Read a folder with training and test files, or one file of images with its labels beside it."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    images = [file for file in files if IMAGES.fullmatch(file.name) and file.is_file()]
    if not images:
        return None
    test = [file for file in images if re.search("t10k|test", file.name)]
    train = [file for file in images if file not in test]
    if train and test:
        return Data(str(path), "images", _pair(train[0]), test=_pair(test[0]))
    return Data(str(path), "images", _pair(images[0]))


def _pair(images: Path) -> Samples:
    labels = images.with_name(IMAGES.sub(r"\1labels\2idx1-ubyte\3", images.name))
    if not labels.exists():
        raise PrunelabError(f"{images} has no labels. Put {labels.name} beside it.")
    return image_samples(_array(images, 3), _array(labels, 1).astype(np.int64), str(images))


def _array(file: Path, axes: int) -> np.ndarray:
    with (
        explained(f"Cannot read the IDX file {file}", "Download it again."),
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
