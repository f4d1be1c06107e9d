"""What a kit holds, and what its script writes."""

import math
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator

from prunelab.artifact.quantization import Precision
from prunelab.quantization.integer_graph import NO_EFFECT
from prunelab.structure.cost.layer_shapes import LayerShape
from prunelab.structure.graph.capturing import capture, operation, shape_of
from prunelab.structure.graph.linear_ops import find_linear_ops, rectifier_after
from prunelab.structure.graph.plain_chain import RESHAPES
from prunelab.targets.deployed import Deployed

FORMAT_VERSION = 1
# Where the wider takes hardly longer, the device pads channels to a multiple of 16.
NARROWER, WIDER = (
    LayerShape(width, width, (28, 28), 1, (3, 3), (1, 1), (1, 1), (2, 2), activation="relu") for width in (40, 48)
)
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Layers(_Record):
    """Layers of one precision."""

    integer: bool
    shapes: tuple[LayerShape, ...]


class Work(_Record):
    """A model's work for one input: float and int8 `layers`, a count of `operations`, and the non-layers' `values`."""

    layers: tuple[Layers, Layers]
    operations: NonNegativeInt
    values: NonNegativeInt

    @classmethod
    def of(cls, deployed: Deployed) -> Self:
        graph = capture(deployed.model, deployed.scaled(deployed.example_inputs(2)))
        ops, integer = find_linear_ops(graph), deployed.quantization.integer_layers if deployed.quantization else ()
        fused = {node for op in ops for node in (op.node, op.norm, op.rectifier, rectifier_after(op.normalised))}
        others = [n for n in graph.nodes if n in graph.fed - fused and operation(n) not in NO_EFFECT | RESHAPES]
        floats, integers = (
            Layers(integer=kind, shapes=tuple(LayerShape.of(op) for op in ops if (op.name in integer) == kind))
            for kind in (False, True)
        )
        values = sum(abs(math.prod(shape_of(node))) for node in others) // 2
        return cls(layers=(floats, integers), operations=len(others) + len(ops), values=values)

    @property
    def is_int8(self) -> bool:
        return bool(self.layers[1].shapes)


class Description(_Record):
    """A kit's kit.json. `models` has the original, and then thinner versions of it at the kit's precision."""

    format_version: int = FORMAT_VERSION
    target: str
    model: str
    precision: Precision
    batch: PositiveInt
    input_shapes: tuple[tuple[int, ...], ...]
    layers: tuple[Layers, ...]
    models: tuple[Work, ...] = Field(min_length=2)


class Timings(_Record):
    """The timings.json that a kit's script writes on the device."""

    format_version: int
    kit: Description
    device: str = Field(max_length=200)
    runtime_version: str = Field(max_length=200)
    threads: int = Field(ge=1, le=1024)
    layer_seconds: tuple[tuple[Seconds, ...], ...]
    model_seconds: tuple[Annotated[Seconds, Field(gt=0)], ...]
    conversion_seconds: Seconds

    @model_validator(mode="after")
    def _complete(self) -> Self:
        counts = [len(each.shapes) for each in self.kit.layers], len(self.kit.models)
        if counts != (list(map(len, self.layer_seconds)), len(self.model_seconds)) or not sum(counts[0]):
            raise ValueError("there must be a time for each layer and each model of the kit")
        return self
