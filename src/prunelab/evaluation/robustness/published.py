"""CIFAR-10-C and ImageNet-C (Hendrycks and Dietterich 2019) in their official layouts. Neither is loaded whole."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from prunelab.data import Data, Preprocessing, Samples
from prunelab.data.arrays import class_numbers
from prunelab.data.folders import read_folders
from prunelab.data.npz import mapped_array
from prunelab.errors import PrunelabError, listing

SEVERITIES = 5
CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)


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
            if name not in sets and place.is_dir() and (data := read_folders(place)):
                sets[name] = data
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
