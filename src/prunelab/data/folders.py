"""One folder of images for each class. Files are decoded a batch at a time."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch import Tensor

from prunelab.data.dataset import Data
from prunelab.data.preprocessing import ArrayPreprocessing, Preprocessing
from prunelab.data.samples import Samples
from prunelab.errors import PrunelabError, explained

EXTENSIONS = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".gif"}
PARTS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
USUAL_SIDE = 224


@dataclass(frozen=True)
class FolderStore:
    root: Path
    files: list[str]

    def read(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        assert isinstance(preprocessing, ArrayPreprocessing)
        shape = preprocessing.shape or self.shape()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            paths = [self.root / self.files[row] for row in rows.tolist()]
            return torch.stack(list(pool.map(lambda path: _decode(path, shape, preprocessing), paths)))

    def shape(self) -> tuple[int, ...]:
        """The images' own size if a spread of them agree on one that is small, else the usual 224."""
        images = [_open(self.root / file) for file in self.files[:: max(1, len(self.files) // 8)]]
        channels = 1 if all(image.mode in ("1", "L", "LA", "I;16") for image in images) else 3
        width, height = images[0].size
        if any(image.size != (width, height) for image in images) or max(width, height) > USUAL_SIDE:
            width = height = USUAL_SIDE
        return channels, height, width

    def digest(self) -> bytes:
        return hashlib.sha256("\0".join(self.files).encode(errors="surrogateescape")).digest()


def read_folders(root: Path) -> Data | None:
    # A folder called "train" that holds images, and no folders, is a class.
    named = (child for child in _subfolders(root) if child.name.lower() in PARTS and _subfolders(child))
    roots = {PARTS[child.name.lower()]: child for child in named}
    found = {part: _images_by_class(folder) for part, folder in (roots or {"train": root}).items()}
    found = {part: found[part] for part in ("train", "val", "test") if found.get(part)}
    if not found:
        return None
    classes = _class_list(sorted({name for images in found.values() for name in images}), root)
    number = {name: i for i, name in enumerate(classes)}

    def samples(part: str) -> Samples:
        files = [file for group in found[part].values() for file in group]
        labels = [number[name] for name, group in found[part].items() for _ in group]
        return Samples.of(FolderStore(roots.get(part, root), files), torch.tensor(labels))

    main, *held = (samples(part) for part in found)
    val = held[0] if len(held) == 2 else None
    return Data(str(root), "images", main, val, held[-1] if held else None, classes)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "__MACOSX")))


def _images_by_class(folder: Path) -> dict[str, list[str]]:
    found = {}
    for child in _subfolders(folder):
        if files := image_files(child, folder):
            found[child.name] = files
    return found


def image_files(folder: Path, root: Path) -> list[str]:
    """The images below `folder` that are not hidden, as paths from `root`."""
    files = (file.relative_to(root) for file in folder.rglob("*") if file.suffix.lower() in EXTENSIONS)
    return sorted(file.as_posix() for file in files if not any(part.startswith(".") for part in file.parts))


def _class_list(names: list[str], root: Path) -> tuple[str, ...]:
    """All of ImageNet's classes if the folders carry its WordNet ids, so that the indices are its own."""
    if all(re.fullmatch(r"n\d{8}", name) for name in names):
        from timm.data import ImageNetInfo

        imagenet = tuple(ImageNetInfo("imagenet-1k").label_names())
        if set(names) <= set(imagenet):
            return imagenet
        if len(set(names) & set(imagenet)) > 0.9 * len(names):
            stranger = min(set(names) - set(imagenet))
            raise PrunelabError(f"{root} has ImageNet's classes, but {stranger} is not one of them. Remove it.")
    return tuple(names)


def _open(path: Path) -> Image.Image:
    with explained(f"Cannot read the image {path}", "Remove or replace it."), Image.open(path) as image:
        return ImageOps.exif_transpose(image)


def _decode(path: Path, shape: tuple[int, ...], preprocessing: ArrayPreprocessing) -> Tensor:
    from torchvision.transforms import functional

    if len(shape) != 3 or shape[0] not in (1, 3):
        raise PrunelabError(f"The model takes inputs of shape {shape}, which images such as {path} are not.")
    channels, height, width = shape
    image = _open(path)
    if image.mode == "I;16":
        image = image.point(lambda value: value / 257)
    image = image.convert("L" if channels == 1 else "RGB")
    tall, wide = int(height / preprocessing.crop), int(width / preprocessing.crop)
    if image.width * tall >= image.height * wide:
        size = image.width * tall // image.height, tall
    else:
        size = wide, image.height * wide // image.width
    image = image.resize(size, Image.Resampling[preprocessing.interpolation.upper()])
    pixels: Tensor = functional.pil_to_tensor(functional.center_crop(image, [height, width]))
    return pixels
