"""ONNX whose layers are written here, in int8 or in floats, and whose other operations PyTorch's exporter converts.

The exporter gets the model with a placeholder for each layer and each rounding. That also spares it the weights and
the normalisations, on which it spends most of its time.
"""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import torch
from torch import Tensor

from prunelab.artifact.quantization import Quantization
from prunelab.quantization.integer_graph import IntegerGraph
from prunelab.structure.cost.layer_shapes import LayerShape
from prunelab.structure.graph.capturing import capture, operation, shape_of
from prunelab.targets.deployed import Deployed
from prunelab.targets.onnx_runtime.onnx_file import onnx_of
from prunelab.targets.onnx_runtime.writer import Writer
from prunelab.targets.rewriting import UNQUANTISED, Rewritten, fold_norm, least_input_scale, require_matching_scales

DOMAIN = "prunelab"


def layered_onnx(
    deployed: Deployed, batch: int | None = None, conversions: dict[str, onnx.ModelProto] | None = None
) -> onnx.ModelProto:
    """Convert the model at its own precision, for one `batch` size or for any.

    With the cache `conversions`, models that differ only in their layers' widths share one conversion. The result is
    then good only for timing, since the other operations have the first one's weights.
    """
    quantization = deployed.quantization or UNQUANTISED
    example = deployed.scaled(deployed.example_inputs(batch or 2))
    graph = capture(deployed.model, example, () if batch else deployed.free_axes)
    integer = IntegerGraph(graph, quantization.integer_layers)
    require_matching_scales(integer, quantization)
    rounding = partial(_placeholder, "Rounded")
    placeholders = Rewritten(deployed, integer, lambda op: partial(_layer, op.label, LayerShape.of(op)), rounding)
    if conversions is None:
        model = onnx_of(deployed.with_model(placeholders, deployed.quantization), batch)
    else:
        if (key := _topology_key(integer, placeholders)) not in conversions:
            conversions[key] = onnx_of(deployed.with_model(placeholders, deployed.quantization), batch)
        model = copy.deepcopy(conversions[key])
        del model.graph.value_info[:]
    _replace_placeholders(model, integer, quantization)
    return model


def without_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """Change an int8 model in place so that its activations stay floats. Its weights keep their rounded values."""
    rounded = {node.output[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    floats = {}
    for node in model.graph.node:
        if node.op_type == "Transpose" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]].T
        if node.op_type == "DequantizeLinear" and node.input[0] in constants:
            # Left as it is, the runtime could round the activations that meet this weight.
            whole, scales = (constants[name] for name in node.input[:2])
            values = np.moveaxis(np.moveaxis(whole, node.attribute[0].i, -1) * scales, -1, node.attribute[0].i)
            node.input[0] = f"{node.input[0]}*{node.input[1]}"
            floats[node.input[0]] = values.astype(np.float32)
        elif not rounded.intersection([*node.input, *node.output]):
            continue
        node.op_type = "Identity"
        del node.input[1:], node.attribute[:]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in floats.items())
    return model


def _topology_key(integer: IntegerGraph, rewritten: Rewritten) -> str:
    """Return a key for all that decides the converted graph's operations, which the layers' widths do not."""
    graph, layers = integer.graph, {node for op in integer.ops.values() for node in (op.node, op.norm)}
    sized = [node for node in graph.nodes if node not in layers and not _takes_any_width(node)]
    operations = [(node.format_node(), integer.outputs.get(node), integer.inputs.get(node)) for node in graph.nodes]
    shapes = [(node.name, shape_of(node)) for node in (*graph.inputs, *graph.outputs, *rewritten.state, *sized)]
    return ascii([operations, shapes])


def _takes_any_width(node: torch.fx.Node) -> bool:
    """Tell whether an operation's ONNX form is free of sizes. That of `flatten`, for one, is not."""
    name = operation(node)
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or "pool" in name or name in ("mean", "cat", "dropout", "hardtanh", "hardswish", "hardsigmoid")


def _placeholder(kind: str, x: Tensor, key: str, shape: tuple[int, ...] | None = None) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{kind}", [x], {"key": key}, dtype=x.dtype, shape=shape or x.shape, version=1
    )


def _layer(name: str, layer: LayerShape, x: Tensor) -> Tensor:
    if not layer.kernel:
        return _placeholder("Layer", x, name, (*x.shape[:-1], layer.outputs))
    return _placeholder("Layer", x, name, (x.shape[0], layer.outputs, *replace(layer, size=x.shape[2:]).output_size))


def _replace_placeholders(model: onnx.ModelProto, integer: IntegerGraph, quantization: Quantization) -> None:
    """Write the real nodes of each layer and each rounding into the model."""
    writer, ops, state = Writer(), {op.label: op for op in integer.ops.values()}, integer.graph.state()
    for node in model.graph.node:
        if node.domain != DOMAIN:
            writer.nodes.append(node)
            continue
        (x,), (y,), writer.prefix = node.input, node.output, node.attribute[0].s.decode()
        if node.op_type == "Rounded":
            writer.rounded(x, quantization.activations[writer.prefix], y)
        else:
            op = ops[writer.prefix]
            writer.prefix = op.name
            scale = quantization.activations[integer.scale_of_input(op)].scale if op.node in integer.inputs else None
            weights = fold_norm(
                op, state, quantization.weights.get(op.name), least_input_scale(op, integer, quantization)
            )
            writer.layer(LayerShape.of(op), x, weights, scale, y)
    nodes, imports = list(writer.nodes), [each for each in model.opset_import if each.domain != DOMAIN]
    del model.graph.node[:], model.opset_import[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(writer.constants)
    model.opset_import.extend(imports)
