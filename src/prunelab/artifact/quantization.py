"""The number formats that a model can ship in, and the scales of a quantised one."""

from enum import StrEnum
from typing import Annotated, TypeAlias

from pydantic import Field

from prunelab.data.stored import StoredSettings
from prunelab.support.errors import unknown

Scale: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class NumberFormat(StrEnum):
    """How a shipped model holds its weights. Its value is what `--precision` takes, and what files and JSON state."""

    FLOAT32 = "float32"
    INT8 = "int8"
    # llama.cpp's: blocks of weights, each with a scale of its own.
    Q8_0 = "q8_0"
    Q4_0 = "q4_0"
    Q4_K_M = "q4_k_m"

    @classmethod
    def named(cls, name: str) -> "NumberFormat":
        """Return the format that a user named, or refuse the name."""
        key, known = str(name).strip().lower(), [each.value for each in cls]
        if key not in known:
            raise unknown("precision", key, known)
        return cls(key)

    @classmethod
    def of(cls, quantization: "Quantization | None") -> "NumberFormat":
        """Return the format of a model that has these scales, or none."""
        return cls.FLOAT32 if quantization is None else quantization.blocks or cls.INT8

    @property
    def is_quantised(self) -> bool:
        """Whether it rounds the model, so that the model needs scales and is measured by running its export."""
        return self is not NumberFormat.FLOAT32


class ActivationScale(StoredSettings, frozen=True):
    """An activation's affine quantisation: the unsigned byte q stands for (q − zero_point) x scale.

    If it is `dynamic`, a runtime that can do so takes both from the tensor's own range in each call.
    """

    newer_fields = ("dynamic",)

    scale: Scale
    zero_point: int = Field(ge=0, le=255)
    dynamic: bool = False


class WeightScales(StoredSettings, frozen=True):
    """A weight's symmetric quantisation to integers from −`largest` to `largest`, with a scale for each output.

    With `per_tensor` the scales are all equal, and are those of the weight after its norm is folded in.
    """

    newer_fields = ("per_tensor",)

    integer: bool  # whether the layer computes in integers; if not, it is dequantised when the file is opened
    largest: int = Field(ge=1, le=127)
    scales: tuple[Scale, ...]
    per_tensor: bool = False


class Quantization(StoredSettings, frozen=True):
    """A model's int8 scales for one target, by name in the model. A weight that is not listed stays in float32.

    Each row of the embedding `tables` has the scale at which its largest value is 127 steps. A model that ships in
    `blocks` has no scales here, since llama.cpp finds them.
    """

    newer_fields = ("tables", "blocks")

    target: str
    weights: dict[str, WeightScales]
    activations: dict[str, ActivationScale]
    tables: tuple[str, ...] = ()
    blocks: NumberFormat | None = None

    @property
    def integer_layers(self) -> set[str]:
        return {name for name, each in self.weights.items() if each.integer}
