"""The scales of an int8 artifact."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, Field

from prunelab.data.stored import StoredSettings

Precision: TypeAlias = Literal["float32", "int8"]
Scale: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ActivationScale(BaseModel, frozen=True, extra="forbid"):
    """An activation's affine quantisation: the unsigned byte q stands for (q − zero_point) x scale."""

    scale: Scale
    zero_point: int = Field(ge=0, le=255)


class WeightScales(StoredSettings, frozen=True):
    """A weight's symmetric quantisation to integers from −`largest` to `largest`, with a scale for each output.

    With `per_tensor` the scales are all equal, and are those of the weight after its norm is folded in.
    """

    newer_fields = ("per_tensor",)

    integer: bool  # whether the layer computes in integers; if not, it is dequantised when the file is opened
    largest: int = Field(ge=1, le=127)
    scales: tuple[Scale, ...]
    per_tensor: bool = False


class Quantization(BaseModel, frozen=True, extra="forbid"):
    """A model's int8 scales for one target, by name in the model. A weight that is not listed stays in float32."""

    target: str
    weights: dict[str, WeightScales]
    activations: dict[str, ActivationScale]

    @property
    def integer_layers(self) -> set[str]:
        return {name for name, each in self.weights.items() if each.integer}
