"""ONNX whose layers are written here, in int8 or in floats, and whose other operations PyTorch's exporter converts.

The exporter gets the model with a placeholder for each layer, embedding table and rounding. That also spares it the
weights and the normalisations, on which it spends most of its time.
"""

import copy
import hashlib
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from prunelab.artifact.quantization import ActivationScale, Quantization
from prunelab.quantization.calls import embedding_tables
from prunelab.quantization.integer_graph import AnyChoice, IntegerGraph
from prunelab.quantization.rounding import rounded_table
from prunelab.structure.cost import LayerShape
from prunelab.structure.graph.capturing import capture, operation, shape_of
from prunelab.targets.deployed import Deployed, Runner
from prunelab.targets.onnx_runtime.onnx_file import onnx_of, runner_of, save_onnx
from prunelab.targets.pt2_file import with_free_sizes
from prunelab.targets.qdq import UNQUANTISED, Rewritten, Weights, fold_norm, least_input_scale, require_matching_scales

# The domain of the placeholders' operators.
DOMAIN = "prunelab"
# That of ONNX Runtime's own.
RUNTIME_DOMAIN = "com.microsoft"


class Writer:
    """The nodes and constants of an ONNX graph. Each method adds some, named by `prefix`, and returns an output.

    Equal constants under one prefix are stored once, so the calls of a layer share its weights. With `only_qdq`,
    int8 keeps to the form that other runtimes read.
    """

    def __init__(self, only_qdq: bool = False) -> None:
        self._only_qdq = only_qdq
        # The bytes, scale and zero point that each result of `rounded` comes from.
        self._bytes: dict[str, list[str]] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.prefix, self._numbers = "", count()
        self._ranges: dict[ActivationScale, list[str]] = {}
        self._stored: dict[tuple[object, ...], str] = {}

    def node(self, kind: str, inputs: list[str], output: str | None = None, **attributes: Any) -> str:
        name = self._name(kind)
        self.nodes.append(helper.make_node(kind, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, values: np.ndarray | np.generic) -> str:
        key = self._key(values)
        if key not in self._stored:
            self._stored[key] = self._name("c")
            self.constants.append(numpy_helper.from_array(np.asarray(values), self._stored[key]))
        return self._stored[key]

    def rounded(self, x: str, scale: ActivationScale, output: str | None = None) -> str:
        if scale not in self._ranges:
            self._ranges[scale] = [self.constant(np.float32(scale.scale)), self.constant(np.uint8(scale.zero_point))]
        whole = self.node("QuantizeLinear", [x, *self._ranges[scale]])
        floats = self.node("DequantizeLinear", [whole, *self._ranges[scale]], output)
        self._bytes[floats] = [whole, *self._ranges[scale]]
        return floats

    def layer(
        self, shape: LayerShape, x: str, weights: Weights, input_scale: float | None = None, output: str | None = None
    ) -> str:
        """Add a layer. With `input_scale` it computes in integers, and `x` must come from `rounded`."""
        # Gemm takes only matrices. MatMul takes its weight with the outputs last, and no bias.
        matmul = not shape.kernel and bool(shape.size)
        if matmul and weights.scales is not None and x in self._bytes and input_scale and not self._only_qdq:
            # From the standard operators, the runtime would add the bias in a pass of its own. And where it knows the
            # sizes, it makes a float Gemm of them before it looks for integers.
            whole, scale, zero = self._bytes[x]
            weight, scales, bias = map(self.constant, (weights.weight.T, weights.scales, weights.bias))
            inputs = [whole, weight, scale, scales, zero, "", bias]
            return self.node("MatMulIntegerToFloat", inputs, output, domain=RUNTIME_DOMAIN)
        weight = self._weight(weights, outputs_last=matmul, integer=input_scale is not None)
        if matmul:
            return self.node("Add", [self.node("MatMul", [x, weight]), self.constant(weights.bias)], output)
        if input_scale is None or weights.scales is None:
            bias = self.constant(weights.bias)
        else:
            scales = np.float32(input_scale) * weights.scales
            bias = self._dequantised(np.rint(weights.bias / scales).astype(np.int32), scales, axis=0)
        if not shape.kernel:
            return self.node("Gemm", [x, weight, bias], output, transB=1)
        pads = [total // 2 for total in shape.padding] + [total - total // 2 for total in shape.padding]
        window = {"kernel_shape": shape.kernel, "strides": shape.stride, "dilations": shape.dilation, "pads": pads}
        kind = "ConvTranspose" if shape.transposed else "Conv"
        return self.node(kind, [x, weight, bias], output, group=shape.groups, **window)

    def dynamic_layer(self, x: str, weights: Weights, output: str) -> str:
        """Add a Linear layer that rounds its input to that input's own range. The runtime fuses these nodes."""
        assert weights.scales is not None
        rounding = [self._name(part) for part in ("whole", "scale", "zero")]
        self.nodes.append(helper.make_node("DynamicQuantizeLinear", [x], rounding, self._name("DynamicQuantizeLinear")))
        whole, scale, zero = rounding
        sums = self.node("MatMulInteger", [whole, self.constant(weights.weight.T), zero])
        scales = self.node("Mul", [scale, self.constant(weights.scales)])
        product = self.node("Mul", [self.node("Cast", [sums], to=TensorProto.FLOAT), scales])
        return self.node("Add", [product, self.constant(weights.bias)], output)

    def lookup(self, ids: str, table: Tensor, in_int8: bool, output: str) -> str:
        """Add an embedding table. Of one in int8, only the rows that are looked up become floats."""
        if not in_int8:
            return self.node("Gather", [self.constant(table.numpy()), ids], output)
        whole, scales = (self.node("Gather", [self.constant(each.numpy()), ids]) for each in rounded_table(table))
        return self.node("Mul", [self.node("Cast", [whole], to=TensorProto.FLOAT), scales], output)

    def _weight(self, weights: Weights, outputs_last: bool, integer: bool) -> str:
        values = weights.weight.T if outputs_last else weights.weight
        # One layer may be called both as a Gemm and as a MatMul. The runtime folds this when it opens the file.
        if values.ndim == 2 and self._key(values) not in self._stored and self._key(values.T) in self._stored:
            self._stored[self._key(values)] = self.node("Transpose", [self.constant(values.T)], perm=[1, 0])
        if weights.scales is None:
            return self.constant(values)
        if integer:
            return self._dequantised(values, weights.scales, axis=int(outputs_last))
        # The runtime folds these two when it opens the file. It would run a DequantizeLinear for every input.
        scales = weights.scales if outputs_last else weights.scales.reshape(-1, *[1] * (values.ndim - 1))
        floats = self.node("Cast", [self.constant(values)], to=TensorProto.FLOAT)
        return self.node("Mul", [floats, self.constant(scales)])

    def _dequantised(self, whole: np.ndarray, scales: np.ndarray, axis: int) -> str:
        zeros = [self.constant(np.zeros(len(scales), np.int8))] if whole.dtype == np.int8 else []
        return self.node("DequantizeLinear", [self.constant(whole), self.constant(scales), *zeros], axis=axis)

    def _key(self, values: np.ndarray | np.generic) -> tuple[object, ...]:
        return self.prefix, values.dtype, values.shape, hashlib.sha256(values.tobytes()).digest()

    def _name(self, kind: str) -> str:
        return f"{self.prefix}:{kind}_{next(self._numbers)}"


def layered_onnx(
    deployed: Deployed,
    batch: int | None = None,
    conversions: dict[str, onnx.ModelProto] | None = None,
    only_qdq: bool = False,
) -> onnx.ModelProto:
    """Convert the model at its own precision, for one `batch` size or for any.

    With the cache `conversions`, models that differ only in their layers' widths, or in which are integer, share one
    conversion. The result is then good only for timing, since the other operations have the first one's weights.
    With `only_qdq`, which other runtimes read best, every scale is fixed.
    """
    quantization = deployed.quantization or UNQUANTISED
    if only_qdq:
        fixed = {name: each.model_copy(update={"dynamic": False}) for name, each in quantization.activations.items()}
        quantization = quantization.model_copy(update={"activations": fixed})
    example = deployed.scaled(deployed.example_inputs(batch or 2))
    graph = capture(deployed.model, example, () if batch else deployed.free_axes)
    integer = IntegerGraph(graph, quantization.integer_layers)
    require_matching_scales(integer, quantization)
    is_shared = conversions is not None and deployed.quantization is not None
    outline = AnyChoice(graph) if is_shared else integer
    scales = integer.scales_by_place() if is_shared else {name: name for name in integer.tensors()}
    rounding = partial(_placeholder, "Rounded")
    lookups = {node: partial(_lookup, name, shape_of(node)[-1]) for node, name in embedding_tables(graph).items()}
    placeholders = Rewritten(
        deployed, outline, lambda op: partial(_layer, op.label, LayerShape.of(op)), rounding, lookups=lookups
    )
    if conversions is None:
        model = onnx_of(deployed.with_model(placeholders, deployed.quantization), batch)
    else:
        key = _topology_key(outline, placeholders)
        if key not in conversions:
            conversions[key] = onnx_of(deployed.with_model(placeholders, deployed.quantization), batch)
        model = copy.deepcopy(conversions[key])
        del model.graph.value_info[:]
    _replace_placeholders(model, Writer(only_qdq), integer, quantization, scales)
    return model


def without_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """Change an int8 model in place so that its activations stay floats. Its weights keep their rounded values."""
    rounded = {node.output[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    floats, nodes = {}, []
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type == "MatMulIntegerToFloat":
            x, whole, _, scales, _, _, bias = node.input
            floats[f"{whole}*{scales}"] = constants[whole] * constants[scales]
            nodes[-1] = helper.make_node("MatMul", [x, f"{whole}*{scales}"], [f"{node.output[0]}:product"])
            nodes.append(helper.make_node("Add", [*nodes[-1].output, bias], node.output))
            continue
        if node.op_type == "Transpose" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]].T
        if node.op_type == "DynamicQuantizeLinear":
            floats[node.output[1]] = np.ones((), np.float32)
            del node.output[1:]
        elif node.op_type == "MatMulInteger":
            floats[f"{node.input[1]}*1"] = constants[node.input[1]].astype(np.float32)
            node.op_type, node.input[1:] = "MatMul", [f"{node.input[1]}*1"]
            continue
        elif node.op_type == "DequantizeLinear" and node.input[0] in constants:
            # Left as it is, the runtime could round the activations that meet this weight.
            whole, scales = (constants[name] for name in node.input[:2])
            values = np.moveaxis(np.moveaxis(whole, node.attribute[0].i, -1) * scales, -1, node.attribute[0].i)
            node.input[0] = f"{node.input[0]}*{node.input[1]}"
            floats[node.input[0]] = values.astype(np.float32)
        elif not rounded.intersection([*node.input, *node.output]):
            continue
        node.op_type = "Identity"
        del node.input[1:], node.attribute[:]
    nodes = copy.deepcopy(nodes)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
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
        f"{DOMAIN}::{kind}", [x], {"key": key}, dtype=torch.float32, shape=shape or x.shape, version=1
    )


def _lookup(name: str, width: int, ids: Tensor) -> Tensor:
    return _placeholder("Table", ids, name, (*ids.shape, width))


def _layer(name: str, layer: LayerShape, x: Tensor) -> Tensor:
    if not layer.kernel:
        return _placeholder("Linear", x, name, (*x.shape[:-1], layer.outputs))
    return _placeholder("Conv", x, name, (x.shape[0], layer.outputs, *replace(layer, size=x.shape[2:]).output_size))


def _replace_placeholders(
    model: onnx.ModelProto, writer: Writer, integer: IntegerGraph, quantization: Quantization, scales: dict[str, str]
) -> None:
    """Write the real nodes of each layer into the model, and of each rounding whose key `scales` has."""
    ops, state = {op.label: op for op in integer.ops.values()}, integer.graph.state()
    for node in model.graph.node:
        if node.domain != DOMAIN:
            writer.nodes.append(node)
            continue
        (x,), (y,), writer.prefix = node.input, node.output, node.attribute[0].s.decode()
        if node.op_type == "Table":
            table = integer.graph.model.get_parameter(writer.prefix).detach()
            writer.lookup(x, table, writer.prefix in quantization.tables, y)
        elif node.op_type == "Rounded":
            scale = quantization.activations[scales[writer.prefix]] if writer.prefix in scales else None
            # A dynamic scale is its layer's to find.
            if scale and not scale.dynamic:
                writer.rounded(x, scale, y)
            else:
                writer.node("Identity", [x], y)
        else:
            op = ops[writer.prefix]
            writer.prefix = op.name
            scale = quantization.activations[integer.scale_of_input(op)] if op.node in integer.inputs else None
            weights = fold_norm(
                op, state, quantization.weights.get(op.name), least_input_scale(op, integer, quantization)
            )
            if scale and scale.dynamic:
                writer.dynamic_layer(x, weights, y)
            else:
                writer.layer(LayerShape.of(op), x, weights, scale.scale if scale else None, y)
    read = {name for node in writer.nodes for name in node.input} | {each.name for each in model.graph.output}
    nodes = [node for node in writer.nodes if node.op_type != "DequantizeLinear" or node.output[0] in read]
    imports = [each for each in model.opset_import if each.domain != DOMAIN]
    if any(node.domain == RUNTIME_DOMAIN for node in nodes):
        imports.append(helper.make_opsetid(RUNTIME_DOMAIN, 1))
    del model.graph.node[:], model.opset_import[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(writer.constants)
    model.opset_import.extend(imports)


# A conversion takes seconds, and a Deployed changes only in whether it has free sizes.
_converted: WeakKeyDictionary[Deployed, dict[bool, onnx.ModelProto]] = WeakKeyDictionary()


def exported(deployed: Deployed) -> onnx.ModelProto:
    """Return the model as ONNX for any batch size, from the cache if it is there."""
    known = _converted.setdefault(deployed, {})
    if bool(deployed.other_sizes) not in known:
        model = with_free_sizes(deployed, lambda: (layered_onnx if deployed.quantization else onnx_of)(deployed))
        known[bool(deployed.other_sizes)] = model
    return known[bool(deployed.other_sizes)]


def write_onnx(deployed: Deployed, path: Path) -> Runner:
    """Write the ONNX file, with its external data if it needs that, and return a function that runs it."""
    save_onnx(exported(deployed), path)
    return runner_of(path)
