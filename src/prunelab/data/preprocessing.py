"""What turns stored inputs into a model's inputs."""

import math
from typing import Annotated, Any, Literal, Self, TypeAlias

import torch
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)
from torch import Tensor
from torch.nn.functional import interpolate

from prunelab.data.signature import MOST_VALUES_PER_INPUT
from prunelab.data.tables.scaling import PacketPreprocessing, TablePreprocessing
from prunelab.data.tokenising import TextPreprocessing


class ArrayPreprocessing(BaseModel):
    """(x − mean) / std along the first axis of each input, after 8-bit pixels are scaled to 0..1.

    Without `mean` and `std`, inputs are used as given. An image file is scaled so that `shape` covers
    `crop` of it, then cut at its centre; an array of images is resized only if `resize` is set.
    As in timm, `crop_mode` "squash" gives up the aspect ratio, and "border" pads with the mean colour.

    >>> scale = ArrayPreprocessing(mean=[0.5], std=[0.25])
    >>> scale(torch.tensor([[0, 255]], dtype=torch.uint8)).tolist()
    [[-2.0, 2.0]]
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["array"] = "array"
    shape: tuple[PositiveInt, ...] | None = None
    mean: tuple[FiniteFloat, ...] | None = None
    std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] | None = None
    crop: float = Field(1.0, ge=0.1, le=2)
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    resize: bool = False
    crop_mode: Literal["center", "squash", "border"] = "center"

    @model_serializer(mode="wrap")
    def _in_the_oldest_format(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in handler(self).items() if (key, value) != ("crop_mode", "center")}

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
        if self.mean is None or self.std is None:
            return self.resized(inputs)
        x = self.resized(inputs.float() / 255 if inputs.dtype == torch.uint8 else inputs.float())
        per_channel = (-1,) + (1,) * (x.ndim - 2)
        return (x - x.new_tensor(self.mean).view(per_channel)) / x.new_tensor(self.std).view(per_channel)

    def resized(self, images: Tensor) -> Tensor:
        if not (self.resize and self.shape) or images.shape[2:] == self.shape[1:]:
            return images
        return interpolate(images.float(), self.shape[1:], mode=self.interpolation, antialias=True)

    def describe(self) -> str:
        if self.mean is None or self.std is None:
            return "none"
        if not any(self.mean) and set(self.std) == {1 / 255}:
            return "none, raw pixels from 0 to 255"
        if len(self.mean) > 4:
            return f"a mean and std for each of {len(self.mean)} features"
        mean, std = (",".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        return f"mean {mean}, std {std}"


Preprocessing: TypeAlias = ArrayPreprocessing | PacketPreprocessing | TablePreprocessing | TextPreprocessing
