"""Rules for GRU, LSTM and plain recurrent layers, and for their cells.

A module has one `hidden_size`, so a unit is the same place in every gate, layer and direction.
"""

import math

import numpy as np
from torch.fx import Node

from prunelab.structure.channels.dependencies import Axes, Consumer, DependencyGraph, Ids, rule
from prunelab.structure.channels.layer_rules import unknown_operation
from prunelab.structure.graph.capturing import arguments, operation, shape_of

KINDS = ("gru", "lstm", "rnn_tanh", "rnn_relu")
# A layer in one direction: its input's weight, its hidden state's, and their biases if it has any.
Parameters = list[Node]


@rule(*KINDS)
def _recurrent(deps: DependencyGraph, node: Node) -> Axes | list[Axes]:
    given = arguments(node)
    directions, parameters = 1 + given["bidirectional"], given["params"]
    each = 4 if given["has_biases"] else 2
    # A packed sequence has no `input`, and an LSTM with projections has one more weight in each layer.
    if "input" not in given or len(parameters) != each * directions * given["num_layers"]:
        return unknown_operation(deps, node)
    layers = [parameters[start : start + each] for start in range(0, len(parameters), each)]
    hidden = _hidden_units(deps, node, layers, directions)
    return [{2: np.tile(hidden, directions)}, *[{2: hidden}] * (len(node.meta["val"]) - 1)]


@rule(*(f"{kind}_cell" for kind in KINDS))
def _cell(deps: DependencyGraph, node: Node) -> Axes | list[Axes]:
    given = arguments(node)
    layer = [given[name] for name in ("w_ih", "w_hh", "b_ih", "b_hh") if given[name] is not None]
    axes = {1: _hidden_units(deps, node, [layer], directions=1)}
    return [axes, axes] if operation(node) == "lstm_cell" else axes


def _hidden_units(deps: DependencyGraph, node: Node, layers: list[Parameters], directions: int) -> Ids:
    given = arguments(node)
    source, size = given["input"], shape_of(layers[0][1])[1]
    steps = shape_of(source)[:-1]
    deps.freeze_axes(node, source, range(len(steps)), "it takes them as steps of a sequence")
    inputs = deps.tie(node, [deps.ids(source, -1), *(deps.ids(layer[0], 1) for layer in layers[:directions])])
    rows = [deps.ids(tensor, 0) for layer in layers for tensor in layer]
    columns = [deps.ids(layer[1], 1) for layer in layers] + [deps.ids(layer[0], 1) for layer in layers[directions:]]
    hidden = deps.tie(node, list(np.concatenate(rows + columns).reshape(-1, size)))
    for state in given["hx"] if isinstance(given["hx"], list | tuple) else [given["hx"]]:
        # A first state of zeros has the size that the code asks for, which a trial cut confirms.
        if len(shape_of(state)) - 1 in deps.of(state):
            deps.tie(node, [hidden, deps.ids(state, -1)])
    deps.add_producer(node, hidden)
    deps.consumers += [Consumer(node, source, len(steps), layer[0]) for layer in layers[:directions]]
    deps.recurrent[node] = [weight for layer in layers for weight in layer[:2]]
    for weight in deps.recurrent[node]:
        deps.add_product(node, [math.prod(steps), *shape_of(weight)], [deps.ids(weight, 0), deps.ids(weight, 1)])
    deps.track_attribute(node, "input_size", len(inputs), inputs)
    deps.track_attribute(node, "hidden_size", size, hidden)
    return hidden
