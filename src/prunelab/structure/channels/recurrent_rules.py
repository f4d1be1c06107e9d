"""Rules for GRU, LSTM and plain recurrent layers, and for their cells.

A module has one `hidden_size`, so a unit is the same place in every gate, layer and direction.
"""

import math

import numpy as np
from torch.fx import Node

from prunelab.structure.channels.dependencies import Axes, Consumer, Ids, Ledger, rule
from prunelab.structure.channels.layer_rules import unknown_operation
from prunelab.structure.graph.capturing import arguments, module_of, operation, shape_of

KINDS = ("gru", "lstm", "rnn_tanh", "rnn_relu")
# A layer in one direction: its input's weight, its hidden state's, and their biases if it has any.
Parameters = list[Node]


@rule(*KINDS)
def _recurrent(ledger: Ledger, node: Node) -> Axes | list[Axes]:
    given = arguments(node)
    directions, parameters = 1 + given["bidirectional"], given["params"]
    each = 4 if given["has_biases"] else 2
    # A packed sequence has no `input`, and an LSTM with projections has one more weight in each layer.
    if "input" not in given or len(parameters) != each * directions * given["num_layers"]:
        return unknown_operation(ledger, node)
    layers = [parameters[start : start + each] for start in range(0, len(parameters), each)]
    hidden = _hidden_units(ledger, node, layers, directions)
    return [{2: np.tile(hidden, directions)}, *[{2: hidden}] * (len(node.meta["val"]) - 1)]


@rule(*(f"{kind}_cell" for kind in KINDS))
def _cell(ledger: Ledger, node: Node) -> Axes | list[Axes]:
    given = arguments(node)
    layer = [given[name] for name in ("w_ih", "w_hh", "b_ih", "b_hh") if given[name] is not None]
    axes = {1: _hidden_units(ledger, node, [layer], directions=1)}
    return [axes, axes] if operation(node) == "lstm_cell" else axes


def _hidden_units(ledger: Ledger, node: Node, layers: list[Parameters], directions: int) -> Ids:
    given = arguments(node)
    source, size = given["input"], shape_of(layers[0][1])[1]
    steps = shape_of(source)[:-1]
    ledger.pass_on(node, source, range(len(steps)), "it takes them as steps of a sequence")
    inputs = ledger.tie(node, [ledger.ids(source, -1), *(ledger.ids(layer[0], 1) for layer in layers[:directions])])
    rows = [ledger.ids(tensor, 0) for layer in layers for tensor in layer]
    columns = [ledger.ids(layer[1], 1) for layer in layers] + [ledger.ids(layer[0], 1) for layer in layers[directions:]]
    hidden = ledger.tie(node, list(np.concatenate(rows + columns).reshape(-1, size)))
    for state in given["hx"] if isinstance(given["hx"], list | tuple) else [given["hx"]]:
        # A first state of zeros has the size that the code asks for, which a trial cut confirms.
        if len(shape_of(state)) - 1 in ledger.of(state):
            ledger.tie(node, [hidden, ledger.ids(state, -1)])
    ledger.producers.append((hidden, module_of(node)))
    ledger.consumers += [Consumer(node, source, len(steps), layer[0]) for layer in layers[:directions]]
    ledger.recurrent[node] = [weight for layer in layers for weight in layer[:2]]
    for weight in ledger.recurrent[node]:
        ledger.multiplies(node, [math.prod(steps), *shape_of(weight)], [ledger.ids(weight, 0), ledger.ids(weight, 1)])
    ledger.attribute(node, "input_size", len(inputs), inputs)
    ledger.attribute(node, "hidden_size", size, hidden)
    return hidden
