"""ONNX whose layers are written here, in int8 or in floats, and whose other operations PyTorch's exporter converts.

The exporter gets the model with a placeholder for each layer and each rounding. That also spares it the weights and
the normalisations, on which it spends most of its time.
"""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from prunelab.artifact.quantization import Quantization, WeightScales
from prunelab.data.batch import Batch
from prunelab.errors import PrunelabError, listing
from prunelab.quantization.integer_graph import IntegerGraph
from prunelab.quantization.rounding import nearest
from prunelab.structure.graph import capture, operation, shape_of
from prunelab.structure.layer_shapes import LayerShape
from prunelab.structure.linear_ops import LinearOp
from prunelab.structure.program import Program, Step, Values
from prunelab.targets.deployed import OUTPUT, Deployed
from prunelab.targets.onnx_runtime.onnx_file import onnx_of
from prunelab.targets.onnx_runtime.writer import Weights, Writer

DOMAIN = "prunelab"
MOST_BIAS = 2**30
FLOAT = Quantization(target="onnxruntime", weights={}, activations={})


def layered_onnx(
    deployed: Deployed, batch: int | None = None, outlines: dict[str, onnx.ModelProto] | None = None
) -> onnx.ModelProto:
    """The model at its own precision, for one `batch` size or for any.

    With `outlines`, models that differ only in their layers' widths share one conversion. The result is then good
    only for timing, since the other operations have the first one's weights.
    """
    quantization = deployed.quantization or FLOAT
    example = deployed.scaled(deployed.made_up_inputs(batch or 2))
    integer = IntegerGraph(
        capture(deployed.model, example, () if batch else deployed.free_axes), quantization.integer_layers
    )
    _require_fit(integer, quantization)
    # A classifier's export has only its scores. The copy keeps the names of the ports, once they are known.
    placeholders = _Placeholders(integer, scores_only=deployed.ports[1] == [OUTPUT])
    shell = copy.copy(deployed)
    shell._modules = {"model": placeholders}
    if outlines is None:
        model = onnx_of(shell, batch)
    else:
        if placeholders.outline not in outlines:
            outlines[placeholders.outline] = onnx_of(shell, batch)
        model = copy.deepcopy(outlines[placeholders.outline])
        del model.graph.value_info[:]
    _fill(model, integer, quantization)
    return model


def without_rounding(model: onnx.ModelProto) -> onnx.ModelProto:
    """An int8 model, changed in place so that its activations stay floats. Its weights are still those of the file."""
    rounded = {node.output[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    constants = {each.name: each for each in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in constants:
            # Left as it is, the runtime could round the activations that meet this weight.
            whole, scales = (onnx.numpy_helper.to_array(constants[name]) for name in node.input[:2])
            values = np.moveaxis(np.moveaxis(whole, node.attribute[0].i, -1) * scales, -1, node.attribute[0].i)
            constants[node.input[0]].CopyFrom(onnx.numpy_helper.from_array(values.astype(np.float32), node.input[0]))
        elif not rounded.intersection([*node.input, *node.output]):
            continue
        node.op_type = "Identity"
        del node.input[1:], node.attribute[:]
    return model


class _Placeholders(nn.Module):
    """Runs a graph with custom ONNX operations in the place of its layers and roundings."""

    def __init__(self, integer: IntegerGraph, scores_only: bool) -> None:
        super().__init__()
        graph = integer.graph
        self._inputs, self._outputs = graph.inputs, {OUTPUT: graph.logits} if scores_only else graph.named_outputs
        steps = {node: Step.of(node) for node in graph.nodes}
        for op in integer.ops.values():
            layer = partial(_layer, op.name, LayerShape.of(op))
            steps[op.node] = Step(op.node, layer, (op.source,))
            if op.norm:
                steps[op.norm] = Step(op.norm, lambda x: x, op.norm.args[:1])
        rounding = partial(_placeholder, "Rounded")
        self._program = Program((integer.with_rounding(step, rounding) for step in steps.values()), graph.outputs)
        read = {node for step in steps.values() for node in step.inputs()} | set(graph.outputs)
        self._state = {node: value for node, value in graph.state().items() if node in read}
        for node, value in self._state.items():
            if isinstance(value, Tensor):
                self.register_buffer(node.name, value)
        layers = {node for op in integer.ops.values() for node in (op.node, op.norm)}
        sized = [node for node in graph.nodes if node not in layers and not _takes_any_width(node)]
        # All that decides the converted graph's operations. The layers' widths are not among it.
        self.outline = ascii(
            [
                [(node.format_node(), integer.outputs.get(node), integer.inputs.get(node)) for node in graph.nodes],
                [(node.name, shape_of(node)) for node in (*graph.inputs, *graph.outputs, *self._state, *sized)],
            ]
        )

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        state = {node: getattr(self, node.name, value) for node, value in self._state.items()}
        values = state | self._program.run(dict(zip(self._inputs, Batch(args, kwargs).tensors, strict=True)), state)
        return {name: values[node] for name, node in self._outputs.items()}


def _takes_any_width(node: torch.fx.Node) -> bool:
    """The exporter may write any other operation's sizes into the graph, as it does for `flatten`."""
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


def _require_fit(integer: IntegerGraph, quantization: Quantization) -> None:
    widths = {op.name: op.width for op in integer.ops.values()}
    strangers = [name for name, each in quantization.weights.items() if widths.get(name) != len(each.scales)]
    if misfits := strangers + [name for name in integer.tensors() if name not in quantization.activations]:
        raise PrunelabError(
            f"The int8 scales do not fit the model at {listing(misfits, 3)}. Its code or layers have changed since "
            "they were made. Make them again with --precision int8."
        )


def _fill(model: onnx.ModelProto, integer: IntegerGraph, quantization: Quantization) -> None:
    """Put the real nodes in the place of the placeholders."""
    writer, ops, state = Writer(), {op.name: op for op in integer.ops.values()}, integer.graph.state()
    for node in model.graph.node:
        if node.domain != DOMAIN:
            writer.nodes.append(node)
            continue
        (x,), (y,), writer.prefix = node.input, node.output, node.attribute[0].s.decode()
        if node.op_type == "Rounded":
            writer.rounded(x, quantization.activations[writer.prefix], y)
        else:
            op = ops[writer.prefix]
            scale = quantization.activations[integer.scale_of_input(op)].scale if op.node in integer.inputs else None
            writer.layer(LayerShape.of(op), x, _folded(op, state, quantization.weights.get(op.name), scale), scale, y)
    nodes, imports = list(writer.nodes), [each for each in model.opset_import if each.domain != DOMAIN]
    del model.graph.node[:], model.opset_import[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(writer.constants)
    model.opset_import.extend(imports)


def _folded(op: LinearOp, state: Values, scales: WeightScales | None, input_scale: float | None) -> Weights:
    """The layer's weights with its normalisation folded in. That scales each output, so the whole numbers stay."""
    gain, shift = op.affine(state)
    weight, bias = op.weight.flatten(1) * gain[:, None], op.bias(state) * gain + shift
    if scales is None:
        return Weights(weight.view(op.weight.shape).numpy(), bias.numpy())
    steps = (torch.tensor(scales.scales) * gain.abs()).clamp(min=1e-20)
    if input_scale is not None:
        # The bias is added in 32 bits, in steps of the two scales' product.
        steps = steps.maximum(bias.abs() / (input_scale * MOST_BIAS))
    whole = nearest(weight, steps, scales.largest).to(torch.int8)
    return Weights(whole.view(op.weight.shape).numpy(), bias.numpy(), steps.numpy())
