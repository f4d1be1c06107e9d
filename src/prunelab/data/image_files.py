"""Image files, which are decoded a batch at a time."""

import hashlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch import Tensor

from prunelab.console import warn
from prunelab.data.preprocessing import ArrayPreprocessing, Preprocessing
from prunelab.errors import PrunelabError, explained, listing

JPEG_EXTENSIONS = {".jpg", ".jpeg", ".jpe", ".jfif"}
EXTENSIONS = JPEG_EXTENSIONS | {".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".gif", ".avif"}
NOT_READ = {".heic", ".heif", ".jxl", ".svg", ".dng", ".cr2", ".nef", ".arw"}
USUAL_SIDE = 224
MOST_FILES_CHECKED = 100_000
MOST_SCALED_PIXELS = 2**27
MOST_KEPT_BYTES = 2**29


@dataclass(frozen=True)
class FolderStore:
    root: Path
    files: list[str]
    cached_decode: Callable[..., Tensor] | None = field(default=None, compare=False, repr=False)

    def read(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        assert isinstance(preprocessing, ArrayPreprocessing)
        shape, decode = preprocessing.shape or self.shape(), self.cached_decode or _decode
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            paths = [self.root / self.files[row] for row in rows.tolist()]
            return torch.stack(list(pool.map(lambda path: decode(path, shape, preprocessing), paths)))

    def cached(self, shape: tuple[int, ...]) -> "FolderStore":
        """Return the store with an LRU cache of decoded images, none of which is larger than `shape`."""
        return replace(self, cached_decode=lru_cache(MOST_KEPT_BYTES // math.prod(shape))(_decode))

    def shape(self) -> tuple[int, ...]:
        """Return the images' own shape if a sample of them agree on a small one, or else 224 x 224."""
        images = [_open(self.root / file) for file in self.files[:: max(1, len(self.files) // 8)]]
        channels = 1 if all(image.mode in ("1", "L", "LA", "I;16") for image in images) else 3
        width, height = images[0].size
        if any(image.size != (width, height) for image in images) or max(width, height) > USUAL_SIDE:
            width = height = USUAL_SIDE
        return channels, height, width

    def require_readable(self) -> None:
        """Check the files' headers, so that most bad files are named before the work and not in the middle of it."""
        if bad := [file for file in self.files[:MOST_FILES_CHECKED] if not _opens(self.root / file)]:
            raise PrunelabError(f"Cannot read these images in {self.root}: {listing(bad, 10)}. Remove or replace them.")

    def digest(self) -> bytes:
        return hashlib.sha256("\0".join(self.files).encode(errors="surrogateescape")).digest()


def image_files(folder: Path, root: Path) -> list[str]:
    """Return the images below `folder` that are not hidden, as paths relative to `root`."""
    paths = (file.relative_to(root) for file in folder.rglob("*"))
    files = [file for file in paths if not any(part.startswith(".") for part in file.parts)]
    if others := sorted(file.name for file in files if file.suffix.lower() in NOT_READ):
        warn(f"{folder}: {listing(others, 3)} cannot be read, and will be left out. Convert such files to JPEG or PNG.")
    return sorted(file.as_posix() for file in files if file.suffix.lower() in EXTENSIONS and not (root / file).is_dir())


def _opens(path: Path) -> bool:
    try:
        Image.open(path).close()
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True


def _open(path: Path) -> Image.Image:
    with explained(f"Cannot read the image {path}", "Remove or replace it."), Image.open(path) as image:
        return ImageOps.exif_transpose(image)


def _decode(path: Path, shape: tuple[int, ...], preprocessing: ArrayPreprocessing) -> Tensor:
    from torchvision.transforms import functional

    if len(shape) != 3 or shape[0] not in (1, 3):
        raise PrunelabError(f"The model takes inputs of shape {shape}, which images such as {path} are not.")
    channels, height, width = shape
    image = _open(path)
    if image.mode == "F":
        raise PrunelabError(
            f"The image {path} has floating-point pixels, of an unknown range. Save it with 8 or 16 bits."
        )
    # Pillow gives 16-bit PGM the mode of 32-bit integers, in which other formats hold values up to 255.
    if image.mode.startswith("I;16") or (image.mode == "I" and path.suffix.lower() == ".pgm"):
        image = image.convert("I").point(lambda value: value / 257)
    elif image.mode == "P":
        image = image.convert("RGBA")
    image = image.convert("L" if channels == 1 else "RGB")
    tall, wide = int(height / preprocessing.crop), int(width / preprocessing.crop)
    size = _scaled_size(image.width, image.height, wide, tall, preprocessing.crop_mode)
    if size[0] * size[1] > MOST_SCALED_PIXELS:
        raise PrunelabError(
            f"Scaled for the model, {path} would pass the limit of {MOST_SCALED_PIXELS:,} pixels. Crop it."
        )
    image = image.resize(size, Image.Resampling[preprocessing.interpolation.upper()])
    if preprocessing.crop_mode == "border":
        colour = tuple(round(255 * mean) for mean in preprocessing.mean or [0.0])
        canvas = Image.new(image.mode, (max(width, size[0]), max(height, size[1])), (colour * channels)[:channels])
        canvas.paste(image, ((canvas.width - size[0]) // 2, (canvas.height - size[1]) // 2))
        image = canvas
    pixels: Tensor = functional.pil_to_tensor(functional.center_crop(image, [height, width]))
    return pixels


def _scaled_size(width: int, height: int, wide: int, tall: int, crop_mode: str) -> tuple[int, int]:
    """Return an image's width and height once it fills, fits within or covers a frame of `wide` by `tall`."""
    if crop_mode == "squash":
        return wide, tall
    if crop_mode == "border":
        ratio = max(width / wide, height / tall)
        return max(1, round(width / ratio)), max(1, round(height / ratio))
    return (width * tall // height, tall) if width * tall >= height * wide else (wide, height * wide // width)
