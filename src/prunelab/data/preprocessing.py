"""What turns stored inputs into a model's inputs."""

import math
from typing import Annotated, Any, Literal, Self, TypeAlias

import torch
from PIL import Image
from pydantic import Field, FiniteFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn.functional import interpolate

from prunelab.data.image_processors import ImageProcessor, image_processor
from prunelab.data.signature import MOST_VALUES_PER_INPUT
from prunelab.data.stored import StoredSettings
from prunelab.data.tables.scaling import PacketPreprocessing, TablePreprocessing
from prunelab.data.tokenising import TextPreprocessing
from prunelab.support.errors import PrunelabError


class ArrayPreprocessing(StoredSettings):
    """The resizing and normalisation of images or arrays: (x − mean) / std, after 8-bit pixels are scaled to 0..1.

    Attributes:
        kind: Always `"array"`, which tells it from other preprocessing in a manifest.
        shape: The shape of one input to the model, channels first.
        mean: One value, or one for each channel. Without `mean` and `std`, values are used as given.
        std: The standard deviation, in the same form.
        crop: The share of an image file's sides that the central crop to `shape` keeps.
        interpolation: How images are resized.
        resize: Whether arrays of images are resized to `shape`. Image files always are.
        crop_mode: As in timm: `"squash"` gives up the aspect ratio, and `"border"` pads around the image.
            `"corner"` pads on the right and below.
        fill: The colour of that padding, in 0..1. By default it is the `mean`.
        antialias: Whether a smaller image averages all the pixels. YOLO's and torchvision's detectors read only four.
        bgr: Whether the model takes blue first. Inputs are still RGB, and `mean` and `std` are in the model's order.
        processor: The settings of a Hugging Face image processor, as JSON. It then resizes image files and 8-bit
            arrays. Floating-point arrays count as prepared by it.
        legacy_decoding: Whether image files lose their transparency, and 32-bit pixels are clipped at 255. Artifacts
            of formats 1 and 2 were made so.

    Examples:
        >>> scale = ArrayPreprocessing(mean=[0.5], std=[0.25])
        >>> scale(torch.tensor([[0, 255]], dtype=torch.uint8)).tolist()
        [[-2.0, 2.0]]
    """

    newer_fields = ("crop_mode", "bgr", "processor", "legacy_decoding", "fill", "antialias")
    kind: Literal["array"] = "array"
    shape: tuple[PositiveInt, ...] | None = None
    mean: tuple[FiniteFloat, ...] | None = None
    std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] | None = None
    crop: float = Field(1.0, ge=0.1, le=2)
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    resize: bool = False
    crop_mode: Literal["center", "squash", "border", "corner"] = "center"
    # A stored study's keys hold the repr, so later fields stay out of it.
    bgr: bool = Field(False, repr=False)
    processor: str | None = Field(None, repr=False)
    legacy_decoding: bool = Field(False, repr=False)
    fill: tuple[Annotated[float, Field(ge=0, le=1)], ...] | None = Field(None, repr=False, min_length=1)
    antialias: bool = Field(True, repr=False)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise ValueError("give both mean and std, or neither")
        if self.bgr and (self.mean is None or (self.shape and (len(self.shape), self.shape[0]) != (3, 3))):
            raise ValueError("bgr is for images of three channels, with a mean and std")
        if self.processor and len(self.shape or ()) != 3:
            raise ValueError("an image processor needs a shape of (channels, height, width)")
        if self.shape and math.prod(self.shape) > MOST_VALUES_PER_INPUT:
            raise ValueError(f"an input may hold at most {MOST_VALUES_PER_INPUT:,} values")
        for values in (self.mean, self.std):
            if values is not None and self.shape and len(values) not in (1, self.shape[0]):
                raise ValueError(f"{len(values)} values of mean or std do not fit inputs of shape {self.shape}")
        return self

    def __call__(self, inputs: Tensor) -> Tensor:
        """Resize and normalise a batch.

        Args:
            inputs: A tensor of shape (samples, channels, ...).
        """
        x = self.unnormalised(inputs)
        if self.mean is None or self.std is None:
            return x
        x = x.flip(1) if self.bgr else x
        per_channel = (-1,) + (1,) * (x.ndim - 2)
        return (x - x.new_tensor(self.mean).view(per_channel)) / x.new_tensor(self.std).view(per_channel)

    def unnormalised(self, inputs: Tensor) -> Tensor:
        """Return a batch as an export takes it: resized, and with 8-bit pixels in 0..1 if there is a `mean`.

        Args:
            inputs: A tensor of shape (samples, channels, ...).
        """
        if self.processor and inputs.dtype == torch.uint8:
            arrays = inputs.permute(0, 2, 3, 1).squeeze(3).cpu().numpy()
            return torch.stack([self.processed(Image.fromarray(each)) for each in arrays]).to(inputs.device)
        if self.mean is None:
            return self.resized(inputs)
        return self.resized(inputs.float() / 255 if inputs.dtype == torch.uint8 else inputs.float())

    def image_processor(self) -> ImageProcessor | None:
        """Return the `processor`, set to `shape`. One that cannot prepare the model's images is refused by name."""
        return image_processor(self.processor, self.shape) if self.processor and self.shape else None

    def processed(self, image: Image.Image) -> Tensor:
        """Return an image as the `processor` resizes it, with pixels in 0..1.

        Args:
            image: An image of any size.
        """
        processor = self.image_processor()
        assert processor
        assert self.shape
        if not (self.resize or processor.has_one_size):
            raise PrunelabError(
                f"{processor.name} gives each image a size of its own, and prunelab works at one size. Name that with "
                f"`--input-shape`, such as {self.shape[1]}. Each image is then cropped to it."
            )
        return processor.pixels(image, self.shape)

    def resizing(self) -> dict[str, Any]:
        """Return what an export's user must know to bring an image to `shape`."""
        processor = self.image_processor() if self.mean else None
        if processor and self.shape:
            return processor.resizing(self.shape) | {"image_processor": processor.resizing_settings()}
        return self.model_dump(include={"crop", "crop_mode", "interpolation", "fill", "antialias"})

    def resized(self, images: Tensor) -> Tensor:
        """Return images at `shape` if `resize` is set, and otherwise as they are.

        Args:
            images: A tensor of shape (samples, channels, height, width).
        """
        if not (self.resize and self.shape) or images.shape[2:] == self.shape[1:]:
            return images
        return interpolate(images.float(), self.shape[1:], mode=self.interpolation, antialias=self.antialias)

    def describe(self) -> str:
        """Return the normalisation in words."""
        if self.mean is None or self.std is None:
            return "none"
        order = ", blue first" if self.bgr else ""
        if not any(self.mean) and all(math.isclose(each, 1 / 255, rel_tol=1e-5) for each in self.std):
            return f"none, raw pixels from 0 to 255{order}"
        if len(self.mean) > 4:
            return f"a mean and std for each of {len(self.mean)} features"
        mean, std = (",".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        return f"mean {mean}, std {std}{order}"


def stored_in_format(version: int, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a preprocessing that an artifact of this format stores, with those that it implies."""
    # These models were trained on images without their transparency.
    return fields | {"legacy_decoding": True} if version < 3 and fields.get("kind") == "array" else fields


Preprocessing: TypeAlias = ArrayPreprocessing | PacketPreprocessing | TablePreprocessing | TextPreprocessing
