"""A model that is nothing but Linear layers and activations, as its matrices."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from prunelab.structure.graph.capturing import Graph, arguments, operation, replayed, shape_of

NO_EFFECT = {"clone", "contiguous", "alias", "detach", "to", "assert_tensor_metadata"}
RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}
# Each with the names of its numeric arguments.
ACTIVATIONS: dict[str, tuple[str, ...]] = {
    "relu": (),
    "relu6": (),
    "leaky_relu": ("negative_slope",),
    "hardtanh": ("min_val", "max_val"),
    "tanh": (),
    "sigmoid": (),
    "silu": (),
    "elu": ("alpha", "scale", "input_scale"),
    "gelu": (),
}
ACROSS_UNITS = ("softmax", "log_softmax")


@dataclass(frozen=True)
class Activation:
    name: str
    values: tuple[float, ...]
    node: Node

    def __call__(self, x: Tensor) -> Tensor:
        return replayed(self.node, x)


@dataclass(frozen=True)
class Layer:
    weight: Tensor
    bias: Tensor
    activations: tuple[Activation, ...] = ()


@dataclass(frozen=True)
class PlainChain:
    """An MLP with its BatchNorms folded in, whose first layer reads the positions `inputs` of the flattened input.

    With `thresholds`, one for each of those, it reads 1 for an input that is above its own, and else 0.
    """

    inputs: Tensor
    layers: tuple[Layer, ...]
    thresholds: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        x = x.flatten(1)[:, self.inputs]
        if self.thresholds is not None:
            x = (x > self.thresholds).to(x.dtype)
        for layer in self.layers:
            x = torch.addmm(layer.bias, x, layer.weight.T)
            for activation in layer.activations:
                x = activation(x)
        return x

    def without_unread_units(self) -> "PlainChain":
        layers = list(self.layers)
        for number in range(len(layers) - 1, 0, -1):
            layer, before = layers[number], layers[number - 1]
            read = layer.weight.any(0)
            if read.any() and not any(each.name in ACROSS_UNITS for each in before.activations):
                layers[number] = replace(layer, weight=layer.weight[:, read])
                layers[number - 1] = replace(before, weight=before.weight[read], bias=before.bias[read])
        return replace(self, layers=tuple(layers))

    def reading(self, kept: Tensor) -> "PlainChain":
        first, *rest = self.layers
        thresholds = None if self.thresholds is None else self.thresholds[kept]
        return PlainChain(self.inputs[kept], (replace(first, weight=first.weight[:, kept]), *rest), thresholds)


def plain_chain(graph: Graph) -> PlainChain | None:
    """Return the model as a chain, or None if it does anything else on the way to its scores."""
    path = _only_path(graph)
    if path is None:
        return None
    state = graph.state()
    batch, *input_shape = shape_of(graph.input)
    inputs = torch.arange(torch.Size(input_shape).numel())
    layers: list[Layer] = []
    thresholds: Tensor | None = None
    # The scale and shift of a BatchNorm that follows no Linear layer directly. It is folded into the next one.
    pending: tuple[Tensor, Tensor] | None = None
    for node in path:
        name, flat = operation(node), len(shape_of(node)) == 2
        if shape_of(node)[:1] != (batch,):
            return None
        given = {key: state.get(arg, arg) if isinstance(arg, Node) else arg for key, arg in arguments(node).items()}
        if (name in NO_EFFECT and node.meta["val"].dtype.is_floating_point) or name in RESHAPES:
            continue
        if name in ("dropout", "alpha_dropout") and not given["train"]:
            continue
        if name == "index_select" and flat and given["dim"] in (1, -1) and not layers:
            index = given["index"].cpu()
            inputs, pending = inputs[index], pending and (pending[0][index], pending[1][index])
            thresholds = None if thresholds is None else thresholds[index]
        elif name == "gt" and flat and not layers and pending is None and thresholds is None:
            if given["self"] not in graph.fed:
                return None
            thresholds = torch.as_tensor(given["other"]).float().cpu().flatten().expand(len(inputs))
        elif name == "linear" and flat:
            weight = given["weight"].float().cpu()
            bias = torch.zeros(len(weight)) if given["bias"] is None else given["bias"].float().cpu()
            layers.append(Layer(weight * pending[0], bias + weight @ pending[1]) if pending else Layer(weight, bias))
            pending = None
        elif name == "batch_norm" and flat and not given["training"] and pending is None:
            scale = (given["running_var"] + given["eps"]).rsqrt() * (1 if given["weight"] is None else given["weight"])
            shift = (0 if given["bias"] is None else given["bias"]) - given["running_mean"] * scale
            pending = scale.float().cpu(), shift.float().cpu()
            if layers and not layers[-1].activations:
                layers[-1] = Layer(layers[-1].weight * pending[0][:, None], layers[-1].bias * pending[0] + pending[1])
                pending = None
        else:
            activation = _activation(node, flat) if layers and pending is None else None
            if activation is None:
                return None
            layers[-1] = replace(layers[-1], activations=(*layers[-1].activations, activation))
    return PlainChain(inputs, tuple(layers), thresholds) if layers and pending is None else None


def _only_path(graph: Graph) -> list[Node] | None:
    """Return the operations from the one input to the scores, or None if the graph branches or joins."""
    if len(graph.inputs) > 1 or len(graph.outputs) > 1 or graph.logits not in graph.fed:
        return None
    path, stored = [graph.logits], graph.constants.keys() | graph.owners.keys()
    while path[-1] is not graph.input:
        sources = [node for node in path[-1].all_input_nodes if node in graph.fed]
        if len(sources) != 1 or any(node not in stored for node in path[-1].all_input_nodes if node not in graph.fed):
            return None
        path += sources
    # An in-place operation off the path could change a value on it.
    others = (user for node in path for user in node.users if user not in path and user.op != "output")
    return path[-2::-1] if all(operation(user) in NO_EFFECT for user in others) else None


def _activation(node: Node, flat: bool) -> Activation | None:
    name, given = operation(node), arguments(node)
    if name in ACROSS_UNITS and flat and given["dim"] in (1, -1):
        return Activation(name, (), node)
    if name not in ACTIVATIONS or not flat:
        return None
    values = tuple(float(given[key]) for key in ACTIVATIONS[name])
    return Activation("gelu_tanh" if given.get("approximate") == "tanh" else name, values, node)
