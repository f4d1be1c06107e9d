"""A toy library: `gated:WIDTH` is a classifier with one gated hidden layer, sized by its data."""

import math

from torch import nn

from prunelab import PrunelabError
from prunelab.libraries.library import Library, ModelSpec, OpenedModel


class GatedNet(nn.Module):
    def __init__(self, inputs, width, classes):
        super().__init__()
        self.value = nn.Linear(inputs, width)
        self.gate = nn.Linear(inputs, width)
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        x = x.flatten(1)
        return self.head(self.value(x) * self.gate(x).sigmoid())


class Gated(Library):
    prefix = "gated:"

    def check_name(self, name):
        if not name.removeprefix(self.prefix).isdecimal():
            raise PrunelabError(f"{name!r} does not give a width. Write gated:32.")

    def open(self, name, opening):
        shape = opening.shape or (1, 8, 8)
        spec = ModelSpec(name=name, arguments={"in_features": math.prod(shape), "num_classes": opening.classes or 10})
        opened = OpenedModel(self.build(spec), spec, trained=False, preprocessing={"shape": shape})
        return opened.with_weights(opening.checkpoint)

    def build(self, spec):
        width = int(spec.name.removeprefix(self.prefix))
        return GatedNet(spec.arguments["in_features"], width, spec.arguments["num_classes"])

    def made(self, model):
        return isinstance(model, GatedNet)

    def has_class_head(self, model):
        return True
