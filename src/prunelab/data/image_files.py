"""Image files, which are decoded a batch at a time, and folders of them with one for each class."""

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin
from torch import Tensor
from torch.nn.functional import interpolate

from prunelab.data.dataset import Data, Samples, class_key
from prunelab.data.preprocessing import ArrayPreprocessing, Preprocessing
from prunelab.support.console import warn
from prunelab.support.errors import PrunelabError, explained, listing
from prunelab.support.files import as_unicode

JPEG_EXTENSIONS = {".jpg", ".jpeg", ".jpe", ".jfif"}
EXTENSIONS = JPEG_EXTENSIONS | {".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".gif", ".avif"}
NOT_READ = {".heic", ".heif", ".jxl", ".svg", ".dng", ".cr2", ".nef", ".arw"}
USUAL_SIDE = 224
MOST_FILES_CHECKED = 100_000
MOST_SCALED_PIXELS = 2**27
MOST_KEPT_BYTES = 2**29
# The values that may stand for white in a file of 32-bit pixels, which does not say how many of its bits are used.
INTEGER_WHITES = (2**8 - 1, 2**16 - 1, 2**24 - 1)
FLOAT_WHITES = (1, 2**8 - 1, 2**16 - 1)
# Filters take floating-point pixels a little outside their range.
OVERSHOOT = 0.25
UNSIGNED = (1,)  # TIFF's SampleFormat
PADDED = ("border", "corner")
# The orientations in EXIF that swap the sides.
SIDEWAYS = (5, 6, 7, 8)
PARTS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


@dataclass(frozen=True)
class FolderStore:
    root: Path
    files: list[str]
    cached_decode: Callable[..., Tensor] | None = field(default=None, compare=False, repr=False)

    def read(self, rows: Tensor, preprocessing: Preprocessing) -> Tensor:
        return torch.stack(list(self._start_decoding(rows, preprocessing)))

    def read_all(self, parts: Iterable[Tensor], preprocessing: Preprocessing) -> Iterator[Tensor]:
        """Yield what `read` gives for each part, while the next part is decoded in the background."""
        started = (self._start_decoding(rows, preprocessing) for rows in parts)
        upcoming = next(started, None)
        while upcoming is not None:
            images = torch.stack(list(upcoming))
            upcoming = next(started, None)
            yield images

    def _start_decoding(self, rows: Tensor, preprocessing: Preprocessing) -> Iterator[Tensor]:
        """Return the images as they are done. Decoding draws no random numbers, so its timing changes no result."""
        assert isinstance(preprocessing, ArrayPreprocessing)
        shape = preprocessing.shape or self.shape()
        decode = self.cached_decode or _decode
        paths = [self.root / self.files[row] for row in rows.tolist()]
        pool = ThreadPoolExecutor(torch.get_num_threads())
        images = pool.map(lambda path: decode(path, shape, preprocessing), paths)
        # The threads end by themselves, even if nobody asks for the images.
        pool.shutdown(wait=False)
        return images

    def cached(self, preprocessing: ArrayPreprocessing) -> "FolderStore":
        """Return the store with an LRU cache of decoded images, none of which is larger than the preprocessing's."""
        dtype = torch.float32 if preprocessing.processor else torch.uint8
        image_bytes = dtype.itemsize * math.prod(preprocessing.shape or ())
        return replace(self, cached_decode=lru_cache(MOST_KEPT_BYTES // image_bytes)(_decode))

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
        bad = [file for file in self.files[:MOST_FILES_CHECKED] if not _opens(self.root / file)]
        if bad:
            raise PrunelabError(f"Cannot read these images in {self.root}: {listing(bad, 10)}. Remove or replace them.")

    def digest(self) -> bytes:
        return hashlib.sha256("\0".join(self.files).encode(errors="surrogateescape")).digest()


def image_files(folder: Path, root: Path) -> list[str]:
    """Return the images below `folder` that are not hidden, as paths relative to `root`."""
    paths = (file.relative_to(root) for file in folder.rglob("*"))
    files = [file for file in paths if not any(part.startswith(".") for part in file.parts)]
    others = sorted(file.name for file in files if file.suffix.lower() in NOT_READ)
    if others:
        warn(f"{folder}: {listing(others, 3)} cannot be read, and will be left out. Convert such files to JPEG or PNG.")
    return sorted(file.as_posix() for file in files if file.suffix.lower() in EXTENSIONS and not (root / file).is_dir())


def _opens(path: Path) -> bool:
    try:
        Image.open(path).close()
    # Ultralytics replaces `open` with one that then imports a further decoder.
    except (OSError, ValueError, ImportError, Image.DecompressionBombError):
        return False
    return True


def _open(path: Path) -> Image.Image:
    with explained(f"Cannot read the image {path}", "Remove or replace it."), Image.open(path) as image:
        upright = ImageOps.exif_transpose(image)
        if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode == "I":
            # Pillow holds these as signed 32-bit integers, whatever the file has.
            is_unsigned = image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, UNSIGNED) == UNSIGNED
            bits = image.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0]
            upright.info["largest"] = 2**bits - 1 if is_unsigned else 2 ** (bits - 1) - 1
        return upright


def _as_it_looks(path: Path, legacy: bool) -> Image.Image:
    """Open an image with 8-bit pixels and no transparency. With `legacy`, that is dropped, and integers are clipped."""
    image = _open(path)
    # Pillow gives 16-bit PGM the mode of 32-bit integers.
    if image.mode.startswith("I;16") or (image.mode == "I" and path.suffix.lower() == ".pgm"):
        values = np.asarray(image)
        clear = image.info.get("transparency")
        image = Image.fromarray((values // 257).astype(np.uint8))
        if clear is not None:
            image.putalpha(Image.fromarray(values != clear))
    elif image.mode == "F" or (image.mode == "I" and not legacy):
        image = _in_8_bits(image, path)
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    return image if legacy else _on_a_background(image)


def _in_8_bits(image: Image.Image, path: Path) -> Image.Image:
    """Scale 32-bit pixels by the smallest usual range that holds them."""
    values = np.asarray(image)
    largest = image.info.get("largest", 2**31 - 1)
    values = (values.view(np.uint32) if largest == 2**32 - 1 else values).astype(np.float64)
    whites = FLOAT_WHITES if image.mode == "F" else (*(each for each in INTEGER_WHITES if each < largest), largest)
    slack = OVERSHOOT if image.mode == "F" else 0
    low, high = values.min(), values.max()
    white = next((each for each in whites if high <= each * (1 + slack)), None)
    # Floats just above 1 may be bright light as well as dark 8-bit pixels.
    if white is None or low < -slack * white or (image.mode == "F" and white > 1 and high < 16):
        raise PrunelabError(
            f"The image {path} has pixels from {low:g} to {high:g}, and does not say which are black and white. "
            "Save it with 8 or 16 bits."
        )
    return Image.fromarray((255 * values / white).round().clip(0, 255).astype(np.uint8))


def _on_a_background(image: Image.Image) -> Image.Image:
    """Lay an RGBA image on white, or on black if it is a white drawing that would vanish."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() < 255 or image.getchannel("A").getbbox() is None:
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)


def _decode(path: Path, shape: tuple[int, ...], preprocessing: ArrayPreprocessing) -> Tensor:
    from torchvision.transforms import functional

    if len(shape) != 3 or shape[0] not in (1, 3):
        raise PrunelabError(f"The model takes inputs of shape {shape}, which images such as {path} are not.")
    channels, height, width = shape
    image = _as_it_looks(path, preprocessing.legacy_decoding).convert("L" if channels == 1 else "RGB")
    tall, wide = int(height / preprocessing.crop), int(width / preprocessing.crop)
    size = _scaled_size(image.width, image.height, wide, tall, preprocessing.crop_mode)
    if size[0] * size[1] > MOST_SCALED_PIXELS:
        raise PrunelabError(
            f"Scaled for the model, {path} would pass the limit of {MOST_SCALED_PIXELS:,} pixels. Crop it."
        )
    if preprocessing.processor:
        return preprocessing.processed(image)
    if preprocessing.antialias:
        image = image.resize(size, Image.Resampling[preprocessing.interpolation.upper()])
    else:
        values = interpolate(
            functional.pil_to_tensor(image)[None].float(), size[::-1], mode=preprocessing.interpolation
        )
        image = functional.to_pil_image(values[0].round().clamp(0, 255).byte())
    if preprocessing.crop_mode in PADDED:
        colour = tuple(round(255 * each) for each in preprocessing.fill or preprocessing.mean or [0.0])
        canvas = Image.new(image.mode, (max(width, size[0]), max(height, size[1])), (colour * channels)[:channels])
        canvas.paste(image, _corner(size, canvas.size, preprocessing.crop_mode))
        image = canvas
    pixels: Tensor = functional.pil_to_tensor(functional.center_crop(image, [height, width]))
    return pixels


def placements(paths: list[Path], preprocessing: ArrayPreprocessing) -> list[tuple[int, int, int, int]]:
    """Return where each whole image lies in the model's input: its left, its top, its width and its height."""
    assert preprocessing.shape
    way, (_, height, width) = preprocessing.resizing(), preprocessing.shape
    if preprocessing.processor and "crop_mode" not in way:
        raise PrunelabError("This model's image processor does more than resize and crop, so boxes cannot follow it.")
    crop, crop_mode, found = way["crop"], way.get("crop_mode", "center"), []
    for path in paths:
        with explained(f"Cannot read the image {path}", "Remove or replace it."), Image.open(path) as image:
            own = image.size[::-1] if image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS else image.size
        size = _scaled_size(own[0], own[1], int(width / crop), int(height / crop), crop_mode)
        found.append((*_corner(size, (width, height), crop_mode), *size))
    return found


def _corner(size: tuple[int, int], frame: tuple[int, int], crop_mode: str) -> tuple[int, int]:
    return (0, 0) if crop_mode == "corner" else ((frame[0] - size[0]) // 2, (frame[1] - size[1]) // 2)


def _scaled_size(width: int, height: int, wide: int, tall: int, crop_mode: str) -> tuple[int, int]:
    """Return an image's width and height once it fills, fits within or covers a frame of `wide` by `tall`."""
    if crop_mode == "squash":
        return wide, tall
    if crop_mode in PADDED:
        ratio = max(width / wide, height / tall)
        return max(1, round(width / ratio)), max(1, round(height / ratio))
    return (width * tall // height, tall) if width * tall >= height * wide else (wide, height * wide // width)


def read_folders(root: Path) -> Data | None:
    roots = _parts(root)
    found = {part: _images_by_class(folder) for part, folder in (roots or {"train": root}).items()}
    found = {part: found[part] for part in ("train", "val", "test") if found.get(part)}
    if not found:
        return None
    # A held-out part may spell a class otherwise. Within one part, "a" and "A" are two classes.
    first = next(iter(found.values()))
    usual = {class_key(name): name for name in first}
    names = (name for part in found.values() for name in part)
    meant = {name: name if name in first else usual.get(class_key(name), name) for name in names}
    classes = _class_list(sorted(set(meant.values())), root)
    unseen = sorted(set(meant.values()) - set(first))
    if unseen:
        warn(f"{root} has no training images of {listing(unseen)}. A model that is trained here gets those wrong.")
    places = {name: i for i, name in enumerate(classes)}
    number = {name: places[spelling] for name, spelling in meant.items()}

    def samples(part: str) -> Samples:
        files = [file for group in found[part].values() for file in group]
        labels = [number[name] for name, group in found[part].items() for _ in group]
        return Samples.of(FolderStore(roots.get(part, root), files), torch.tensor(labels))

    main, *held = (samples(part) for part in found)
    val = held[0] if len(held) == 2 else None
    return Data(str(root), "images", main, val, held[-1] if held else None, classes)


def _parts(root: Path) -> dict[str, Path]:
    """Return the folder of each split. One called "train" that holds images, and no folders, is a class instead."""
    named = [child for child in _subfolders(root) if child.name.lower() in PARTS]
    roots: dict[str, Path] = {}
    for child in filter(_subfolders, named):
        other = roots.setdefault(PARTS[child.name.lower()], child)
        if other != child:
            raise PrunelabError(f"{root} has both {other.name} and {child.name}, which name one split. Keep one.")
    for child in named if roots else ():
        if child not in roots.values() and image_files(child, child):
            warn(f"{child} has no folder for each class, so its images have no labels, and are left out.")
    return roots


def _subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith((".", "__MACOSX")))


def _images_by_class(folder: Path) -> dict[str, list[str]]:
    found = ((child.name, image_files(child, folder)) for child in _subfolders(folder))
    return {as_unicode(name): files for name, files in found if files}


def _class_list(names: list[str], root: Path) -> tuple[str, ...]:
    """Return the names, or all of ImageNet's classes if they are its WordNet ids, so that the indices are its own."""
    if all(re.fullmatch(r"n\d{8}", name) for name in names):
        from timm.data import ImageNetInfo

        imagenet = tuple(ImageNetInfo("imagenet-1k").label_names())
        if set(names) <= set(imagenet):
            return imagenet
        if len(set(names) & set(imagenet)) > 0.9 * len(names):
            stranger = min(set(names) - set(imagenet))
            raise PrunelabError(f"{root} has ImageNet's classes, but {stranger} is not one of them. Remove it.")
    return tuple(names)
