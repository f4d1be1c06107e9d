"""The scales of an int8 artifact."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, Field

Precision: TypeAlias = Literal["float32", "int8"]
Scale: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ActivationScale(BaseModel, frozen=True, extra="forbid"):
    """An activation's affine quantisation: the unsigned byte q stands for (q − zero_point) x scale."""

    scale: Scale
    zero_point: int = Field(ge=0, le=255)


class WeightScales(BaseModel, frozen=True, extra="forbid"):
    """A weight's symmetric quantisation to integers from −`largest` to `largest`, with a scale for each output."""

    integer: bool  # whether the layer computes in integers; if not, it is dequantised when the file is opened
    largest: int = Field(ge=1, le=127)
    scales: tuple[Scale, ...]


class Quantization(BaseModel, frozen=True, extra="forbid"):
    """A model's int8 scales for one target, by name in the model. A weight that is not listed stays in float32."""

    target: str
    weights: dict[str, WeightScales]
    activations: dict[str, ActivationScale]

    @property
    def integer_layers(self) -> set[str]:
        return {name for name, each in self.weights.items() if each.integer}
