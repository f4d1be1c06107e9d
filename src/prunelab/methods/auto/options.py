"""The options of `auto`."""

from pydantic import Field

from prunelab.methods.width.narrowing import WidthOptions


class AutoOptions(WidthOptions):
    samples: int | None = Field(
        None, ge=2, description="Calibration inputs. By default 1,024, or up to 8,192 for a cheap model."
    )
    inputs: bool = Field(True, description="Let a first Linear layer stop reading some of the inputs.")
    depth: bool = Field(True, description="Let residual blocks, and a plain MLP's layers, go.")
    fresh: bool = Field(
        True, description="For a plain MLP, try a fresh shallow network too. It learns from the labels."
    )
    resize: bool = Field(False, description="Let the input image shrink. The result then takes the smaller size.")
    low_rank: bool = Field(False, description="Let a Linear layer or convolution become two thinner ones.")
    merge_tokens: bool = Field(False, description="Let a vision transformer of timm's merge its most similar tokens.")
    int8: bool = Field(False, description="Meet a flash budget with int8 weights, for an int8 export to C.")
