"""The data that a method sees."""

from dataclasses import dataclass, replace

from torch import nn

from prunelab.artifact.detector import Familiar
from prunelab.artifact.quantization import Quantization
from prunelab.data import Feed
from prunelab.data.batch import Inputs
from prunelab.data.signature import Signature
from prunelab.structure.edits.resizing import Shape
from prunelab.targets.deployed import Deployed
from prunelab.targets.deployed_call import deploy


@dataclass(frozen=True)
class Feeds:
    """Training and validation data at one input size, with what an export needs to know about it.

    There is no test data here, so the test split can decide nothing.
    """

    train: Feed
    val: Feed
    # The inputs on which graphs are captured and FLOPs are counted.
    example: Inputs
    signature: Signature | None
    classes: list[str] | None
    # Whether the labels are the classes of the model's inputs.
    has_classes: bool
    # What a detector remembers of familiar traffic, which takes flash in the C.
    familiar: Familiar | None

    def at_shape(self, shape: Shape) -> "Feeds":
        """Return the same images at another size."""
        train, signature = self.train.at_shape(shape), self.signature and self.signature.with_shape(shape)
        return replace(self, train=train, val=self.val.at_shape(shape), example=train.example(), signature=signature)

    def deployed(self, model: nn.Module, quantization: Quantization | None) -> Deployed:
        """Return a copy of a model that takes these inputs, in the form that a target exports."""
        return deploy(model, self.signature, self.train.preprocessing, self.classes, quantization, self.familiar)
