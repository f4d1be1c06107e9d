"""The image processors of `transformers`, which are called, and never rebuilt from their settings.

A processor resizes and scales in one call. Augmentation, corruptions and exports need the pixels between the two. So
its scaling is measured on plain colours and undone, and scaling the pixels again gives the processor's own values.
"""

import json
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from prunelab.support.console import silenced
from prunelab.support.errors import PrunelabError, explained, from_extra

Shape = tuple[int, ...]
CLASS_KEY = "image_processor_type"
SIZE_KEYS = ("size", "crop_size", "pad_size")
# Settings that name code, files or a device.
OUTSIDE = ("auto_map", "device", "_file", "_path")
# Words in the names of the settings that change a pixel's value, and not its place.
SCALING_WORDS = ("rescale", "normalize", "mean", "std", "flip_channel", "include_top")
# By Pillow's numbers, and by timm's names.
INTERPOLATIONS = {2: "bilinear", 3: "bicubic", "bilinear": "bilinear", "bicubic": "bicubic"}
PROBE_SIDE = 224
MOST_SIDE = 8192
SMALLEST_CROP = 0.1
RAMP_HEIGHT = 512
TEST_COLOUR = (200, 40, 110)
REMEDY = "Pass its tensors from Python, or give `--mean`, `--std` and `--input-shape` if those say what it does."


@dataclass(frozen=True)
class ImageProcessor:
    """A processor that turns an image into one image of the same colours, scaled channel by channel."""

    settings: dict[str, Any]
    own: Any
    channels: int
    # In the order of the processor's channels, for pixels in 0..1.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False

    @property
    def name(self) -> str:
        return str(self.settings[CLASS_KEY])

    @cached_property
    def shape(self) -> Shape:
        """The shape that a square image gets."""
        return tuple(self.values(_plain("white")).shape)

    @cached_property
    def has_one_size(self) -> bool:
        """Whether every image gets that shape."""
        sizes = (2 * PROBE_SIDE, PROBE_SIDE), (PROBE_SIDE, 2 * PROBE_SIDE), (2 * PROBE_SIDE, 2 * PROBE_SIDE)
        return all(self.values(Image.new("RGB", size)).shape == self.shape for size in sizes)

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The fields of ArrayPreprocessing that say what it does."""
        sizing = {"shape": self.shape, "resize": self.has_one_size, **self.resizing(self.shape)}
        return sizing | {"mean": self.mean, "std": self.std, "bgr": self.bgr}

    def values(self, image: Image.Image) -> Tensor:
        """Return what the processor gives a model for this image, as (channels, height, width)."""
        with explained(f"{self.name} fails on an image", REMEDY):
            inputs = dict(self.own(image.convert("L" if self.channels == 1 else "RGB"), return_tensors="pt"))
        values = inputs.pop("pixel_values", None)
        if not isinstance(values, Tensor) or values.ndim != 4 or values.shape[:2] != (1, self.channels):
            raise _refusal(self.name, f"does not make one image of {self.channels} channels from each file")
        for key, value in inputs.items():
            # Sizes serve to map the outputs back, and a mask of ones hides nothing.
            if not (key.endswith("_sizes") or (key.endswith("_mask") and value.all())):
                raise _refusal(self.name, f"gives the model {key} beside the pixels")
        return values[0].float()

    def pixels(self, image: Image.Image, shape: Shape) -> Tensor:
        """Return the processed image as RGB in 0..1. One of another shape is scaled to cover this, and cropped."""
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (self.mean, self.std))
        pixels = self.values(image) * std + mean
        pixels = pixels.flip(0) if self.bgr else pixels
        _, height, width = shape
        ratio = max(height / pixels.shape[1], width / pixels.shape[2])
        if ratio != 1:
            size = [round(ratio * side) for side in pixels.shape[1:]]
            pixels = interpolate(pixels[None], size, mode="bilinear", antialias=True)[0]
        top, left = (pixels.shape[1] - height) // 2, (pixels.shape[2] - width) // 2
        return pixels[:, top : top + height, left : left + width].contiguous()

    def for_shape(self, shape: Shape) -> "ImageProcessor":
        """Return the processor with its sizes scaled, so that a square image gets this shape or covers it."""
        if shape == self.shape:
            return self
        tall, wide = shape[1] / self.shape[1], shape[2] / self.shape[2]
        ratios = {"height": tall, "width": wide}
        settings = dict(self.settings)
        for key in SIZE_KEYS:
            sides = settings.get(key)
            if isinstance(sides, dict):
                settings[key] = {name: n and round(n * ratios.get(name, max(tall, wide))) for name, n in sides.items()}
        return replace(self, settings=settings, own=_built(settings))

    def resizing_settings(self) -> dict[str, Any]:
        """Return the settings without those that scale the pixels."""
        return {key: value for key, value in self.settings.items() if not any(word in key for word in SCALING_WORDS)}

    def resizing(self, shape: Shape) -> dict[str, Any]:
        """Return those of timm's `crop`, `crop_mode` and `interpolation` that say how an image gets this shape."""
        if self.settings.get("do_resize") is False:
            return {}
        resample = self.settings.get("resample", self.settings.get("data_config", {}).get("interpolation"))
        found: dict[str, Any] = {"interpolation": INTERPOLATIONS[resample]} if resample in INTERPOLATIONS else {}
        # The image is twice as wide, for its height, as the shape.
        ramp = Image.linear_gradient("L")
        size = 2 * RAMP_HEIGHT * shape[2] // shape[1], RAMP_HEIGHT
        down = self.pixels(ramp.resize(size), shape)[0]
        across = self.pixels(ramp.transpose(Image.Transpose.TRANSPOSE).resize(size), shape)[0]
        tall, wide = _share_kept(down), _share_kept(across.T)
        if tall is None or wide is None or not SMALLEST_CROP <= tall < 1.01:
            return found
        crop = min(1.0, shape[1] / round(shape[1] / tall))
        for mode, expected in (("center", tall / 2), ("squash", tall)):
            if abs(wide - expected) < 0.02:
                found |= {"crop": crop, "crop_mode": mode}
        return found


@lru_cache(maxsize=32)
def image_processor(settings: str, shape: Shape) -> ImageProcessor:
    """Build a processor from its settings in JSON, or refuse it by name. `shape` is an input's, or only (channels,)."""
    if len(shape) > 1:
        return image_processor(settings, shape[:1]).for_shape(shape)
    with explained("Cannot read the image processor's settings", "Copy or make the artifact again."):
        given = {key: value for key, value in json.loads(settings).items() if not key.endswith(OUTSIDE)}
    processor = _with_scaling(ImageProcessor(given, _built(given), channels=shape[0]))
    # One that fails on any of the probes is refused here, or it would be used without what they measure.
    _ = processor.fields
    return processor


def _built(settings: dict[str, Any]) -> Any:
    """Build a processor by a class of the installed `transformers`, with no download and no other program."""
    transformers = from_extra("transformers", "hf")
    name = str(settings.get(CLASS_KEY))
    with (
        explained(f"Cannot build the image processor {name}", REMEDY),
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        silenced(),
    ):
        kind = getattr(transformers, name, None)
        if not isinstance(kind, type) or not issubclass(kind, transformers.ImageProcessingMixin):
            raise _refusal(name, f"is not an image processor of transformers {transformers.__version__}")
        _require_within_limits(name, settings)
        # timm's processor stores its argument under another name.
        renamed = {"pretrained_cfg": settings["data_config"]} if "data_config" in settings else {}
        processor: Any = kind(**settings | renamed)
        # LayoutLM's would run Tesseract, with stored arguments, for words that are not used here.
        processor.apply_ocr = False
    return processor


def _require_within_limits(name: str, settings: dict[str, Any], are_sizes: bool = False) -> None:
    for key, value in settings.items():
        is_size = are_sizes or "size" in key
        if isinstance(value, dict):
            _require_within_limits(name, value, is_size)
            continue
        for number in value if isinstance(value, list) else [value]:
            is_number = isinstance(number, int | float)
            if is_number and ((is_size and number > MOST_SIDE) or (key == "crop_pct" and number < SMALLEST_CROP)):
                raise _refusal(name, f"has {key}={value}, and the limit of an image's side is {MOST_SIDE:,} pixels")


def _with_scaling(processor: ImageProcessor) -> ImageProcessor:
    """Measure the processor's mean and deviation on black and white, and its order of channels on a colour."""
    colour = _plain(TEST_COLOUR).convert("L" if processor.channels == 1 else "RGB")
    black, white, coloured = (
        processor.values(image).flatten(1) for image in (_plain("black"), _plain("white"), colour)
    )
    # Padding is the same in both, so where they differ most is inside the image.
    inside = (white - black).sum(0).argmax()
    black, white, coloured = (each[:, inside].double() for each in (black, white, coloured))
    std = 1 / (white - black)
    mean = -black * std
    found = coloured * std + mean
    wanted = torch.from_numpy(np.array(colour)[0, 0].reshape(-1) / 255)
    for bgr in (False, True):
        if (std > 0).all() and torch.allclose(found, wanted.flip(0) if bgr else wanted, atol=1e-4):
            return replace(processor, mean=_tidied(mean), std=_tidied(std), bgr=bgr)
    raise _refusal(processor.name, "changes colours by more than a mean and a deviation for each channel")


def _share_kept(ramp: Tensor) -> float | None:
    """Return the share of a ramp from 0 to 1 that these rows span, or None unless they are its middle, unpadded."""
    places = (torch.arange(len(ramp)) + 0.5) / len(ramp) - 0.5
    share = (places * ramp.mean(1)).sum() / places.square().sum() * 255 / 256
    error = (ramp - (0.5 + share * places[:, None])).abs().max()
    return float(share) if error < 0.02 + 1 / len(ramp) else None


def _plain(colour: str | tuple[int, ...]) -> Image.Image:
    return Image.new("RGB", (PROBE_SIDE, PROBE_SIDE), colour)


def _tidied(values: Tensor) -> tuple[float, ...]:
    """Round off the noise of float32, so that 0.485 is stored as that. Adding 0.0 takes the sign off a zero."""
    return tuple(float(f"{value:.6g}") + 0.0 for value in values.tolist())


def _refusal(name: str, reason: str) -> PrunelabError:
    return PrunelabError(f"{name} {reason}, so prunelab cannot prepare images with it. {REMEDY}")
