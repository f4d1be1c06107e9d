"""Corrupted images (Hendrycks and Dietterich 2019): a user's own, and CIFAR-10-C and ImageNet-C as published.

The imagecorruptions package corrupts the user's own. Its severities were set for ImageNet's sizes, so results on small
images are not those of CIFAR-10-C. The published sets are read in their official layouts, and neither is loaded whole.
"""

import math
import warnings
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from prunelab.data import Data, Feed, Preprocessing, Samples
from prunelab.data.arrays import class_numbers, mapped_array
from prunelab.data.dataset import Store
from prunelab.data.image_files import read_folders
from prunelab.support.errors import PrunelabError, from_extra, listing

SEVERITIES = 5
CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
SMALLEST_SIDE = 32
# These two draw from generators of their own.
TAKE_A_SEED = ("impulse_noise", "glass_blur")
# A study measures many models on the same images, so small ones are corrupted once.
MOST_CACHED_BYTES = 3 * 32 * 32
MOST_CACHED_IMAGES = 30_000


def library() -> ModuleType:
    return from_extra("imagecorruptions", "corruptions")


def require_corruptible(feed: Feed) -> None:
    stored = feed.samples.store.read(feed.samples.rows[:1], feed.preprocessing)
    if stored.ndim != 4 or stored.shape[1] not in (1, 3):
        raise PrunelabError(
            f"The benchmark corruptions needs grey or colour images, not inputs of shape {tuple(stored.shape[1:])}."
        )
    if not feed.holds_pixels():
        raise PrunelabError(
            "The benchmark corruptions needs pixels, 8-bit or in 0..1, and these are normalised already. "
            "Pass the pixels, with preprocessing=ArrayPreprocessing(mean=..., std=...)."
        )
    library()


@dataclass(frozen=True)
class CorruptedStore:
    """Corrupted images. Each depends on its own pixels and the seed, and not on which others are read with it."""

    clean: Store
    corruption: str
    severity: int
    seed: int

    def read(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        stored = self.clean.read(rows, preprocessing).cpu()
        pixels = stored if stored.dtype == torch.uint8 else (255 * stored).round().clamp(0, 255).byte()
        make = _cached if pixels[0].numel() <= MOST_CACHED_BYTES else _corrupted
        images = pixels.permute(0, 2, 3, 1).numpy()
        made = [make(image.tobytes(), image.shape, self.corruption, self.severity, self.seed) for image in images]
        corrupted = torch.from_numpy(np.stack(made)).permute(0, 3, 1, 2).contiguous()
        return corrupted if stored.dtype == torch.uint8 else corrupted.to(stored.dtype) / 255

    def shape(self) -> tuple[int, ...]:
        return self.clean.shape()

    def digest(self) -> bytes:
        return self.clean.digest() + f"{self.corruption} {self.severity} {self.seed}".encode()


def _corrupted(pixels: bytes, shape: tuple[int, ...], corruption: str, severity: int, seed: int) -> np.ndarray:
    """Corrupt one image. One too small for the library is enlarged by a whole factor, and averaged back afterwards."""
    height, width, channels = shape
    factor = math.ceil(SMALLEST_SIDE / min(height, width))
    image = np.frombuffer(pixels, np.uint8).reshape(shape).repeat(factor, 0).repeat(factor, 1)
    own_seed = zlib.crc32(corruption.encode() + pixels, seed)
    np.random.seed(own_seed)
    with warnings.catch_warnings(action="ignore"):
        settings = {"seed": own_seed} if corruption in TAKE_A_SEED else {}
        made = library().corrupt(image, severity, corruption, **settings)
    blocks = made.reshape(height, factor, width, factor, channels, -1)
    result: np.ndarray = blocks.mean((1, 3, 5)).round().astype(np.uint8)
    return result


_cached = lru_cache(MOST_CACHED_IMAGES)(_corrupted)


@dataclass(frozen=True)
class MappedStore:
    """A memory-mapped array of `images`, as (count, height, width, channels)."""

    images: np.ndarray

    def read(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(self.images[rows.numpy()].transpose(0, 3, 1, 2)))

    def shape(self) -> tuple[int, ...]:
        return (self.images.shape[3], *self.images.shape[1:3])

    def digest(self) -> bytes:
        return repr(self.images.shape).encode()


def read_cifar_c(folder: Path, severity: int) -> dict[str, Data]:
    files = {name: folder / f"{name}.npy" for name in (*CORRUPTIONS, "labels")}
    _require_all(folder, [file.name for file in files.values() if not file.is_file()], "cifar-c")
    labels = class_numbers(np.array(mapped_array(files.pop("labels"))), str(folder))
    sets = {}
    for name, file in files.items():
        images = mapped_array(file)
        count, rest = divmod(len(images), SEVERITIES)
        if images.ndim != 4 or images.dtype != np.uint8 or rest or len(labels) not in (count, len(images)):
            raise PrunelabError(
                f"{file} has shape {images.shape} and type {images.dtype}, with {len(labels):,} labels. cifar-c needs "
                f"8-bit images, channels last, in {SEVERITIES} equal runs of rising severity, and a label for each."
            )
        run = slice((severity - 1) * count, severity * count)
        samples = Samples.of(MappedStore(images[run]), labels if len(labels) == count else labels[run])
        sets[name] = Data(str(file), "images", samples)
    return sets


def read_imagenet_c(folder: Path, severity: int) -> dict[str, Data]:
    """Open each corruption's folder, which may also lie one level down, in a folder for each official archive."""
    sets = {}
    for name in CORRUPTIONS:
        for place in (folder / name / str(severity), *folder.glob(f"*/{name}/{severity}")):
            data = read_folders(place) if place.is_dir() else None
            if data:
                sets[name] = data
                break
    _require_all(folder, [f"{name}/{severity}" for name in CORRUPTIONS if name not in sets], "imagenet-c")
    return sets


def _require_all(folder: Path, missing: list[str], benchmark: str) -> None:
    if not folder.is_dir():
        raise PrunelabError(f"There is no folder {folder} for the benchmark {benchmark}.")
    if missing:
        raise PrunelabError(
            f"{folder} lacks {listing(missing)}. {benchmark} is the mean of all {len(CORRUPTIONS)} standard "
            "corruptions, so none can be left out."
        )
