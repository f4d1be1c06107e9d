"""The scales of an int8 artifact."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

Precision: TypeAlias = Literal["float32", "int8"]
Scale: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ActivationScale(BaseModel):
    """A tensor is stored as unsigned bytes q, and stands for (q − zero_point) x scale."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    scale: Scale
    zero_point: int = Field(ge=0, le=255)


class WeightScales(BaseModel):
    """A weight is stored as whole numbers from −`largest` to `largest`, with a scale for each output.

    An `integer` layer computes in integers. Any other is turned back into floats when the file is opened.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    integer: bool
    largest: int = Field(ge=1, le=127)
    scales: tuple[Scale, ...]


class Quantization(BaseModel):
    """`weights` are by their names in the model. One that is not listed stays in float32."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    target: str
    weights: dict[str, WeightScales]
    activations: dict[str, ActivationScale]

    @property
    def integer_layers(self) -> set[str]:
        return {name for name, each in self.weights.items() if each.integer}
