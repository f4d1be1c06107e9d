"""What turns stored inputs into a model's inputs."""

import math
from typing import Annotated, Literal, Self, TypeAlias

import torch
from pydantic import Field, FiniteFloat, PositiveInt, model_validator
from torch import Tensor
from torch.nn.functional import interpolate

from prunelab.data.signature import MOST_VALUES_PER_INPUT
from prunelab.data.stored import BackwardCompatible
from prunelab.data.tables.scaling import PacketPreprocessing, TablePreprocessing
from prunelab.data.tokenising import TextPreprocessing


class ArrayPreprocessing(BackwardCompatible):
    """The resizing and normalisation of images or arrays: (x − mean) / std, after 8-bit pixels are scaled to 0..1.

    Attributes:
        kind: Always `"array"`, which tells it from other preprocessing in a manifest.
        shape: The shape of one input to the model, channels first.
        mean: One value, or one for each channel. Without `mean` and `std`, values are used as given.
        std: The standard deviation, in the same form.
        crop: The share of an image file's sides that the central crop to `shape` keeps.
        interpolation: How images are resized.
        resize: Whether arrays of images are resized to `shape`. Image files always are.
        crop_mode: As in timm: `"squash"` gives up the aspect ratio, and `"border"` pads with the mean colour.

    Examples:
        >>> scale = ArrayPreprocessing(mean=[0.5], std=[0.25])
        >>> scale(torch.tensor([[0, 255]], dtype=torch.uint8)).tolist()
        [[-2.0, 2.0]]
    """

    newer_fields = ("crop_mode",)
    kind: Literal["array"] = "array"
    shape: tuple[PositiveInt, ...] | None = None
    mean: tuple[FiniteFloat, ...] | None = None
    std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] | None = None
    crop: float = Field(1.0, ge=0.1, le=2)
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    resize: bool = False
    crop_mode: Literal["center", "squash", "border"] = "center"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise ValueError("give both mean and std, or neither")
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
        if self.mean is None or self.std is None:
            return self.resized(inputs)
        x = self.resized(inputs.float() / 255 if inputs.dtype == torch.uint8 else inputs.float())
        per_channel = (-1,) + (1,) * (x.ndim - 2)
        return (x - x.new_tensor(self.mean).view(per_channel)) / x.new_tensor(self.std).view(per_channel)

    def resized(self, images: Tensor) -> Tensor:
        """Return images at `shape` if `resize` is set, and otherwise as they are.

        Args:
            images: A tensor of shape (samples, channels, height, width).
        """
        if not (self.resize and self.shape) or images.shape[2:] == self.shape[1:]:
            return images
        return interpolate(images.float(), self.shape[1:], mode=self.interpolation, antialias=True)

    def describe(self) -> str:
        """Return the normalisation in words."""
        if self.mean is None or self.std is None:
            return "none"
        if not any(self.mean) and set(self.std) == {1 / 255}:
            return "none, raw pixels from 0 to 255"
        if len(self.mean) > 4:
            return f"a mean and std for each of {len(self.mean)} features"
        mean, std = (",".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        return f"mean {mean}, std {std}"


Preprocessing: TypeAlias = ArrayPreprocessing | PacketPreprocessing | TablePreprocessing | TextPreprocessing
